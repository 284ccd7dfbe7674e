"""A raw row, and how its columns are found by name."""

import re
import unicodedata
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from genexp.core.errors import GenexpError, unknown


class Row(NamedTuple):
    """One row as it was read, before any field is applied to it."""

    values: Mapping[str, Any]
    origin: str
    """The file and line, for error messages."""
    folder: Path | None = None
    """Where the row's relative image paths start."""
    table: bool = False
    """Whether it is from a CSV file or a workbook, where every cell is text."""
    place: tuple[Hashable, int] = (None, 0)
    """Its source and its position there. The same row has the same place, however a config names it."""
    columnar: bool = False
    """Whether it is from Arrow or Parquet, where every object has the keys of all the others."""


class BadCell(str):
    """A cell that holds no value, such as a formula's error. It says why, and is refused only if it is used."""


def numbered(rows: Iterable[Any], source: str, folder: Path | None = None, columnar: bool = False) -> Iterator[Row]:
    """Yield a `Row` for each mapping, with its number from 1 in its origin."""
    for number, values in enumerate(rows, 1):
        if not isinstance(values, Mapping):
            raise GenexpError(f"{source}, row {number}: a row must be a mapping, not {type(values).__name__}")
        yield Row(values, f"{source}, row {number}", folder, columnar=columnar)


def column_key(name: object) -> str:
    """Return the name in a form for comparing: `Gold Label`, ` gold_label ` and `gold-label` are one column."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", str(name)).strip().casefold())


def matching_columns(name: str, columns: Collection[str]) -> list[str]:
    """Return the column of exactly this name, or else all whose name differs only in case and separators."""
    if name in columns:
        return [name]
    return [column for column in columns if column_key(column) == column_key(name)]


def cell(row: Row, name: str) -> Any:
    """Return the row's value in the named column. Raise an error if it is missing, ambiguous or a `BadCell`."""
    matches = matching_columns(name, row.values)
    if not matches:
        advice = " If the table has no header, name its columns with `columns`." if row.table else ""
        raise GenexpError(f"{row.origin}: {unknown('column', name, row.values)}{advice}")
    if len(matches) > 1:
        raise GenexpError(f"{row.origin}: {name!r} could be any of the columns {matches}. Spell it as in the file.")
    value = row.values[matches[0]]
    if isinstance(value, BadCell):
        raise GenexpError(f"{row.origin}: the cell in {name!r} {value}")
    return value


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list | tuple):
        return all(map(is_blank, value))
    return value is None or is_nan(value)


def is_nan(value: Any) -> bool:
    """pandas writes an empty cell as NaN."""
    return isinstance(value, float) and value != value
