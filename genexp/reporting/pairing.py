"""The difference between two evaluations of the same rows, with an interval from resamples that draw the same rows."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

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
from genexp.runs.resume import saved_config

Draws = Mapping[str, np.ndarray]


class Side(NamedTuple):
    """One evaluator at one step of a run."""

    summary: RunSummary
    name: str
    step: int

    @property
    def weights_step(self) -> int:
        steps = self.summary.scored_steps(self.name)
        return next((step for step in steps if steps[step] == self.step), self.step)

    def values(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for event in self.summary.events:
            if event.step == self.step:
                values |= event.metrics_of(self.name)
        return values

    def rows(self) -> list[Sample]:
        run = self.summary.run
        rows, count = run.samples(self.name, self.step), self.summary.final.get(f"eval/{self.name}/n")
        if count and len(rows) != count:
            raise files.DamagedError(
                run.samples_path(self.name, self.step), f"is damaged: it has {len(rows)} of {count} rows"
            )
        return rows

    def saved_draws(self) -> Draws:
        with suppress(files.DamagedError):
            saved = files.read_json(self.summary.run.resamples_path(self.name, self.step))
            return {metric: np.array(values) for metric, values in saved.items()}
        return {}

    def evaluator(self, plugins: bool) -> Evaluator | None:
        """None where the run can't rebuild it from its samples alone, or only by running code that isn't wanted."""
        run = self.summary.run
        config = (saved_config(run).get("eval", {}) | AddedScores.of(run).configs()).get(self.name)
        if not config or (config.get("_target_") and not plugins):
            return None
        if not config.get("_target_") and issubclass(
            installed_class(config.get("type"), self.name), UsesOutsideResources
        ):
            return None
        return build_evaluators({self.name: config})[self.name]

    def fresh_draws(self, evaluator: Evaluator, resamples: int) -> Draws:
        rows = self.rows()
        return statistics.bootstrap(summariser_of(evaluator, rows), rows, resamples)

    def draws_of_means(self, resamples: int) -> Draws:
        """Resample the metrics that are a field's mean, which needs no evaluator, unless the run saved its own."""
        if self.saved_draws():
            return {}
        declared, rows = self.summary.manifest["evaluators"][self.name], self.rows()
        draws = {}
        for name, metric in declared.items():
            if metric["better"] and metric["mean_of"] and len(rows) > 1:
                values = np.array([row[metric["mean_of"]] for row in rows], dtype=np.float64)
                counts = statistics.draws_of(len(rows), resamples)
                draws[name] = np.array([times_drawn @ values / len(rows) for times_drawn in counts])
        return draws

    def any_draws(self, resamples: int) -> Draws:
        """Return the saved resamples, or fresh ones where the run has none."""
        with suppress(GenexpError):
            if (
                not (draws := self.saved_draws())
                and (evaluator := self.evaluator(plugins=False))
                and evaluator.bootstrap
            ):
                return self.fresh_draws(evaluator, resamples)
            return draws
        return {}


def paired(a: Side, b: Side, draws: tuple[Draws, Draws]) -> dict[str, dict[str, Any]]:
    """For each metric with a direction that both have."""
    values_a, values_b, found = a.values(), b.values(), {}
    for metric, declared in a.summary.manifest["evaluators"][a.name].items():
        if declared["better"] and metric in values_a and metric in values_b:
            low = high = None
            if all(metric in each for each in draws):
                count = min(len(each[metric]) for each in draws)
                low, high = statistics.interval(draws[1][metric][:count] - draws[0][metric][:count])
            difference = values_b[metric] - values_a[metric]
            found[metric] = {
                "a": values_a[metric],
                "b": values_b[metric],
                "difference": difference,
                "ci_low": low,
                "ci_high": high,
                "verdict": _verdict(difference, low, high, declared["better"]),
            }
    return found


def row_score(declared: Mapping[str, Any], row: Mapping[str, Any]) -> tuple[str, bool] | None:
    """The field of a sample that says how good it is, and whether higher is better."""
    means = (
        (each["mean_of"], each["better"] == "higher")
        for each in declared.values()
        if each["mean_of"] and each["better"]
    )
    return next(means, ("score", True) if "score" in row else None)


def _verdict(difference: float, low: float | None, high: float | None, better: str) -> str:
    if math.isnan(difference):
        return "not a number"
    if low is None or high is None or math.isnan(low + high):
        return "no interval"
    if low <= 0 <= high:
        return "within noise"
    return "B is better" if (low > 0) == (better == "higher") else "A is better"
