"""What the `datasets` library reads: hub datasets, and folders from `save_to_disk`."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from genexp.core.errors import GenexpError, describe
from genexp.data.formats import format_of
from genexp.data.labels import with_class_names
from genexp.data.row import Row
from genexp.data.spec import Source
from genexp.data.splits import find_split


class Split(NamedTuple):
    dataset: Any
    name: str | None
    """None for a dataset that was saved without splits."""


def is_dataset(path: str) -> bool:
    local = Path(path).expanduser()
    if local.exists():
        return (local / "dataset_dict.json").is_file() or (local / "state.json").is_file()
    looks_like_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path, re.ASCII)
    return bool(looks_like_id) and format_of(local) is None and not local.parent.is_dir()


def load_split(source: Source, name: str | None) -> Split:
    import datasets

    dataset = _load(source, name)
    if isinstance(dataset, Mapping):
        if name is None and len(dataset) > 1:
            raise GenexpError(f"{source.source} holds the splits {list(dataset)}. Set `split`.")
        name = find_split(name, dataset, source.source) if name else str(next(iter(dataset)))
        dataset = dataset[name]
    elif Path(source.source).expanduser().exists():
        name = None
    for column, feature in dataset.features.items():
        if isinstance(feature, datasets.Image):
            dataset = dataset.cast_column(column, datasets.Image(decode=False))
    return Split(dataset, name)


def dataset_rows(split: Split, source: Source, start: int = 0) -> Iterator[Row]:
    local, dataset = Path(source.source).expanduser(), split.dataset
    identity = (local.resolve() if local.exists() else source.source, dataset.config_name, split.name)
    rest = dataset.skip(start) if 0 < start < len(dataset) else () if start else dataset
    for position, values in enumerate(with_class_names(rest, dataset.features.to_dict()), start):
        yield Row(values, f"{source.source}, row {position + 1}", place=(identity, position), columnar=True)


def _load(source: Source, name: str | None) -> Any:
    import datasets

    local = Path(source.source).expanduser()
    try:
        if local.exists():
            return datasets.load_from_disk(str(local))
        try:
            return datasets.load_dataset(source.source, source.name, split=name)
        except ValueError:  # it may have the split under another name
            return datasets.load_dataset(source.source, source.name, split=None)
    except Exception as error:
        raise GenexpError(
            f"{source.source}: no such file, and loading it as a hub dataset failed. {describe(error)}"
        ) from None
