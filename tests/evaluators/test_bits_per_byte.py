"""`bits_per_byte` of the right choice, against plain transformers."""

import json
import math
from dataclasses import dataclass

import pytest

from genexp.evaluation.base import Metric
from genexp.evaluation.registry import build_evaluators
from genexp.evaluation.summarise import summarise
from genexp.evaluators.multiple_choice import MultipleChoice
from tests.support.harness import write_group, write_rows, write_task
from tests.support.models import causal_model, evaluated, plain_nll, tiny_tokenizer
from tests.support.ranks import on_ranks

ROWS = [
    {"q": "Cold:", "choices": ["ice", "a fire"], "label": 0, "topic": "a"},
    {"q": "Drink:", "choices": ["sand", "café 茶", "oak"], "label": 1, "topic": "a"},
    {"q": "Tree:", "choices": ["x", "an old oak"], "label": 1, "topic": "b"},
]
CHOICES = {"type": "multiple_choice", "data": {"rows": ROWS, "prompt": "q"}}


def plain_bits_per_byte(prompts_and_answers):
    model, tokenizer = causal_model(), tiny_tokenizer()
    nats = 0
    for prompt, answer in prompts_and_answers:
        ids = tokenizer(f"{prompt} {answer}")["input_ids"]
        nats += plain_nll(model, ids, len(ids) - len(tokenizer(prompt)["input_ids"]))
    return nats / math.log(2) / sum(len(answer.encode()) for _, answer in prompts_and_answers)


def right_answers(rows):
    return [(row["q"], row["choices"][row["label"]]) for row in rows]


def rescored(rows):
    return evaluated(None, {"type": "multiple_choice", "data": {"rows": json.loads(json.dumps(rows))}})


def test_multiple_choice_equals_plain_transformers_and_keeps_its_headline():
    result = evaluated(causal_model(), CHOICES | {"group_by": "topic"})
    assert result.metrics["bits_per_byte"] == pytest.approx(plain_bits_per_byte(right_answers(ROWS)), rel=1e-5)
    assert result.metrics["by/a/bits_per_byte"] == pytest.approx(plain_bits_per_byte(right_answers(ROWS[:2])), rel=1e-5)
    assert list(result.declared)[:3] == ["accuracy", "accuracy_norm", "bits_per_byte"]
    assert result.declared["bits_per_byte"].better == "lower"


def test_saved_loglikelihoods_give_the_same():
    result = evaluated(causal_model(), CHOICES)
    assert rescored(result.samples).metrics["bits_per_byte"] == result.metrics["bits_per_byte"]


@pytest.mark.parametrize("predictions", [["ice", "oak"], [0, 2], [[0.9, 0.1], [0.1, 0.2, 0.7]]])
def test_chosen_labels_and_probabilities_have_none(predictions):
    result = rescored([row | {"prediction": prediction} for row, prediction in zip(ROWS, predictions, strict=False)])
    for metrics in (result.metrics, rescored(result.samples).metrics):
        assert metrics["accuracy"] == 0.5
        assert "bits_per_byte" not in metrics
    assert "bits_per_byte" not in result.declared


def test_samples_of_a_release_are_summarised_without_it():
    samples = [{"accuracy": right, "accuracy_norm": 1} for right in (0, 1)]
    summary = summarise(build_evaluators({"pick": CHOICES})["pick"], samples)
    assert list(summary.declared) == ["accuracy", "accuracy_norm"]


@dataclass(frozen=True, kw_only=True)
class OwnBits(MultipleChoice):
    metrics = MultipleChoice.metrics | {"bits_per_byte": Metric()}

    def score(self, example, prediction):
        return {"accuracy": 1, "accuracy_norm": 0}

    def compute(self, totals):
        return {"bits_per_byte": 7}


def test_a_subclass_keeps_its_own_metric_of_that_name():
    config = {"_target_": f"{__name__}.OwnBits", "data": CHOICES["data"]}
    assert evaluated(causal_model(), config).metrics["bits_per_byte"] == 7


@pytest.mark.slow
def test_lm_evals_choice_tasks_and_their_groups(tmp_path):
    def write(name, rows, **fields):
        usual = {"doc_to_text": "q", "doc_to_choice": "choices", "doc_to_target": "label"}
        files = {"test": write_rows(tmp_path / f"{name}.jsonl", rows)}
        write_task(tmp_path, name, files, test_split="test", output_type="multiple_choice", **usual | fields)

    write("positions", [*ROWS, ROWS[0] | {"label": 5}])
    write("texts", [row | {"label": row["choices"][row["label"]]} for row in ROWS[:2]])
    write_group(tmp_path, "both", ["positions", "texts"])
    write("contexts", ROWS, doc_to_text="label", doc_to_target="q")
    own_metric = {"metric": "bits_per_byte", "aggregation": "mean", "higher_is_better": True}
    write("own", ROWS, process_results="PLACEHOLDER", metric_list=[own_metric])
    (tmp_path / "scoring.py").write_text("def seven(doc, results):\n    return {'bits_per_byte': 7}")
    (tmp_path / "own.yaml").write_text(
        (tmp_path / "own.yaml").read_text().replace("PLACEHOLDER", "!function scoring.seven")
    )

    config = {"type": "lm_eval", "include_path": str(tmp_path), "tasks": ["both", "contexts", "own"]}
    (result,) = on_ranks(1, lambda: evaluated(causal_model(), config))
    answers = right_answers(ROWS)
    expected = {
        "positions": plain_bits_per_byte(answers),
        "texts": plain_bits_per_byte(answers[:2]),
        "both": plain_bits_per_byte(answers + answers[:2]),
        "contexts": plain_bits_per_byte([(choice, question) for question, choice in answers]),
        "own": 7,
    }
    assert {name: result.metrics[f"{name}/bits_per_byte"] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert result.metrics["both/bits_per_byte_ci_low"] < expected["both"] < result.metrics["both/bits_per_byte_ci_high"]
    assert [result.declared[f"{name}/bits_per_byte"].better for name in ("both", "own")] == ["lower", "higher"]
    assert next(iter(result.declared)) == "both/acc"
    assert next(name for name in result.declared if name.startswith("texts/")) == "texts/acc"
