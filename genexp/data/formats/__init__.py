"""File formats. A new one is a module with a reader, an entry in `FORMATS`, and a name in the spec's `FormatName`."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from genexp.core.errors import GenexpError
from genexp.data.formats.arrow import read_arrow, read_parquet
from genexp.data.formats.delimited import read_delimited
from genexp.data.formats.excel import read_excel
from genexp.data.formats.json_rows import read_json
from genexp.data.formats.plain_text import read_text
from genexp.data.row import Row
from genexp.data.spec import FileOptions, FormatName

log = logging.getLogger(__name__)


class Format(NamedTuple):
    read: Callable[[Path, FileOptions, Collection[str]], Iterator[Row]]
    """Yields a file's rows. Its last argument lists the wanted columns, which help to find a header."""
    suffixes: tuple[str, ...]
    options: tuple[str, ...] = ()
    """The keys of `FileOptions` that the reader uses."""


FORMATS: dict[FormatName, Format] = {
    "json": Format(read_json, (".json", ".jsonl", ".ndjson"), ("encoding",)),
    "csv": Format(read_delimited, (".csv", ".tsv", ".tab"), ("encoding", "delimiter", "quoted", "columns")),
    "parquet": Format(read_parquet, (".parquet", ".pq")),
    "arrow": Format(read_arrow, (".arrow", ".feather")),
    "excel": Format(read_excel, (".xlsx", ".xlsm", ".xls"), ("sheet", "columns")),
    "text": Format(read_text, (".txt", ".text", ".raw", ".tokens"), ("encoding", "sample_by")),
}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")


def uncompressed_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path


def format_of(path: Path) -> FormatName | None:
    suffix = uncompressed_name(path).suffix.lower()
    return next((name for name, file_format in FORMATS.items() if suffix in file_format.suffixes), None)


def format_for(path: Path, options: FileOptions, wanted: Collection[str]) -> FormatName | None:
    """Return the format that the file is read in, given the columns that the config names."""
    name = options.format or format_of(path)
    if name == "text" and options.format is None and (options.columns or set(wanted) - {"text"}):
        return "csv"  # Excel saves tab-separated tables as .txt
    return name


def read_file(path: Path, options: FileOptions, wanted: Collection[str], likely: Collection[str]) -> Iterator[Row]:
    name = format_for(path, options, wanted)
    if name is None:
        raise GenexpError(f"{path}: can't tell the format from the name. Set `format`: {', '.join(FORMATS)}.")
    for option in dataclasses.fields(FileOptions):
        if option.name not in ("format", *FORMATS[name].options) and getattr(options, option.name) != option.default:
            log.warning("`%s` has no effect on %s, which is read as %s.", option.name, path, name)
    return FORMATS[name].read(path, options, [*wanted, *likely])
