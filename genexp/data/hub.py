"""Reading rows through the `datasets` library: hub datasets, `data_files`, and folders from `save_to_disk`."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from genexp.core.errors import GenexpError, SettingError, describe
from genexp.data.folders import files_of_split
from genexp.data.formats import format_of
from genexp.data.labels import with_class_names
from genexp.data.row import Row, matching_columns
from genexp.data.spec import Location
from genexp.data.splits import find_split, split_values, standard_name

_STREAMED_ROWS_TO_JUDGE_BY = 1000


class Split(NamedTuple):
    dataset: Any
    name: str | None
    """None for a dataset that was saved without splits, and for `data_files` that name none."""


def is_dataset(source: Location) -> bool:
    """Return whether `datasets` reads this source, and not genexp's own file readers."""
    path = source.path
    if path is None:
        return False
    if source.data_files:
        return True
    local = Path(path).expanduser()
    if local.exists():
        return _is_saved(local)
    looks_like_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path, re.ASCII)
    return bool(looks_like_id) and format_of(local) is None and not local.parent.is_dir()


def cached_commit(repository: str, revision: str | None, kind: Literal["model", "dataset"]) -> str | None:
    """Return the commit that a hub repository was last loaded at, or None if it wasn't. This asks no server."""
    from huggingface_hub import constants

    if revision and re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    folder = Path(constants.HF_HUB_CACHE, f"{kind}s--{repository.replace('/', '--')}")
    reference = folder / "refs" / (revision or "main")
    return reference.read_text(encoding="utf-8").strip() if reference.is_file() else None


def is_hub_id(name: str) -> bool:
    """Whether the name of a model or a dataset that has been loaded is one on the hub, and not a local path."""
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII)) and not Path(name).exists()


def load_split(source: Location, name: str | None) -> Split:
    """Load the named split, or the only one. Its images stay encoded."""
    import datasets

    if name and standard_name(name) != "train" and source.data_files and not isinstance(source.data_files, dict):
        dataset, name = _from_listed_files(source, name)
    else:
        dataset = _load(source, name)
    if isinstance(dataset, Mapping):
        if name is None and len(dataset) > 1:
            raise GenexpError(f"{source.source} holds the splits {list(dataset)}. Set `split`.")
        name = find_split(name, dataset, source.source) if name else str(next(iter(dataset)))
        dataset = dataset[name]
    elif _is_saved(Path(source.source).expanduser()):
        name = None
    for column, feature in (dataset.features or {}).items():
        if isinstance(feature, datasets.Image):
            dataset = dataset.cast_column(column, datasets.Image(decode=False))
    return Split(dataset, name)


def dataset_rows(split: Split, source: Location, start: int = 0) -> Iterator[Row]:
    """Yield the split's rows from position `start` on."""
    local = Path(source.source).expanduser()
    dataset = split.dataset
    identity = (
        local.resolve() if local.exists() else source.source,
        dataset.config_name,
        str(source.data_files),
        split.name or "train",
    )
    if isinstance(dataset, Sized) and start >= len(dataset):
        return
    remaining = dataset.skip(start) if start else dataset
    features = dataset.features.to_dict() if dataset.features else {}
    for position, values in enumerate(with_class_names(remaining, features), start):
        yield Row(values, f"{source.source}, row {position + 1}", place=(identity, position), columnar=True)


def values_of_split_column(split: Split, source: Location) -> Iterable[object] | None:
    """Return the values of the `split` column, if there is one. A stream may not end, so only its start is read."""
    dataset = split.dataset
    if not isinstance(dataset, Sized):
        return split_values(itertools.islice(dataset_rows(split, source), _STREAMED_ROWS_TO_JUDGE_BY))
    columns = matching_columns("split", split.dataset.column_names)
    if not columns:
        return None
    only_that_column = split._replace(dataset=split.dataset.select_columns(columns[:1]))
    return split_values(dataset_rows(only_that_column, source))


def row_count(split: Split) -> int:
    if not isinstance(split.dataset, Sized):
        raise SettingError(
            "split", "a stream's length is unknown, so slice it by rows from its start, as in train[:1000]"
        )
    return len(split.dataset)


def _is_saved(folder: Path) -> bool:
    """Return whether `save_to_disk` wrote this folder."""
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def _from_listed_files(source: Location, name: str) -> tuple[Any, str | None]:
    """Return the dataset, and the split's name if that picked its files. `datasets` calls any list of files `train`."""
    builder = _load(source, None, builder_only=True)
    addresses = {Path(address): str(address) for address in builder.config.data_files["train"]}
    listing = files_of_split(list(addresses), name)
    if not listing.by_split:
        return _load(source, "train"), None
    return _load(replace(source, data_files=tuple(addresses[path] for path in listing.files)), "train"), name


def _load(source: Location, name: str | None, *, builder_only: bool = False) -> Any:
    import datasets

    local = Path(source.source).expanduser()
    if _is_saved(local) and (source.revision or source.data_files):
        raise SettingError(
            "revision" if source.revision else "data_files", "doesn't apply to a folder from save_to_disk"
        )
    if local.is_file():
        raise SettingError("data_files", f"picks files of a dataset or a folder, and {local} is one file")
    files = list(source.data_files) if isinstance(source.data_files, tuple) else source.data_files
    settings = {"revision": source.revision, "data_files": files, "streaming": source.streaming}
    options = {key: value for key, value in settings.items() if value}
    path = str(local) if local.exists() else source.source
    try:
        if _is_saved(local):
            return datasets.load_from_disk(path)
        if builder_only:
            return datasets.load_dataset_builder(path, source.name, revision=source.revision, data_files=files)
        try:
            return datasets.load_dataset(path, source.name, split=name, **options)
        except ValueError:  # The split may have another name, such as `val`, so load them all.
            return datasets.load_dataset(path, source.name, split=None, **options)
    except Exception as error:
        problem = "loading `data_files` failed" if files else "no such file, and loading it as a hub dataset failed"
        raise GenexpError(f"{source.source}: {problem}. {describe(error)}") from None
