"""Which of a row's choices a label or a saved prediction means."""

from collections.abc import Iterator, Mapping
from typing import Any

from genexp.core.errors import GenexpError
from genexp.data.example import Example
from genexp.data.labels import label_names
from genexp.data.row import column_key

_KEY_NAMES = ("label", "labels", "key", "keys")


def correct_choice(example: Example) -> int:
    """The position of the right choice. The label is one of the row's own keys, a position, a letter or the text."""
    label = example.label
    from_template = "{" in (example.spec.label or "")
    if not (from_template and isinstance(label, int)) and (position := _by_key(example, label)) is not None:
        return position
    return _by_text_or_position(example, label, "label")


def chosen(example: Example, prediction: Any) -> int:
    position = _by_key(example, prediction) if prediction not in example.choices else None
    return _by_text_or_position(example, prediction, "prediction") if position is None else position


def _by_key(example: Example, value: Any) -> int | None:
    """ARC's rows name their own choices, some from A and some from 1. So do columns that are called 1 to 4."""
    fields = example.spec.choices
    columns = [list(fields)] if isinstance(fields, tuple) and all(len(each) == 1 for each in fields) else []
    for keys in (*_key_lists(example.row, depth=3, top=True), *columns):
        names = [name for key in keys for name in label_names(key)]
        if len(set(names)) == len(example.choices) and (text := "".join(label_names(value))) in names:
            return names.index(text)
    return None


def _key_lists(value: Any, depth: int, top: bool = False) -> Iterator[list[Any]]:
    if isinstance(value, list) and value and all(isinstance(each, Mapping) for each in value):
        yield from ([each[name] for each in value] for name in _KEY_NAMES if all(name in each for each in value))
    elif isinstance(value, Mapping) and depth:
        if not top and value and all(len(str(key)) == 1 for key in value):
            yield list(value)
        for name, each in value.items():
            if not top and column_key(name) in _KEY_NAMES and isinstance(each, list) and "text" in value:
                yield each
            else:
                yield from _key_lists(each, depth - 1)


def _by_text_or_position(example: Example, value: Any, key: str) -> int:
    choices, text = example.choices, "".join(label_names(value)) if not isinstance(value, list) else ""
    position = int(text) if text.isdecimal() else ord(text) - ord("A") if len(text) == 1 else -1
    readings = {position} if 0 <= position < len(choices) else set()
    if isinstance(value, str) and value in choices:
        readings.add(choices.index(value))
    if len({choices[each] for each in readings}) > 1:
        raise GenexpError(
            f"{example.origin}: the {key} {value!r} is one choice's text, and another's position or letter. "
            f"Make `{key}` a template that yields the position as a number, such as {{{{ {key} | int }}}}."
        )
    if readings:
        return position if position in readings else readings.pop()
    from_one = f" If they count from 1, write {{{{ {key} | int - 1 }}}}." if text == str(len(choices)) else ""
    raise GenexpError(
        f"{example.origin}: the {key} {value!r} is not one of the {len(choices)} choices. "
        f"Give its position from 0, its letter from A, or its text.{from_one}"
    )
