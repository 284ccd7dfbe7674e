"""A raw row, and how its columns are found by name."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from genexp.errors import GenexpError, unknown


class Row(NamedTuple):
    values: Mapping[str, Any]
    origin: str
    """The file and line, for error messages."""
    folder: Path | None = None
    """Where the row's relative image paths start."""


def column_key(name: object) -> str:
    """`Gold Label`, ` gold_label ` and `gold-label` name the same column."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", str(name)).strip().casefold())


def matching_columns(name: str, columns: Collection[str]) -> list[str]:
    if name in columns:
        return [name]
    return [column for column in columns if column_key(column) == column_key(name)]


def cell(row: Row, name: str) -> Any:
    matches = matching_columns(name, row.values)
    if not matches:
        raise GenexpError(f"{row.origin}: {unknown('column', name, row.values)}")
    if len(matches) > 1:
        raise GenexpError(f"{row.origin}: {name!r} could be any of the columns {matches}. Spell it as in the file.")
    return row.values[matches[0]]


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list | tuple):
        return all(map(is_blank, value))
    return value is None or (isinstance(value, float) and value != value)
