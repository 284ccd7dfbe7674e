"""`type: function`, majority votes and mathematical answers."""

import pytest

from genexp.core.errors import GenexpError
from tests.support.models import causal_model, evaluated

ROWS = [{"prediction": text, "references": ["yes"], "id": f"q{at}"} for at, text in enumerate(["yes", "no way", "no"])]


def scored(function, **options):
    return evaluated(None, {"type": "function", "function": function, "data": {"rows": ROWS}, **options})


def test_a_boolean_gives_its_mean_under_the_functions_name():
    def is_right(prediction, references, row):
        return prediction in references

    result = scored(is_right, group_by="{{ prediction | length > 2 }}")
    assert (result.metrics["is_right"], result.metrics["macro/is_right"]) == (1 / 3, 1 / 4)
    assert result.metrics["is_right_ci_low"] < 1 / 3 < result.metrics["is_right_ci_high"]
    assert [(row["id"], row["is_right"]) for row in result.samples] == [("q0", 1), ("q1", 0), ("q2", 0)]


@pytest.mark.parametrize("keys", [None, {"letters": "lower", "words": None}])
def test_a_dict_gives_a_metric_for_each_key(keys):
    result = scored(lambda text, references, row: {"letters": len(text), "words": len(text.split())}, keys=keys)
    assert (result.metrics["letters"], result.metrics["words"]) == (11 / 3, 4 / 3)
    assert [result.declared[name].better for name in ("letters", "words")] == list(
        (keys or {1: "higher", 2: "higher"}).values()
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda text, references, row: 1 / (len(text) - 6), "row 2.* raised ZeroDivisionError"),
        (lambda text, references, row: None, "row 1.* gave None"),
        (lambda text, references, row: {text: 1}, "returned the keys"),
        (lambda text: 1, r"must take \(prediction, references, row\)"),
    ],
)
def test_a_faulty_function_is_named_with_its_row(function, message):
    with pytest.raises(GenexpError, match=message):
        scored(function)


@pytest.mark.parametrize("name", ["a_stderr", "a_ci_low", "a_ci_high", "macro/a", "by/q0/a"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_key_keeps_its_value_where_genexp_would_derive_that_name(name, order):
    result = scored(lambda text, references, row: dict([("a", len(text)), (name, 70)][::order]), group_by="id")
    assert (result.metrics["a"], result.metrics[name], result.metrics[f"macro/{name}"]) == (11 / 3, 70, 70)
    assert (result.metrics[f"{name}_stderr"], result.declared[name].mean_of) == (0, name)
    assert "the rows all agree" in result.no_interval[name]


@pytest.mark.parametrize("name", ["n", "seen_in_training", "within_group"])
def test_a_key_that_genexp_reads_itself_is_refused(name):
    with pytest.raises(GenexpError, match=f"returned '{name}', a name that genexp uses"):
        scored(lambda text, references, row: {name: 1})


def test_the_majority_votes_on_extracted_answers():
    rows = [
        {"prediction": ["so 7", "it is 7.0", "9"], "references": ["7"]},
        {"prediction": ["7", "8", "maybe 8"], "references": ["7"]},
        {"prediction": ["none", "no idea", "7"], "references": ["7"]},
    ]
    sampling = {"do_sample": True, "num_return_sequences": 3}
    config = {"type": "exact_match", "extract": r"([\d.]+)", "normalize": "numeric", "generate": sampling}
    result = evaluated(None, config | {"data": {"rows": rows}})
    assert [row["majority"] for row in result.samples] == [1, 0, 1]
    assert (result.metrics["majority"], result.metrics["pass@3"]) == (2 / 3, 1)


def test_equivalent_mathematical_answers_match():
    cases = [
        (r"First 3, so it is $\boxed{\frac{1}{2}}$. Step 4 checks it.", "0.5", 1),
        (r"\boxed{x^2 + 2x + 1}", "(x+1)^2", 1),
        ("The answer is 1,200.", "She has 3 left.\n#### 1200", 1),
        (r"\boxed{\frac{1}{3}}", "0.5", 0),
        ("I don't know", "2", 0),
    ]
    rows = [{"prediction": prediction, "references": [reference]} for prediction, reference, _ in cases]
    result = evaluated(None, {"type": "exact_match", "normalize": "math", "data": {"rows": rows}})
    assert [row["exact_match"] for row in result.samples] == [right for *_, right in cases]


def test_samples_with_no_references_are_rescored_and_a_kept_column_poses_as_no_answer():
    config = {"type": "function", "function": lambda text, references, row: len(text) + len(references)}
    data = {"rows": [{"q": "abc", "answer": "gold"}], "prompt": "q"}
    first = evaluated(causal_model(), config | {"data": data, "keep_columns": ["answer"]})
    assert (first.samples[0]["source_answer"], "answer" in first.samples[0]) == ("gold", False)
    assert evaluated(None, config | {"data": {"rows": first.samples}}).metrics["lambda"] == first.metrics["lambda"] > 0
