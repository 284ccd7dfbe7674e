"""`group_by` and `cluster_by`: which group, and which cluster of related rows, each example is in."""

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
    """Return the column or template to group by. A plugin that declares its own `group_by` means something else."""
    return None if compat.has_own_field(evaluator, "group_by") else evaluator.group_by


def cluster_field(evaluator: Evaluator) -> str | None:
    return None if compat.has_own_field(evaluator, "cluster_by") else evaluator.cluster_by


def find_clusters(examples: Sequence[Example], field: str | None) -> list[int]:
    """Return, for each example, the index of the first one with the same value.

    A row with no value stands alone, though the turns of its conversation belong together.
    """
    read_value = Field("cluster_by", field) if field else None
    first_with_value: dict[str, int] = {}
    first_of_conversation: dict[int, int] = {}
    clusters = []
    for example in examples:
        value = read_value(Row(example.row, example.origin)) if read_value else None
        if is_blank(value) and example.turn:
            clusters.append(first_of_conversation.setdefault(example.turn.conversation, example.index))
        elif is_blank(value):
            clusters.append(example.index)
        else:
            key = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
            clusters.append(first_with_value.setdefault(key, example.index))
    return clusters


def groups_of(examples: Sequence[Example], field: str) -> list[str]:
    """Return the name of each example's group."""
    read_value = Field("group_by", field)
    values = [read_value(Row(example.row, example.origin)) for example in examples]
    names = [_group_name(value, example.origin) for value, example in zip(values, examples, strict=True)]
    groups = _keep_spellings_apart(values, names)
    count = len(set(groups))
    if count > MOST_GROUPS:
        raise SettingError(
            "group_by",
            f"{field!r} has {count:,} different values, and {MOST_GROUPS} groups are the most. "
            "Name a category, or make one with a template such as {{ length | int // 100 }}.",
        )
    return groups


def _keep_spellings_apart(values: Sequence[object], names: Sequence[str]) -> list[str]:
    """Return the group names, with texts left as typed wherever normalising would merge different ones.

    The text "3.0" is normally named "3", as the number is. But if the text "3" occurs too, they stay two groups.
    """
    spellings = defaultdict(set)
    for value, name in zip(values, names, strict=True):
        if not is_blank(value):
            spellings[name].add(value.strip() if isinstance(value, str) else name)
    groups = []
    for value, name in zip(values, names, strict=True):
        if isinstance(value, str) and len(spellings[name]) > 1:
            groups.append(value.strip())
        else:
            groups.append(name)
    return groups


def _group_name(value: object, origin: str) -> str:
    if is_blank(value):
        return _NO_GROUP
    if isinstance(value, list | tuple | dict):
        raise SettingError("group_by", f"{origin} has {value!r}, and a row can be in one group only")
    if isinstance(value, int):
        names = class_names(value)  # a class label from a dataset knows the names of its classes
        if names:
            return names[value]
    return label_names(value)[0]
