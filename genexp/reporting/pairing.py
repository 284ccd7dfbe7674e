"""The paired bootstrap: the difference between two evaluations of the same rows, with a confidence interval.

Resample i draws the same rows in every evaluation, so two evaluations' resampled metrics can be subtracted.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, TypedDict

import numpy as np

from genexp.core import files
from genexp.core.errors import GenexpError
from genexp.evaluation import statistics
from genexp.evaluation.base import Evaluator
from genexp.evaluation.capabilities import UsesOutsideResources
from genexp.evaluation.registry import build_evaluators, installed_class
from genexp.evaluation.sample import Sample
from genexp.evaluation.summarise import summariser_of
from genexp.reporting.summary import RunSummary
from genexp.runs.added_scores import AddedScores
from genexp.runs.records import DeclaredMetric
from genexp.runs.resume import saved_config

Draws = Mapping[str, np.ndarray]
"""For each metric, its value in every bootstrap resample."""


class Difference(TypedDict):
    """One metric in evaluations A and B. The difference and its 95% confidence interval are of B minus A."""

    a: float
    b: float
    difference: float
    ci_low: float | None
    ci_high: float | None
    verdict: str


class ScoreColumn(NamedTuple):
    """The column of a sample that says how good its prediction is."""

    name: str
    higher_is_better: bool


class SavedEvaluation(NamedTuple):
    """What a run folder holds for the evaluator `name` at the step that names its files."""

    summary: RunSummary
    name: str
    step: int

    @property
    def weights_step(self) -> int:
        """The step whose weights were scored. It differs from `step` for an evaluator with `every: end`."""
        for weights_step, file_step in self.summary.scored_steps(self.name).items():
            if file_step == self.step:
                return weights_step
        return self.step

    @property
    def declared(self) -> dict[str, DeclaredMetric]:
        return self.summary.manifest["evaluators"][self.name]

    def metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for event in self.summary.events:
            if event.step == self.step:
                metrics |= event.metrics_of(self.name)
        return metrics

    def samples(self) -> list[Sample]:
        run = self.summary.run
        samples = run.samples(self.name, self.step)
        expected_count = self.summary.final.get(f"eval/{self.name}/n")
        if expected_count and len(samples) != expected_count:
            problem = f"is damaged: it has {len(samples)} of {expected_count} rows"
            raise files.DamagedError(run.samples_path(self.name, self.step), problem)
        return samples

    def saved_draws(self) -> Draws:
        """Return the resamples that the run saved, or none if their file is missing or damaged."""
        with suppress(files.DamagedError):
            saved = files.read_json(self.summary.run.resamples_path(self.name, self.step))
            return {metric: np.array(values) for metric, values in saved.items()}
        return {}

    def rebuild_evaluator(self, trust_code: bool) -> Evaluator | None:
        """Build the evaluator from the run's config.

        Return None if it needs more than the samples, such as a judge, or is a user's class without `trust_code`.
        """
        run = self.summary.run
        configs = saved_config(run).get("eval", {}) | AddedScores.of(run).configs()
        config = configs.get(self.name)
        if not config:
            return None
        if config.get("_target_"):
            if not trust_code:
                return None
        elif issubclass(installed_class(config.get("type"), self.name), UsesOutsideResources):
            return None
        return build_evaluators({self.name: config})[self.name]

    def fresh_draws(self, evaluator: Evaluator, resamples: int) -> Draws:
        samples = self.samples()
        return statistics.bootstrap(summariser_of(evaluator, samples), samples, resamples)

    def draws_of_means(self, resamples: int) -> Draws:
        """Resample the metrics that are a column's mean, which needs no evaluator."""
        samples = self.samples()
        draws = {}
        for name, metric in self.declared.items():
            if metric["better"] and metric["mean_of"] and len(samples) > 1:
                scores = np.array([sample[metric["mean_of"]] for sample in samples], dtype=np.float64)
                counts = statistics.draws_of(len(samples), resamples)
                draws[name] = np.array([times_drawn @ scores / len(samples) for times_drawn in counts])
        return draws

    def saved_or_fresh_draws(self, resamples: int) -> Draws:
        """Return the saved resamples, or else fresh ones if a built-in evaluator can compute them, or else none."""
        with suppress(GenexpError):
            if saved := self.saved_draws():
                return saved
            evaluator = self.rebuild_evaluator(trust_code=False)
            if evaluator and evaluator.bootstrap:
                return self.fresh_draws(evaluator, resamples)
        return {}


def paired_differences(a: SavedEvaluation, b: SavedEvaluation, draws_a: Draws, draws_b: Draws) -> dict[str, Difference]:
    """Return B minus A for each metric that both have and that is better when higher or when lower."""
    metrics_a, metrics_b = a.metrics(), b.metrics()
    differences: dict[str, Difference] = {}
    for metric, declared in a.declared.items():
        if not declared["better"] or metric not in metrics_a or metric not in metrics_b:
            continue
        low = high = None
        if metric in draws_a and metric in draws_b:
            count = min(len(draws_a[metric]), len(draws_b[metric]))
            low, high = statistics.interval(draws_b[metric][:count] - draws_a[metric][:count])
        difference = metrics_b[metric] - metrics_a[metric]
        differences[metric] = {
            "a": metrics_a[metric],
            "b": metrics_b[metric],
            "difference": difference,
            "ci_low": low,
            "ci_high": high,
            "verdict": _verdict(difference, low, high, declared["better"]),
        }
    return differences


def score_column(declared: Mapping[str, DeclaredMetric], sample: Sample) -> ScoreColumn | None:
    """Return the column behind the first metric that is a mean and has a direction, or else `score` if there is one."""
    for metric in declared.values():
        if metric["mean_of"] and metric["better"]:
            return ScoreColumn(metric["mean_of"], higher_is_better=metric["better"] == "higher")
    return ScoreColumn("score", higher_is_better=True) if "score" in sample else None


def _verdict(difference: float, low: float | None, high: float | None, better: str) -> str:
    if math.isnan(difference):
        return "not a number"
    if low is None or high is None or math.isnan(low + high):
        return "no interval"
    if low <= 0 <= high:
        return "within noise"
    return "B is better" if (low > 0) == (better == "higher") else "A is better"
