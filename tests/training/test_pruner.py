"""Which jobs are pruned, on run folders with made-up scores."""

import json
import math

import numpy as np
import pytest

from genexp.evaluation.selection import Objective
from genexp.runs.folder import RunFolder
from genexp.runs.records import Event
from genexp.runs.sweep_jobs import JOB_STATUS_FILE, record_job
from genexp.training.pruning import Pruner

LAST_STEP = 100
ROW_DIFFICULTY = np.random.default_rng(0).normal(size=200)


class Sweep:
    """Its jobs have one evaluator, whose metric is the mean of a number for each row."""

    def __init__(self, folder, better="higher"):
        self.folder, self.objective, self.job_count = folder, Objective("dev", "score", better), 0
        self.generator = np.random.default_rng(1)

    def start(self, rate, seed=1, status="finished", rows="same"):
        run = RunFolder(self.folder / str(self.job_count))
        run.write_manifest(
            overrides=[f"trainer.learning_rate={rate}", f"seed={seed}"],
            status=status,
            select={"metric": self.objective.key, "better": self.objective.better},
            evaluators={"dev": {"score": {"better": self.objective.better, "mean_of": "score"}}},
            presentations={"dev": {}},
            fingerprints={"eval.dev.data": {"rows": rows}},
        )
        record_job(self.folder, self.job_count, run, "started")
        self.job_count += 1
        return run

    def evaluate(self, run, step, scores):
        path = run.samples_path("dev", step)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps({"score": score}) + "\n" for score in scores.tolist()))
        with np.errstate(invalid="ignore"):
            metrics = {
                "score": scores.mean(),
                "score_stderr": scores.std(ddof=1) / len(scores) ** 0.5,
                "n": len(scores),
            }
        run.append_event(Event(step=step, **{f"eval/dev/{name}": value for name, value in metrics.items()}))

    def is_pruned(self, run, step, after=0):
        return Pruner(run, {"after": after, "sweep_folder": ".."}, self.objective).verdict(step, LAST_STEP) is not None

    def train(self, rate, curve, after=0, **options):
        """Run a job with these scores by step, and return the step at which it is pruned, if any."""
        run = self.start(rate, **options)
        for step, score in curve.items():
            self.evaluate(run, step, score + ROW_DIFFICULTY + self.generator.normal(scale=0.01, size=200))
            if self.is_pruned(run, step, after):
                run.update_manifest(status="pruned")
                return step
        return None


def flat(score):
    return dict.fromkeys((10, 20, 40, 100), score)


@pytest.mark.parametrize(("better", "worse_score"), [("higher", 4), ("lower", 6), ("lower", math.inf)])
@pytest.mark.parametrize(("after", "pruned_at"), [(0, 10), (20, 20), (21, 40), (41, None)])
def test_a_job_that_is_clearly_behind_stops_from_the_named_step(tmp_path, better, worse_score, after, pruned_at):
    sweep = Sweep(tmp_path, better)
    assert sweep.train(1, flat(5), after) is None
    assert sweep.train(2, flat(worse_score), after) == pruned_at


@pytest.mark.parametrize(
    "curve",
    [
        pytest.param(flat(6), id="ahead"),
        pytest.param(flat(4.9), id="behind by no more than a seed might do"),
        pytest.param({10: 1, 20: 2.3, 40: 3.6, 100: 5.3}, id="catching up"),
        pytest.param({10: 6, 20: 1, 40: 1}, id="its best step wins"),
        pytest.param({15: 1, 25: 1}, id="evaluated at other steps"),
        pytest.param(flat(math.nan), id="no score"),
    ],
)
def test_a_job_that_may_still_win_goes_on(tmp_path, curve):
    sweep = Sweep(tmp_path)
    sweep.train(1, flat(5))
    assert sweep.train(2, curve, after=20) is None


def test_seeds_of_one_setting_are_no_rivals(tmp_path):
    sweep = Sweep(tmp_path)
    assert [sweep.train(1, flat(score), seed=seed) for seed, score in enumerate([9, 1, 0])] == [None] * 3


@pytest.mark.parametrize(("scores_by_seed", "pruned_at"), [([5, 5.1, 4.9], 10), ([3, 5, 7], None)])
def test_a_gap_is_weighed_against_the_seeds_spread(tmp_path, scores_by_seed, pruned_at):
    sweep = Sweep(tmp_path)
    for seed, score in enumerate(scores_by_seed):
        sweep.train(1, flat(score), seed=seed)
    assert sweep.train(2, flat(2.5), seed=0) == pruned_at


@pytest.mark.parametrize("fault", ["failed", "other rows", "damaged events", "damaged samples", "of an earlier sweep"])
def test_a_job_that_cannot_be_compared_is_no_rival(tmp_path, fault, caplog):
    sweep = Sweep(tmp_path)
    sweep.train(1, {10: 5}, status="failed" if fault == "failed" else "finished", rows=fault == "other rows")
    if fault == "damaged events":
        (tmp_path / "0/metrics.jsonl").write_text("nonsense\n")
    if fault == "damaged samples":
        (tmp_path / "0/samples/dev/step-10.jsonl").write_text("nonsense\n")
    if fault == "of an earlier sweep":
        (tmp_path / JOB_STATUS_FILE).unlink()
    assert sweep.train(2, {10: 1}, rows=False) is None
    assert ("prune.after" in caplog.text) == (fault in ("other rows", "damaged events", "damaged samples"))


def test_the_error_rate_is_divided_over_the_evaluations(tmp_path):
    """The same gap, of 2.5 standard errors, counts if it is the job's only test, and not if it is one of many."""
    verdicts = []
    for number, steps in enumerate([[99], [98, 99]]):
        sweep = Sweep(tmp_path / str(number))
        sweep.train(1, dict.fromkeys(steps, 5))
        verdicts.append(sweep.train(2, dict.fromkeys(steps, 5 - 2.5 * ROW_DIFFICULTY.std() / 10), after=99))
    assert verdicts == [99, None]
