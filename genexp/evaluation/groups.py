"""`group_by`: which group each example is in."""

from collections import defaultdict
from collections.abc import Sequence

from genexp import compat
from genexp.core.errors import SettingError
from genexp.data.example import Example
from genexp.data.fields import Field
from genexp.data.labels import class_names, label_names
from genexp.data.row import Row, is_blank
from genexp.evaluation.base import Evaluator

MOST_GROUPS = 200
_NO_GROUP = "(none)"


def group_field(evaluator: Evaluator) -> str | None:
    return None if compat.has_own_field(evaluator, "group_by") else evaluator.group_by


def groups_of(examples: Sequence[Example], field: str) -> list[str]:
    value_in = Field("group_by", field)
    values = [value_in(Row(example.row, example.origin)) for example in examples]
    names = [_name(value, example.origin) for value, example in zip(values, examples, strict=True)]
    groups = _with_texts_apart(values, names)
    if (count := len(set(groups))) > MOST_GROUPS:
        raise SettingError(
            "group_by",
            f"{field!r} has {count:,} different values, and {MOST_GROUPS} groups are the most. "
            "Name a category, or make one with a template such as {{ length | int // 100 }}.",
        )
    return groups


def _with_texts_apart(values: Sequence[object], names: Sequence[str]) -> list[str]:
    """`3.0` is named `3`, as the number is. But texts that would share a name so, such as versions, stay as typed."""
    spellings = defaultdict(set)
    for value, name in zip(values, names, strict=True):
        if not is_blank(value):
            spellings[name].add(value.strip() if isinstance(value, str) else name)
    groups = []
    for value, name in zip(values, names, strict=True):
        groups.append(value.strip() if isinstance(value, str) and len(spellings[name]) > 1 else name)
    return groups


def _name(value: object, origin: str) -> str:
    if is_blank(value):
        return _NO_GROUP
    if isinstance(value, list | tuple | dict):
        raise SettingError("group_by", f"{origin} has {value!r}, and a row can be in one group only")
    return names[value] if isinstance(value, int) and (names := class_names(value)) else label_names(value)[0]
