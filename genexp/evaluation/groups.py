"""`group_by`: which group each example is in."""

from collections.abc import Sequence

from genexp.core.errors import SettingError
from genexp.data.example import Example
from genexp.data.fields import Field
from genexp.data.labels import class_names, label_names
from genexp.data.row import Row, is_blank

MOST_GROUPS = 200
_NO_GROUP = "(none)"


def groups_of(examples: Sequence[Example], field: str) -> list[str]:
    value_in = Field("group_by", field)
    groups = [_name(value_in(Row(each.row, each.origin)), each.origin) for each in examples]
    if (count := len(set(groups))) > MOST_GROUPS:
        raise SettingError(
            "group_by",
            f"{field!r} has {count:,} different values, and {MOST_GROUPS} groups are the most. "
            "Name a category, or make one with a template such as {{ length | int // 100 }}.",
        )
    return groups


def _name(value: object, origin: str) -> str:
    if is_blank(value):
        return _NO_GROUP
    if isinstance(value, list | tuple | dict):
        raise SettingError("group_by", f"{origin} has {value!r}, and a row can be in one group only")
    return names[value] if isinstance(value, int) and (names := class_names(value)) else label_names(value)[0]
