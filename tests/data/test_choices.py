"""Which choice a label or a saved prediction means."""

import random
import re
import string

import pytest

from genexp.core.errors import GenexpError
from genexp.data.loading import iter_examples
from genexp.data.spec import DataSpec
from tests.data.support import scored

SPELLINGS = {
    "letter": lambda options, position: string.ascii_uppercase[position],
    "digits": lambda options, position: str(position),
    "number": lambda options, position: position,
    "text": lambda options, position: options[position],
}


def accuracy(rows, **fields):
    return scored("multiple_choice", rows=rows, **fields)["accuracy"]


def one_hot(position, count):
    return [float(position == other) for other in range(count)]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("column", ["label", "prediction"])
def test_a_column_is_read_one_way_though_some_options_are_letters_or_numbers(spelling, column):
    generator = random.Random(0)
    for _ in range(10):
        option_lists = [generator.sample("ABCDE01234", 5) for _ in range(6)] + [["oak", "elm", "ash", "yew", "fir"]]
        rows, right = [], 0
        for options in option_lists:
            positions = {"label": generator.randrange(5), "prediction": generator.randrange(5)}
            right += positions["label"] == positions["prediction"]
            rows.append({"choices": options, **positions, column: SPELLINGS[spelling](options, positions[column])})
        assert accuracy(rows) == pytest.approx(right / len(rows))


@pytest.mark.parametrize(
    ("options", "label", "positions"), [(["B", "C", "A"], "A", [0, 2]), (["2", "0", "1"], "1", [1, 2])]
)
@pytest.mark.parametrize("column", ["answer", "Right Answer"])
def test_each_piece_of_advice_for_an_ambiguous_column_gives_the_reading_that_it_names(
    options, label, positions, column
):
    row = {"options": options, column: label}
    with pytest.raises(GenexpError, match="one choice's text") as refusal:
        accuracy([row | {"prediction": 0}], choices="options", label=column)
    templates = re.findall(r"\{\{.*?\}\}", str(refusal.value))
    for template, position in zip(templates, positions, strict=True):
        assert accuracy([row | {"prediction": one_hot(position, 3)}], choices="options", label=template) == 1


@pytest.mark.parametrize(
    "unused", [[{"label": 1}, {"label": 0}], {"1": "a", "0": "b"}, {"text": ["cork", "lead"], "label": [1, 0]}]
)
def test_keys_are_taken_only_from_the_column_of_choices(unused):
    assert accuracy([{"choices": ["cork", "lead"], "label": 0, "prediction": "cork", "notes": unused}]) == 1


def test_labels_of_something_else_within_that_column_are_no_keys():
    item = {"options": ["cork", "lead"], "votes": [{"label": 1, "by": "ann"}, {"label": 0, "by": "bo"}]}
    assert accuracy([{"item": item, "label": 0, "prediction": "cork"}], choices="{{ item.options }}") == 1


@pytest.mark.parametrize(
    ("cell", "field", "position"),
    [
        ({"text": ["ice", "oak"], "label": ["1", "2"]}, "{{ row.item.text }}", 0),
        ({"text": ["ice", "oak"], "label": ["1", "2"]}, "{{ item.text | map('upper') }}", 0),
        ({"text": ["ice", "oak"], "label": ["1", "2"]}, "{{ item.text | reverse }}", 1),
        ({"text": ["ice", "oak"], "label": ["1", "2"]}, "{{ item.label }}", 0),
        ({"1": "ice", "2": "oak", "3": None}, "{{ item.values() | select }}", 0),
        (
            {"stem": "?", "all": [{"key": 1, "value": "ice"}, {"key": 2, "value": "oak"}]},
            "{{ item.all | map(attribute='value') }}",
            0,
        ),
    ],
)
def test_a_key_follows_its_text(cell, field, position):
    assert accuracy([{"item": cell, "label": "1", "prediction": one_hot(position, 2)}], choices=field) == 1


def test_labels_of_several_kinds_are_warned_of(caplog):
    rows = [{"choices": ["ice", "oak"], "label": label, "prediction": 1} for label in ("B", "1")]
    assert accuracy(rows) == 1
    assert "'B' is a letter (rows, row 1); '1' is a position" in caplog.text


def test_the_shots_labels_are_read_as_a_column_too():
    rows = [{"q": "?", "choices": options, "label": "B"} for options in (["B", "A"], ["ice", "oak"], ["x", "y"])]
    (example,) = iter_examples(DataSpec(rows=rows, prompt="q", choices="choices", label="label", fewshot=2))
    assert example.prompt == "? A\n\n? oak\n\n?"


def test_a_letter_is_not_turned_into_the_position_zero():
    rows = [{"choices": ["ice", "oak"], "answer": "B", "prediction": 1}]
    with pytest.raises(GenexpError, match="`int` got 'B', which is not a number"):
        accuracy(rows, label="{{ answer | int }}")
    assert accuracy(rows, label="{{ answer | int(1) }}") == 1
