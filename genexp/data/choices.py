"""Which of a row's choices a label or a saved prediction means. docs/data.md states the rules."""

import logging
import operator
import string
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from genexp.core.errors import GenexpError
from genexp.data.example import Example
from genexp.data.labels import label_names
from genexp.data.named_columns import columns_named_by
from genexp.data.row import column_key, matching_columns

log = logging.getLogger(__name__)

_KEY_NAMES = ("label", "labels", "key", "keys")
_LETTERS = tuple(string.ascii_uppercase)

Readings = dict[str, int]
"""The position that a value stands for under each reading that fits it: `key`, `position`, `letter` and `text`."""


def correct_choice(example: Example) -> int:
    """Return the position of the right choice, judging by this row alone."""
    return correct_choices([example])[0]


def correct_choices(examples: Sequence[Example]) -> list[int]:
    """Return the position of each row's right choice. The label column is read in one way that fits all its rows."""
    rows = [_readings(example, example.label, "label") for example in examples]
    shared = _shared_readings(rows)
    positions = []
    for example, readings in zip(examples, rows, strict=True):
        fitting = {name: position for name, position in readings.items() if name in shared or not shared}
        if "key" in fitting:  # A dataset that gives its choices keys writes its labels in them.
            fitting = {"key": fitting["key"]}
        positions.append(_only_position(example, example.label, "label", fitting))
    if examples and not shared:
        _warn_of_mixed_labels(examples, rows)
    return positions


def chosen(example: Example, prediction: Any) -> int:
    """Return the position that a saved prediction picks, judging by this row alone."""
    readings = _readings(example, prediction, "prediction")
    if "key" in readings:
        readings = {name: position for name, position in readings.items() if name in ("key", "text")}
    return _only_position(example, prediction, "prediction", readings)


def chosen_in_column(examples: Sequence[Example]) -> list[int] | None:
    """Return the position that each saved prediction picks, or None unless just one reading fits the whole column."""
    rows = [_readings(example, example.prediction, "prediction") for example in examples]
    shared = _shared_readings(rows)
    if "key" in shared:
        shared -= {"position", "letter"}
    if len(shared) != 1:
        return None
    (name,) = shared
    return [readings[name] for readings in rows]


def _shared_readings(rows: Sequence[Readings]) -> set[str]:
    """Return the names of the readings that fit every row."""
    return set.intersection(*map(set, rows)) if rows else set()


def _readings(example: Example, value: Any, key: str) -> Readings:
    """Return every way to read the value as one of the example's choices. `key` is `label` or `prediction`."""
    if isinstance(value, list | tuple):
        return {}
    text = "".join(label_names(value))
    count = len(example.choices)
    readings = {}
    # A template that yields a number is how a user says that it is a position.
    is_computed_position = isinstance(value, int) and "{" in (getattr(example.spec, key) or "")
    if not is_computed_position:
        keys = _choice_keys(example)
        if text in keys:
            readings["key"] = keys[text]
    if text.isdecimal() and int(text) < count:
        readings["position"] = int(text)
    if text in _LETTERS[:count]:
        readings["letter"] = _LETTERS.index(text)
    if isinstance(value, str) and value in example.choices:
        readings["text"] = example.choices.index(value)
    return readings


def _choice_keys(example: Example) -> dict[str, int]:
    """Return the position of each choice by its key in the data, such as "A" or "1".

    Keys are looked for only in the columns that `choices` names.
    """
    choice_fields = example.spec.choices or ()
    if isinstance(choice_fields, str):
        choice_fields = (choice_fields,)
    elif len(choice_fields) == len(example.choices) and all(len(field) == 1 for field in choice_fields):
        return {
            field: position for position, field in enumerate(choice_fields)
        }  # The columns are called A to D, or 1 to 4.
    for field in choice_fields:
        for name in columns_named_by(field):
            for column in matching_columns(name, example.row):
                if positions := _keys_in_cell(example.row[column], example.choices):
                    return positions
    return {}


