"""Labels, and the names of their classes."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from genexp.core.errors import GenexpError

UNLABELLED = "-1"
"""What `datasets` and GLUE put where a row has no label."""
LEFT_UNLABELLED = "have the label -1, and are left out as unlabelled. If it is a class, list it in `model.labels`"
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")


class ClassNumber(int):
    """A value of a `ClassLabel` column. It renders as its number, and knows the names that the numbers stand for."""

    names: tuple[str, ...]


def with_class_names(rows: Iterable[dict[str, Any]], features: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """`features` is the description of the columns that `datasets` saves."""
    described = {name: each[0] if isinstance(each, list) else each for name, each in features.items()}
    inner = {name: each.get("feature", each) for name, each in described.items()}
    classes = {
        name: tuple(each["names"])
        for name, each in inner.items()
        if isinstance(each, dict) and each.get("_type") == "ClassLabel"
    }
    for row in rows:
        yield row | {column: _class_number(row[column], names) for column, names in classes.items() if column in row}


def label_names(label: Any) -> list[str]:
    """A label, or a list of them, as text. `1`, `1.0` and `"1"` are one label, whichever format they came from."""
    return list(dict.fromkeys(name for each in _listed(label) if (name := _name(each))))


def class_names(label: Any) -> tuple[str, ...]:
    """The names of the classes that the label is a number of, if its column has any."""
    return next((each.names for each in _listed(label) if isinstance(each, ClassNumber)), ())


def minus_one_is_a_class(names: Collection[str]) -> bool:
    """It is one of the pair -1 and 1, or part of a scale that goes lower."""
    return set(names) == {UNLABELLED, "1"} or any((as_number(name) or 0) < -1 for name in names)


def as_number(value: Any) -> float | None:
    if isinstance(value, str) and "_" in value:
        return None  # Python alone reads `1_2` as twelve.
    try:
        return number if math.isfinite(number := float(value)) else None
    except (TypeError, ValueError):
        return None


def number_in(value: Any, key: str, origin: str) -> float:
    if (number := as_number(value)) is None:
        advice = " Write decimals with a point." if "," in str(value) else ""
        raise GenexpError(f"{origin}: the {key} {value!r} is not a number, which regression needs.{advice}")
    return number


def _listed(label: Any) -> list[Any] | tuple[Any, ...]:
    return label if isinstance(label, list | tuple) else [label]


def _name(label: Any) -> str:
    text = str(int(label) if isinstance(label, float) and label.is_integer() else label).strip()
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(text)) else text


def _class_number(value: Any, names: tuple[str, ...]) -> Any:
    if isinstance(value, list):
        return [_class_number(each, names) for each in value]
    if not isinstance(value, int) or not 0 <= value < len(names):
        return value
    number = ClassNumber(value)
    number.names = names
    return number
