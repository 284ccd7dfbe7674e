"""`where`: keeping the rows that meet a condition."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from genexp.data.fields import Field
from genexp.data.labels import as_number, class_names
from genexp.data.row import Row, is_nan

_TRUTHS = {"true": True, "false": False}


class Condition:
    def __init__(self, where: str) -> None:
        self.template = where.strip() if "{{" in where else f"{{{{ {where} }}}}"
        self._field = Field("where", self.template)
        self._field.require_one_expression()
        self.columns = self._field.columns

    def kept(self, rows: Iterable[Row]) -> Iterator[Row]:
        return (row for row in rows if self._field.evaluate(row, functools.partial(_typed, in_table=row.table)))


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[["_Either", Any], bool]:
    def method(self: "_Either", other: Any) -> bool:
        return compare(str(self), other) if type(other) is str else compare(self.value, getattr(other, "value", other))

    return method


def _arithmetic(name: str) -> Callable[["_Either", Any], Any]:
    return lambda self, other: getattr(float(self.value), name)(getattr(other, "value", other))


class _Either(str):
    """A cell that is its text beside text, and the number that it stands for beside numbers."""

    value: float

    def __bool__(self) -> bool:
        return bool(self.value) and not is_nan(self.value)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Either, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(_Either, _method, _arithmetic(_method))


def _typed(cell: Any, in_table: bool) -> Any:
    """In a table every cell is text, and a class has both a name and a number."""
    if isinstance(cell, int) and (names := class_names(cell)):
        text, value = names[cell], float(cell)
    elif in_table and (number := _number_in_table(str(cell).strip())) is not None:
        text, value = cell, number
    else:
        return None if is_nan(cell) else cell
    either = _Either(text)
    either.value = value
    return either


def _number_in_table(text: str) -> float | None:
    if not text:
        return math.nan  # An empty cell is neither above nor below any number.
    if text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
    number = as_number(text)
    # A float would round a long id to that of its neighbours.
    return int(text) if number is not None and text.removeprefix("-").isdecimal() else number
