"""Reading labels as class names or numbers, the same way whichever file format they came from."""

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
    """Yield the rows with a `ClassNumber` in each `ClassLabel` column. `features` is as `datasets` saves it."""
    classes = {}
    for column, feature in features.items():
        # A column of lists describes its items either as `[feature]` or under the key "feature".
        described = feature[0] if isinstance(feature, list) else feature
        item = described.get("feature", described)
        if isinstance(item, dict) and item.get("_type") == "ClassLabel":
            classes[column] = tuple(item["names"])
    for row in rows:
        yield row | {column: _class_number(row[column], names) for column, names in classes.items() if column in row}


def label_names(label: Any) -> list[str]:
    """Return a label, or a list of labels, as a list of distinct names. `1`, `1.0` and `"1"` are one label."""
    names = map(_name, _listed(label))
    return list(dict.fromkeys(name for name in names if name))


def class_names(label: Any) -> tuple[str, ...]:
    """Return the names of all the classes of the label's column, or () if the column names none."""
    return next((item.names for item in _listed(label) if isinstance(item, ClassNumber)), ())


def minus_one_is_a_class(names: Collection[str]) -> bool:
    """Return whether -1 is a real class and not "unlabelled": the classes are -1 and 1, or some are below -1."""
    return set(names) == {UNLABELLED, "1"} or any((as_number(name) or 0) < -1 for name in names)


def as_number(value: Any) -> float | None:
    """Return the value as a finite float, or None if it is not one."""
    if isinstance(value, str) and "_" in value:
        return None  # Python alone reads `1_2` as twelve.
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None


def number_in(value: Any, key: str, origin: str) -> float:
    """Return the value as a number, or raise an error that names its key and row."""
    if (number := as_number(value)) is None:
        advice = " Write decimals with a point." if "," in str(value) else ""
        raise GenexpError(f"{origin}: the {key} {value!r} is not a number, which regression needs.{advice}")
    return number


def _listed(label: Any) -> list[Any] | tuple[Any, ...]:
    return label if isinstance(label, list | tuple) else [label]


def _name(label: Any) -> str:
    text = str(int(label) if isinstance(label, float) and label.is_integer() else label).strip()
    whole_number = _WHOLE_NUMBER.fullmatch(text)
    return whole_number[1] if whole_number else text


def _class_number(value: Any, names: tuple[str, ...]) -> Any:
    if isinstance(value, list):
        return [_class_number(item, names) for item in value]
    if not isinstance(value, int) or not 0 <= value < len(names):
        return value
    number = ClassNumber(value)
    number.names = names
    return number
