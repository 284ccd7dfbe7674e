"""The rows that a spec names, whether they lie in files, on the hub, in memory or are generated."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from genexp.core.errors import GenexpError, SettingError
from genexp.data import generated, hub
from genexp.data.conditions import Condition
from genexp.data.folders import find_files, split_named
from genexp.data.formats import read_file
from genexp.data.formats.plain_text import read_parallel
from genexp.data.row import Row, numbered
from genexp.data.spec import Source
from genexp.data.splits import SplitPart, parse_split, rows_with, split_values, standard_name, values_to_pick


def read_rows(source: Source, wanted: Collection[str] = (), likely: Collection[str] = ()) -> Iterator[Row]:
    """Stream the split's rows. The columns that are `wanted`, or only `likely`, help to find a table's header."""
    condition = Condition(source.where) if source.where else None
    for part in parse_split(source.split):
        if hub.is_dataset(source):
            rows = _dataset_part(source, part)
        else:
            rows = _sliced(functools.partial(_named_rows, source, part.name, wanted, likely), part)
        yield from condition.kept(rows) if condition else rows


def local_files(source: Source) -> list[Path]:
    """Return the files that the rows are read from. Hub datasets and inline or generated rows have none."""
    if source.path is None or source.path.startswith(generated.PREFIX):
        return []
    if hub.is_dataset(source):
        return [path for path in sorted(Path(source.path).expanduser().rglob("*")) if path.is_file()]
    files = [path for part in parse_split(source.split) for path in find_files(source, part.name).files]
    return [*dict.fromkeys(files), *(target for path in files for target in _target_files(source, path))]


def split_column_picks_rows(source: Source) -> bool:
    """Return whether a `split` column is consulted. It isn't if the name picks files or a dataset's own split."""
    for part in parse_split(source.split):
        if part.name is None or source.source.startswith(generated.PREFIX):
            continue
        if hub.is_dataset(source):
            if _picked_in_dataset(hub.load_split(source, part.name), source, part.name):
                return True
        elif source.path is None or not find_files(source, part.name).by_split:
            return True
    return False


def content_hash(source: Source) -> str:
    """Return a hash of the source's content, which doesn't depend on its location or its timestamps."""
    if source.path is None or source.path.startswith(generated.PREFIX):
        parts = [repr(dict(row.values)) for row in read_rows(source)]
    elif hub.is_dataset(source) and source.streaming:
        parts = [
            hashlib.sha256(repr(row.values).encode()).hexdigest()
            for row in itertools.islice(read_rows(source), source.limit)
        ]
    elif hub.is_dataset(source):
        datasets = [hub.load_split(source, part.name).dataset for part in parse_split(source.split)]
        parts = [file_hash(Path(file["filename"])) for dataset in datasets for file in dataset.cache_files]
    else:
        parts = [file_hash(path) for path in local_files(source)]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def file_hash(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _sliced(read: Callable[[], Iterator[Row]], part: SplitPart) -> Iterator[Row]:
    """Return the part's slice of the rows. `read` is called a second time if they have to be counted."""
    start, stop = part.bounds(lambda: sum(1 for _ in read()))
    return itertools.islice(read(), start, stop)


def _dataset_part(source: Source, part: SplitPart) -> Iterator[Row]:
    split = hub.load_split(source, part.name)
    if spellings := _picked_in_dataset(split, source, part.name):
        return _sliced(lambda: rows_with(hub.dataset_rows(split, source), spellings, source.source), part)
    start, stop = part.bounds(lambda: hub.row_count(split))
    return itertools.islice(hub.dataset_rows(split, source, start), None if stop is None else max(0, stop - start))


def _picked_in_dataset(split: hub.Split, source: Source, name: str | None) -> set[str] | None:
    """Return the values of the `split` column that pick the rows, or None if it picks none."""
    if name is None:
        return None
    values = hub.values_of_split_column(split, source)
    if values is None:
        return None
    return values_to_pick(values, name, source.source, picked_already=bool(split.name))


def _named_rows(source: Source, name: str | None, wanted: Collection[str], likely: Collection[str]) -> Iterator[Row]:
    """Return the rows of the named split. A source that has no splits gives all its rows, whatever the name."""
    if source.rows is not None:
        columnar = hasattr(source.rows, "features")
        picked_by_file_name = False

        def read() -> Iterator[Row]:
            return _placed(numbered(source.rows, "rows", columnar=columnar), id(source.rows))
    elif source.path is None:
        raise GenexpError("the data needs a `path`: a file, folder, glob or hub dataset id")
    elif source.path.startswith(generated.PREFIX):
        return generated.rows(source.path, name and standard_name(name), source.seed)
    else:
        if source.revision:
            raise SettingError("revision", f"is for a hub dataset, and {source.path} is on this machine")
        listing = find_files(source, name)
        picked_by_file_name = listing.by_split
        read = functools.partial(_file_rows, listing.files, source, wanted, likely)
    if name is None or picked_by_file_name:
        return read()
    values = split_values(read())
    spellings = values_to_pick(values, name, source.source, picked_already=False) if values else None
    if spellings:
        return rows_with(read(), spellings, source.source)
    if source.path and Path(source.path).expanduser().is_dir():
        raise GenexpError(f"{source.path}: unknown split {name!r}. No file has it in its name, or in a `split` column.")
    return read()


def _file_rows(files: list[Path], source: Source, wanted: Collection[str], likely: Collection[str]) -> Iterator[Row]:
    if source.target_paths and len(files) > 1:
        raise GenexpError(f"`target_path` pairs with one file, and {source.path} names {len(files)}")
    for path in files:
        targets = _target_files(source, path)
        rows = read_parallel(path, targets, source) if targets else read_file(path, source, wanted, likely)
        status = path.stat()
        yield from _placed(rows, (status.st_dev, status.st_ino, source.sheet))


def _target_files(source: Source, sources: Path) -> list[Path]:
    """Return the files of `target_path` that belong to the split that the file of sources is named for."""
    split = split_named(sources)
    targets: list[Path] = []
    for target_path in source.target_paths:
        targets += find_files(replace(source, path=target_path), split).files
    for path in targets:
        names = {standard_name(name) for name in (split, split_named(path)) if name}
        if "train" in names and len(names) > 1:
            raise SettingError("target_path", f"{path} is of another split than {sources}")
    return targets


def _placed(rows: Iterable[Row], identity: Hashable) -> Iterator[Row]:
    """Give each row its `place`: the identity of its source, and its position there."""
    return (row._replace(place=(identity, position)) for position, row in enumerate(rows))
