"""`where`: keeping the rows that meet a condition."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from genexp.data.fields import Field
from genexp.data.labels import as_number, class_names
from genexp.data.row import Row, is_nan

_BOOLEANS = {"true": True, "false": False}


class Condition:
    """The `where` key: one Jinja expression over a row's columns, with or without its braces."""

    def __init__(self, where: str) -> None:
        self.template = where.strip() if "{{" in where else f"{{{{ {where} }}}}"
        self._field = Field("where", self.template)
        self._field.require_one_expression()
        self.columns = self._field.columns

    def kept(self, rows: Iterable[Row]) -> Iterator[Row]:
        return (row for row in rows if self._field.evaluate(row, functools.partial(_comparable, in_table=row.table)))


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[["_TextOrNumber", Any], bool]:
    """Return a method that compares the cell's text with a text, and its number with anything else."""

    def method(self: "_TextOrNumber", operand: Any) -> bool:
        return (
            compare(str(self), operand)
            if type(operand) is str
            else compare(self.value, getattr(operand, "value", operand))
        )

    return method


def _arithmetic(name: str) -> Callable[["_TextOrNumber", Any], Any]:
    """Return a method that applies the float operator of this name to the cell's number."""
    return lambda self, operand: getattr(float(self.value), name)(getattr(operand, "value", operand))


class _TextOrNumber(str):
    """A cell that acts as text when it is compared with text, and as a number otherwise."""

    value: float

    @classmethod
    def of(cls, text: str, value: float) -> "_TextOrNumber":
        cell = cls(text)
        cell.value = value
        return cell

    def __bool__(self) -> bool:
        return bool(self.value) and not is_nan(self.value)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_TextOrNumber, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(_TextOrNumber, _method, _arithmetic(_method))


def _comparable(cell: Any, in_table: bool) -> Any:
    """Return the cell as a condition should see it.

    A table's "3" must equal both 3 and '3', and a class label must equal both its number and its name.
    """
    if isinstance(cell, int) and class_names(cell):
        return _TextOrNumber.of(class_names(cell)[cell], float(cell))
    if in_table:
        number = _number_in_table(str(cell).strip())
        if number is not None:
            return _TextOrNumber.of(cell, number)
    return None if is_nan(cell) else cell


def _number_in_table(text: str) -> float | None:
    if not text:
        return math.nan  # An empty cell is neither above nor below any number.
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    number = as_number(text)
    # A float would round a long id to that of its neighbours.
    return int(text) if number is not None and text.removeprefix("-").isdecimal() else number
