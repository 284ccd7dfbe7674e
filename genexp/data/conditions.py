"""`where`: keeping the rows that meet a condition."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from genexp.data.fields import Field
from genexp.data.labels import as_number, class_names
from genexp.data.row import Row, is_nan

_TRUTHS = {"true": True, "false": False}


class Condition:
    def __init__(self, where: str) -> None:
        self._field = Field("where", where.strip() if "{{" in where else f"{{{{ {where} }}}}")
        self._field.require_one_expression()
        self.columns = self._field.columns

    def kept(self, rows: Iterable[Row]) -> Iterator[Row]:
        return (row for row in rows if self._field.evaluate(row, functools.partial(_typed, in_table=row.table)))


class _Either(str):
    """A cell that compares as its text with text, and as the number that it stands for with numbers."""

    value: float

    def __eq__(self, other: object) -> bool:
        return str(self) == other if isinstance(other, str) else self.value == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def _order(self, other: Any) -> tuple[Any, Any]:
        return (str(self), other) if type(other) is str else (self.value, getattr(other, "value", other))

    def __lt__(self, other: Any) -> bool:
        own, theirs = self._order(other)
        return bool(own < theirs)

    def __gt__(self, other: Any) -> bool:
        own, theirs = self._order(other)
        return bool(own > theirs)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return bool(self.value)

    __hash__ = str.__hash__


def _typed(cell: Any, in_table: bool) -> Any:
    """In a table every cell is text, and a class has both a name and a number."""
    if isinstance(cell, int) and (names := class_names(cell)):
        text, value = names[cell], float(cell)
    elif in_table and (number := _TRUTHS.get(str(cell).strip().lower(), as_number(cell))) is not None:
        text, value = cell, number
    else:
        return None if is_nan(cell) else cell
    either = _Either(text)
    either.value = value
    return either
