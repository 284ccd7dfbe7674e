"""A column that the config doesn't name, and that isn't a documented default, never changes a score."""

import ast
import functools
import json
import random
import re
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers

import genexp
from genexp.evaluation.registry import BUILT_IN
from genexp.models.tiny import tiny_config
from tests.data.support import save
from tests.support.judge import mock_judge
from tests.support.models import causal_model, evaluated

PACKAGE = Path(genexp.__file__).parent
CALL = {"name": "weigh", "arguments": {"what": "cork"}}
QUESTION = {"role": "user", "content": "Which floats?"}
ROWS = [
    {
        "asked": asked,
        "truth": truth,
        "said": "cork",
        "offered": ["cork", "lead"],
        "right": right,
        "guess": guess,
        "tags": [truth, "solid"],
        "guessed_tags": ["solid"] if guess else ["cork", "solid"],
        "talk": [QUESTION, {"role": "assistant", "content": truth}],
        "calling": [QUESTION, {"role": "assistant", "tool_calls": [CALL]}],
        "called": json.dumps(CALL) if guess else "no",
    }
    for asked, truth, right, guess in [("Floats?", "cork", 0, 0), ("Sinks?", "lead", 1, 0), ("Is grey?", "lead", 1, 1)]
]
SAVED = {"prompt": "asked", "target": "truth", "prediction": "said"}
CHOICES = {"prompt": "asked", "choices": "offered", "label": "right"}
SHORT = {"generate": {"max_new_tokens": 3}}
# Each has an evaluator's type, its fields, its options and its model.
SETUPS = {
    "saved exact_match": ("exact_match", SAVED, {}, None),
    "saved text_overlap": ("text_overlap", SAVED, {}, None),
    "saved captioning": ("captioning", {"target": "truth", "prediction": "said"}, {}, None),
    "saved choices": ("multiple_choice", CHOICES | {"prediction": "said"}, {}, None),
    "saved classes": ("classification", {"label": "right", "prediction": "guess"}, {}, None),
    "saved multi-label": ("classification", {"label": "tags", "prediction": "guessed_tags"}, {}, None),
    "saved regression": ("regression", {"label": "right", "prediction": "guess"}, {}, None),
    "saved tool_calls": ("tool_calls", {"messages": "calling", "prediction": "called"}, {}, None),
    "saved function": ("function", SAVED, {"function": f"{__name__}.is_right"}, None),
    "saved judge": ("judge", SAVED, {"rubric": "{{ prediction }} {{ reference }}", "model": "judge"}, None),
    "exact_match": ("exact_match", {"prompt": "asked", "target": "truth", "fewshot": 1}, SHORT, "causal"),
    "chat perplexity": ("perplexity", {"messages": "talk"}, {}, "causal"),
    "pair perplexity": ("perplexity", {"prompt": "asked", "target": "truth", "chat": True}, {}, "causal"),
    "text perplexity": ("perplexity", {"text": "asked"}, {}, "causal"),
    "choices": ("multiple_choice", CHOICES, {}, "causal"),
    "classes": ("classification", {"text": "asked", "label": "right"}, {}, "classifier"),
}
# These have the shapes of things that genexp reads elsewhere.
CELLS = [
    *(None, True, 0, 1, 7, 0.5, "", "cork", "test", "a; b | c", "a.png", "<think>x</think>", "['lead']"),
    *([], ["lead", "cork"], [1, 0], [{"label": 1}, {"label": 0}], {"1": "a", "0": "b"}, [QUESTION]),
    {"text": ["cork", "lead"], "label": [1, 0]},
]


def is_right(prediction, references, row):
    return prediction in references


@functools.cache
def model_of(kind):
    if kind == "classifier":
        torch.manual_seed(0)
        return transformers.GPT2ForSequenceClassification(tiny_config(pad_token_id=256))
    return kind and causal_model()


@functools.cache
def undocumented_names():
    """Return every name that genexp could look for, which is each word in its source's strings, but the defaults."""
    words = set()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and re.fullmatch(r"[a-z]+(_[a-z]+)*", str(node.value)):
                words.add(node.value)
    section = (PACKAGE.parent / "docs/data.md").read_text().partition("## Default columns")[2].partition("\n## ")[0]
    first_cells = "".join(re.findall(r"^\|([^|]*)\|", section, re.MULTILINE))
    defaults = set(re.findall(r"`(\w+)`", first_cells))
    assert {"references", "system"} < defaults
    return sorted(words - defaults - set(ROWS[0]))


def scores(setup, path):
    kind, fields, options, model = SETUPS[setup]
    evaluator = {"type": kind, "bootstrap": 0, "data": {"path": path, **fields}, **options}
    if kind == "judge":
        with mock_judge(lambda text: f"Score: {1 + text.count('cork')}") as judge:
            result = evaluated(None, evaluator | {"base_url": judge.url})
    else:
        result = evaluated(model_of(model), evaluator)
    metrics = {name: value for name, value in result.metrics.items() if "second" not in name}
    return metrics, result.samples


def test_every_evaluator_that_reads_data_is_tried():
    assert {setup[0] for setup in SETUPS.values()} == set(BUILT_IN) - {"inspect", "lm_eval"}


@pytest.mark.parametrize("setup", SETUPS)
def test_other_columns_change_nothing(tmp_path, setup):
    expected = scores(setup, save(tmp_path / "rows.jsonl", ROWS))
    generator = random.Random(setup)
    for _ in range(5):
        names = generator.sample(undocumented_names(), len(undocumented_names()))
        cells = {name: generator.choice(CELLS) for name in names}
        rows = [cells | row if generator.random() < 0.5 else row | cells for row in ROWS]
        assert scores(setup, save(tmp_path / "rows.jsonl", rows)) == expected


@pytest.mark.parametrize("setup", ["saved exact_match", "saved choices", "saved classes", "saved regression"])
def test_nor_do_they_in_a_table(tmp_path, setup):
    pd.DataFrame(ROWS).to_csv(path := tmp_path / "rows.csv", index=False)
    expected, generator = scores(setup, path), random.Random(setup)
    for _ in range(10):
        names = generator.sample(undocumented_names(), 8)
        rows = [{name: generator.choice(CELLS) for name in names} | row for row in ROWS]
        pd.DataFrame(rows).to_csv(path, index=False)
        assert scores(setup, path) == expected


def test_a_column_called_decisions_counts_only_in_a_samples_file(tmp_path):
    expected = scores("saved multi-label", save(tmp_path / "rows.jsonl", ROWS))
    rows = [row | {"decisions": 40} for row in ROWS]
    assert scores("saved multi-label", save(tmp_path / "rows.jsonl", rows)) == expected
