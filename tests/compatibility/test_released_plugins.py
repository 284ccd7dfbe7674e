"""What a plugin of a released genexp is handed, and may define."""

import pytest

import genexp
from tests.compatibility import released_plugins
from tests.support.jobs import HELD_OUT, SHARDED, run
from tests.support.models import causal_model, plain_nll, tiny_tokenizer

ROWS = [{"q": "ab" * n, "options": ["x", "yy" * n], "label": n % 2, "guess": "x"} for n in (1, 2, 3)]
EVERY_HOOK = {
    "_target_": f"{released_plugins.__file__}:EveryHook",
    "data": {"rows": ROWS, "prompt": "q", "label": "label"},
    "weighting": {"power": 2},
    "notes": {"unchecked": 0.5},
    "tags": ["a"],
}


def test_the_released_names():
    released = """Count Evaluator EvaluatorsMixin Example Gather Generation GenerationEvaluator GenexpError Metric Sum
        Table Trainer balanced check_evaluator contiguous evaluate strided""".split()
    assert set(released) <= set(genexp.__all__)
    assert all(getattr(genexp, name).__name__ == name for name in genexp.__all__)


def test_every_hook_with_a_model():
    model, tokenizer = causal_model(), tiny_tokenizer()
    metrics = genexp.evaluate(model, tokenizer, {"it": EVERY_HOOK})
    answers = [(row["q"], f" {row['options'][row['label']]}") for row in ROWS]
    worst = max(plain_nll(model, tokenizer.encode(prompt + answer), len(answer)) for prompt, answer in answers)
    assert (metrics["eval/it/worst"], metrics["eval/it/longest"]) == (pytest.approx(worst, rel=1e-5), 7)
    assert metrics["eval/it/accuracy"] == 1 / 3


def test_every_hook_with_saved_predictions():
    metrics = genexp.evaluate(None, None, {"it": EVERY_HOOK})
    assert (metrics["eval/it/accuracy"], metrics["eval/it/worst"], metrics["eval/it/longest"]) == (1 / 3, 1, 6)


def test_a_plugins_settings_are_checked():
    for wrong, message in (({"power": -1}, "weighting.power: must not"), ({"powre": 1}, "Did you mean 'power'")):
        with pytest.raises(genexp.GenexpError, match=message):
            genexp.evaluate(None, None, {"it": EVERY_HOOK | {"weighting": wrong}})


def test_they_run_in_a_sharded_training_run(tmp_path):
    shouting = {
        "_target_": f"{released_plugins.__name__}.Shouting",
        "data": HELD_OUT,
        "generate": {"max_new_tokens": 4},
    }
    done = run(tmp_path, SHARDED, {"eval": {"it": EVERY_HOOK, "loud": shouting}, "select": "it/worst"}, ranks=2)
    assert (done.results()["metrics"]["eval/loud/loud"], done.results()["metrics"]["eval/it/longest"]) == (1, 7)
    assert [(row["prediction"], row["extra"]) for row in done.samples("it", 4)] == [("2", "kept")] * 3
    assert done.tables_path("it", 4).exists()