def _keys_in_cell(cell: Any, choices: Sequence[str]) -> dict[str, int]:
    """Return the position of each choice by its key, if the cell pairs keys with these choices."""
    for keys, sibling_lists in _key_lists(cell):
        names = ["".join(label_names(key)) for key in keys]
        if not len(set(names)) == len(names) == len(choices):
            continue
        text_lists = [[str(text) for text in texts] for texts in sibling_lists.values()]
        in_order = {name: position for position, name in enumerate(names)}
        for texts in (*text_lists, names):
            if texts == list(choices):
                return in_order
            if sorted(texts) == sorted(choices):  # A template has put the choices in another order.
                return {name: choices.index(text) for name, text in zip(names, texts, strict=True)}
        # A template may have changed each text, as into "A. oak". Keys of anything but the choices don't count.
        if "text" in sibling_lists or any(all(map(operator.contains, choices, texts)) for texts in text_lists):
            return in_order
    return {}


def _key_lists(value: Any) -> Iterator[tuple[list[Any], dict[str, list[Any]]]]:
    """Yield each list of keys within a cell, with the lists that stand beside it, by name."""
    if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
        lists = {name: [item.get(name) for item in value] for name in value[0]}
    elif isinstance(value, Mapping):
        if all(len(str(key)) == 1 for key in value):
            # Arrow gives every row the keys of all the others, with null where it has no such choice.
            options = {key: text for key, text in value.items() if text is not None}
            yield list(options), {"text": list(options.values())}
        for inner in value.values():
            yield from _key_lists(inner)
        lists = dict(value) if isinstance(value.get("text"), list) else {}
    else:
        return
    for name, keys in lists.items():
        if column_key(name) in _KEY_NAMES and isinstance(keys, list):
            yield (
                keys,
                {sibling: texts for sibling, texts in lists.items() if sibling != name and isinstance(texts, list)},
            )


def _only_position(example: Example, value: Any, key: str, readings: Readings) -> int:
    """Return the position that all the readings agree on, or raise an error that says how to settle it."""
    choices = example.choices
    if len({choices[position] for position in readings.values()}) == 1:
        return next(iter(readings.values()))
    column = _as_variable(getattr(example.spec, key), key)
    text = "".join(label_names(value))
    if not readings:
        from_one = f" If they count from 1, write {{{{ {column} | int - 1 }}}}." if text == str(len(choices)) else ""
        raise GenexpError(
            f"{example.origin}: the {key} {value!r} is not one of the {len(choices)} choices. "
            f"Give its position from 0, its letter from A, or its text.{from_one}"
        )
    if text.isdecimal():
        as_position = f"{{{{ {column} | int }}}} for a position from 0"
    else:
        as_position = f"{{{{ '{string.ascii_uppercase}'.index({column}) }}}} for a letter"
    raise GenexpError(
        f"{example.origin}: the {key} {value!r} is one choice's text, and another's position or letter. "
        f"Make `{key}` a template that yields the position as a number: {as_position}, "
        f"or {{{{ {_as_variable(example.spec.choices, 'choices')}.index({column}) }}}} for a text."
    )


def _as_variable(field: str | tuple[str, ...] | None, key: str) -> str:
    """Return the field as it would be written inside a template, for advice that can be pasted."""
    if isinstance(field, tuple):
        return f"[{', '.join(_as_variable(part, key) for part in field)}]"
    if field is None or field.isidentifier():
        return field or key
    if field.startswith("{{") and field.endswith("}}") and field.count("{{") == 1:
        return f"({field[2:-2].strip()})"
    return key if "{" in field else f"row[{field!r}]"


def _warn_of_mixed_labels(examples: Sequence[Example], rows: Sequence[Readings]) -> None:
    first_row_by_reading: dict[str, Example] = {}
    for example, readings in zip(examples, rows, strict=True):
        first_row_by_reading.setdefault(next(iter(readings)), example)
    kinds = [f"{row.label!r} is a {name} ({row.origin})" for name, row in first_row_by_reading.items()]
    log.warning(
        "The labels are not all of one kind, so each is read by itself, positions from 0: %s.", "; ".join(kinds)
    )
