"""Paired comparisons of runs."""

import json
import math
import shutil

import numpy as np
import pytest
import scipy.stats

from genexp.app import commands
from genexp.core.errors import GenexpError
from genexp.reporting.compare import compare_runs
from tests.support.commands import command
from tests.support.jobs import run, scoring_run


def run_with(folder, right):
    return scoring_run(folder, ["yes" if is_right else "\x1b[2Jno" for is_right in right]).path


def test_the_paired_interval_agrees_with_scipy(tmp_path, capsys):
    a = np.random.default_rng(0).random(300) < 0.5
    b = a | (np.arange(300) < 24)  # a gain that unpaired intervals would hide
    folders = [run_with(tmp_path / "a", a), run_with(tmp_path / "b", b)]
    (comparison,) = compare_runs(folders, None)
    difference, found = b.astype(float) - a, comparison["metrics"]["exact_match"]
    expected = scipy.stats.bootstrap([difference], np.mean, method="percentile", rng=0).confidence_interval
    assert found["difference"] == pytest.approx(difference.mean())
    assert (found["ci_low"], found["ci_high"]) == pytest.approx(tuple(expected), abs=0.005)
    assert found["verdict"] == "B is better"
    assert [flip["index"] for flip in comparison["flips"]] == np.flatnonzero(difference).tolist()
    commands.run(["compare", *map(str, reversed(folders))])
    printed = capsys.readouterr().out
    assert "A is better" in printed
    assert "B: \\x1b[2Jno" in printed


def test_a_small_difference_is_within_noise(tmp_path):
    folders = [run_with(tmp_path / "a", [1, 0, 0, 1, 0]), run_with(tmp_path / "b", [0, 1, 1, 1, 0])]
    assert compare_runs(folders, None)[0]["metrics"]["exact_match"]["verdict"] == "within noise"


def test_runs_with_other_data_are_not_paired(tmp_path):
    folders = [scoring_run(tmp_path / word, ["yes", "no"], reference=word).path for word in ("yes", "no")]
    with pytest.raises(GenexpError, match="eval.qa has other data"):
        compare_runs(folders, None)


def test_a_nan_is_not_within_noise(tmp_path):
    def choosing(name, scores):
        rows = [{"choices": ["a", "b"], "label": 0, "prediction": prediction} for prediction in ([0, 1], scores)]
        return run(
            tmp_path / name, {"mode": "score", "eval": {"c": {"type": "multiple_choice", "data": {"rows": rows}}}}
        )

    (comparison,) = compare_runs([choosing("a", [1, 0]).path, choosing("b", [math.nan, 0]).path], None)
    assert comparison["metrics"]["accuracy"]["verdict"] == "not a number"


def test_a_final_evaluator_is_compared_at_the_step_of_its_weights(tmp_path):
    done = scoring_run(tmp_path / "run", ["yes", "no"])
    (event,) = done.events()
    (done / "metrics.jsonl").unlink()
    done.append_event(event | {"step": 12, "selected_step": 4})
    done.samples_path("qa", 0).rename(done.samples_path("qa", 12))
    (comparison,) = compare_runs([tmp_path / "run@4", done.path], None)
    assert (comparison["a"]["step"], comparison["b"]["step"]) == (4, 4)


PLUGIN = """
from dataclasses import dataclass
from pathlib import Path

from genexp import GenerationEvaluator, Metric, Sum

Path(__file__).with_name("imported").touch()


@dataclass(frozen=True, kw_only=True)
class Length(GenerationEvaluator):
    reduce = {"length": Sum()}
    metrics = {"length": Metric(mean_of="length"), "square": Metric()}

    def compute(self, totals):
        return {"square": (totals["length"] / totals["n"]) ** 2}

    def score(self, example, prediction):
        return {"length": len(prediction.text)}
"""


@pytest.mark.slow
@pytest.mark.parametrize("saved_resamples", [True, False])
def test_looking_at_a_run_runs_none_of_its_code_unless_asked(tmp_path, saved_resamples):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    for name, word in (("a", "x"), ("b", "xxx")):
        rows = [{"prediction": word * length, "references": ["x"]} for length in range(1, 9)]
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
        evaluator = ["eval.it._target_=plugin.py:Length", f"eval.it.data.path={name}.json"]
        command("mode=score", "wandb.mode=disabled", *evaluator, f"hydra.run.dir=runs/{name}", cwd=tmp_path)
        if not saved_resamples:
            shutil.rmtree(tmp_path / "runs" / name / "resamples")
    (tmp_path / "imported").unlink()

    assert command("compare", "runs/a", "runs/b", "--flips=0", cwd=tmp_path).count("B is better") == 1 + saved_resamples
    for arguments in (["report", "runs/a"], ["report", "runs"], ["runs", "runs"]):
        command(*arguments, cwd=tmp_path)
    assert not (tmp_path / "imported").exists()
    assert command("compare", "runs/a", "runs/b", "--flips=0", "--trust-code", cwd=tmp_path).count("B is better") == 2
