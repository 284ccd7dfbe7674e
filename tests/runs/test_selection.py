"""The best checkpoint, early stopping and the export."""

import math

import pytest

from genexp.evaluation.selection import EarlyStopping, Objective, Selection
from genexp.reporting.summary import summarise
from tests.support.jobs import EVALUATORS, OVERFITTING, SHARDED, run
from tests.support.weights import curve


def selected(values, better="higher", **stopping):
    selection = Selection(Objective("a", "m", better), EarlyStopping(**stopping))
    for step, value in enumerate(values):
        selection.update(step, {"eval/a/m": value})
        if selection.is_out_of_patience:
            break
    return selection.best_step, step


def test_the_rules_of_selection():
    assert selected([1, 3, 3, 2]) == (1, 3)
    assert selected([3, 1, 2], "lower") == (1, 2)
    assert selected([0, 0, 0]) == (1, 2)
    assert selected([math.nan, 1, math.nan]) == (1, 2)
    assert selected([1, 2, 1, 1, 9], patience=2) == (1, 3)
    assert selected([1, 1.01, 1.02, 9], patience=2, min_delta=0.1) == (2, 2)


def test_the_export_is_the_best_step_with_one_checkpoint_kept(tmp_path):
    test_set = {"eval": {"test": OVERFITTING["eval"]["heldout"] | {"every": "end"}}}
    done = run(tmp_path / "run", SHARDED, test_set, {"trainer": {"save_total_limit": 1}}, ranks=2, base=OVERFITTING)
    scores, best = curve(done, "heldout/perplexity"), done.results()["best"]
    assert 0 < best["step"] < done.results()["step"]
    assert best["value"] == min(scores.values()) == scores[best["step"]]
    assert done.results()["metrics"]["eval/test/perplexity"] == pytest.approx(best["value"], rel=1e-5)
    assert len(list((done / "checkpoints").iterdir())) == 2, "the best, and the newest to resume from"
    again = run(tmp_path / "again", {"mode": "eval", "model": {"name": str(done / "model")}}, base=OVERFITTING)
    assert again.results()["metrics"]["eval/heldout/perplexity"] == pytest.approx(best["value"], rel=1e-5)


@pytest.mark.parametrize("metric", ["perplexity", "token_accuracy"])
def test_early_stopping_ends_every_rank(tmp_path, metric):
    stopping = {"select": f"heldout/{metric}", "early_stopping": {"patience": 2}}
    done = run(tmp_path, SHARDED, stopping, ranks=2, base=OVERFITTING)
    results, scores = done.results(), curve(done, f"heldout/{metric}")
    assert results["stopped_early"]
    assert results["best"]["value"] == (min if metric == "perplexity" else max)(scores.values())
    assert results["step"] == results["best"]["step"] + 2 * OVERFITTING["trainer"]["eval_steps"]
    assert results["step"] < OVERFITTING["trainer"]["max_steps"]


def test_an_unfinished_run_is_summarised_at_the_step_that_training_chose(tmp_path):
    done = run(tmp_path, EVALUATORS, {"select": "dates/exact_match", "trainer": {"eval_steps": 2}})
    assert curve(done, "dates/exact_match") == {0: 0, 2: 0, 4: 0}
    chosen = done.results()["best"]["step"]
    (done / "results.json").unlink()
    assert summarise(done).best_step == chosen == 2
