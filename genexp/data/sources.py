"""Finding the rows a spec names: files, folders, globs, hub datasets and generated data."""

import glob
import hashlib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from genexp.data import generated
from genexp.data.json_files import read_json
from genexp.data.row import Row
from genexp.data.spec import DataSpec, Format
from genexp.data.tables import read_delimited, read_excel
from genexp.data.text_files import read_text
from genexp.errors import GenexpError, describe, unknown

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls"), "excel"),
    **dict.fromkeys((".txt", ".text", ".raw", ".tokens"), "text"),
}
_COMPRESSED = (".gz", ".bz2", ".xz")
_SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("validation", "valid", "val", "dev", "eval"), "validation"
)
_NOT_DATA = re.compile(r"\.|~\$|__MACOSX|(readme|licen[sc]e)\b", re.IGNORECASE)


def read_rows(spec: DataSpec, wanted: Collection[str] = (), likely: Collection[str] = ()) -> Iterator[Row]:
    """Stream every row. The columns that are `wanted`, or only `likely`, help to find a table's header."""
    if spec.rows is not None:
        yield from _numbered(spec.rows, "rows")
    elif spec.path is None:
        raise GenexpError("the data needs a `path`: a file, folder, glob or hub dataset id")
    elif spec.path.startswith(generated.PREFIX):
        yield from _numbered(generated.rows(spec.path, spec.split, spec.seed), spec.path)
    elif is_dataset(spec.path):
        yield from _numbered(_load_dataset(spec), spec.path)
    else:
        for path in find_files(spec):
            form = spec.format or _format_of(path)
            if form == "text" and spec.format is None and any(name != "text" for name in wanted):
                form = "csv"  # Excel saves tab-separated tables as .txt
            yield from _read_file(path, form, spec, [*wanted, *likely])


def content_hash(spec: DataSpec) -> str:
    """Changes whenever the source's content does, wherever it lies and whatever its timestamps say."""
    if spec.path is None or spec.path.startswith(generated.PREFIX):
        parts = [repr(dict(row.values)) for row in read_rows(spec)]
    elif is_dataset(spec.path):
        parts = [file_hash(Path(file["filename"])) for file in _load_dataset(spec).cache_files]
    else:
        parts = [file_hash(path) for path in find_files(spec)]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def file_hash(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def is_dataset(path: str) -> bool:
    """Whether the `datasets` library reads this: a hub id, or a folder from `save_to_disk`."""
    local = Path(path).expanduser()
    if local.exists():
        return (local / "dataset_dict.json").is_file() or (local / "state.json").is_file()
    looks_like_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path, re.ASCII)
    return bool(looks_like_id) and _format_of(local) is None and not local.parent.is_dir()


def find_files(spec: DataSpec) -> list[Path]:
    path = Path(spec.source).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        return _files_in_folder(path, spec)
    if matches := sorted(Path(each) for each in glob.glob(str(path), recursive=True) if os.path.isfile(each)):
        return matches
    siblings = os.listdir(path.parent) if path.parent.is_dir() else []
    close = get_close_matches(path.name, siblings, n=1)
    raise GenexpError(f"{path}: no such file." + (f" Did you mean '{path.with_name(close[0])}'?" if close else ""))


def _files_in_folder(folder: Path, spec: DataSpec) -> list[Path]:
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if (_format_of(path) or spec.format)
        and path.is_file()
        and not any(_NOT_DATA.match(part) for part in path.relative_to(folder).parts)
    ]
    files = [path for path in files if path.name.lower().startswith("metadata.")] or files
    words = {path: _words(str(path.relative_to(folder))) for path in files}
    splits = {word for each in words.values() for word in each if word in _SPLIT_NAMES.values()}
    if spec.split is not None:
        files = [path for path in files if _words(spec.split) <= words[path]]
        if not files:
            raise GenexpError(f"{folder}: {unknown('split', spec.split, splits)}")
    elif len(splits) > 1:
        raise GenexpError(f"{folder} holds the splits {sorted(splits)}. Set `split`, or name one file.")
    formats = {_format_of(path) for path in files}
    if len(formats) > 1:
        if spec.format is None:
            raise GenexpError(f"{folder} mixes {' and '.join(sorted(map(str, formats)))} files. Set `format`.")
        files = [path for path in files if _format_of(path) == spec.format]
    if not files:
        raise GenexpError(f"{folder}: no data files. An image folder needs a metadata.jsonl or metadata.csv.")
    return files


def _words(name: str) -> set[str]:
    return {_SPLIT_NAMES.get(word, word) for word in re.findall(r"[a-z]+|\d+", name.lower())}


def _format_of(path: Path) -> Format | None:
    plain = path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path
    return _FORMATS.get(plain.suffix.lower())


def _read_file(path: Path, form: Format | None, spec: DataSpec, wanted: Collection[str]) -> Iterator[Row]:
    match form:
        case "json":
            return read_json(path, spec, wanted)
        case "csv":
            return read_delimited(path, spec, wanted)
        case "excel":
            return read_excel(path, spec, wanted)
        case "parquet":
            return _read_parquet(path)
        case "text":
            return read_text(path, spec)
    raise GenexpError(f"{path}: can't tell the format from the name. Set `format`: json, csv, parquet, excel or text.")


def _read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = (values for batch in file.iter_batches(batch_size=64) for values in batch.to_pylist())
            yield from _numbered(rows, str(path), path.parent)
    except (pyarrow.ArrowException, OSError) as error:
        raise GenexpError(f"{path}: not a readable Parquet file: {error}") from None


def _load_dataset(spec: DataSpec) -> Any:
    import datasets

    local = Path(spec.source).expanduser()
    try:
        if local.exists():
            dataset = datasets.load_from_disk(str(local))
        else:
            dataset = datasets.load_dataset(spec.source, spec.name, split=spec.split)
    except Exception as error:
        raise GenexpError(
            f"{spec.source}: no such file, and loading it as a hub dataset failed. {describe(error)}"
        ) from None
    if isinstance(dataset, Mapping):
        if spec.split is None and len(dataset) > 1:
            raise GenexpError(f"{spec.source} holds the splits {list(dataset)}. Set `split`.")
        if spec.split is not None and spec.split not in dataset:
            raise GenexpError(f"{spec.source}: {unknown('split', spec.split, dataset)}")
        dataset = dataset[spec.split or next(iter(dataset))]
    for column, feature in dataset.features.items():
        if isinstance(feature, datasets.Image):
            dataset = dataset.cast_column(column, datasets.Image(decode=False))
    return dataset


def _numbered(rows: Any, source: str, folder: Path | None = None) -> Iterator[Row]:
    for number, values in enumerate(rows, 1):
        if not isinstance(values, Mapping):
            raise GenexpError(f"{source}, row {number}: a row must be a mapping, not {type(values).__name__}")
        yield Row(values, f"{source}, row {number}", folder)
