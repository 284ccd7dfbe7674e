"""Metrics from totals, with standard errors and seeded bootstrap intervals."""

import logging
import math
from collections.abc import Iterator, Sequence

import numpy as np

from genexp.core import heartbeat
from genexp.core.errors import GenexpError, describe
from genexp.evaluation.base import Estimate, Evaluator, Samples, Totals
from genexp.evaluation.capabilities import OwnEstimate, has

log = logging.getLogger(__name__)


def totals_of(evaluator: Evaluator, rows: Samples) -> Totals:
    return {field: each.total([row[field] for row in rows]) for field, each in evaluator.reduce.items()} | {
        "n": len(rows)
    }


def metrics_of(evaluator: Evaluator, totals: Totals) -> dict[str, float]:
    declared = evaluator.metrics
    values = {name: totals[metric.mean_of] / totals["n"] for name, metric in declared.items() if metric.mean_of}
    values |= evaluator.compute(totals)
    if values.keys() != declared.keys():
        raise GenexpError(f"{type(evaluator).__name__} declares the metrics {list(declared)}, and gave {list(values)}")
    return {name: values[name] if isinstance(values[name], int) else float(values[name]) for name in declared}


def metrics_of_rows(evaluator: Evaluator, rows: Samples) -> dict[str, float]:
    return metrics_of(evaluator, totals_of(evaluator, rows))


def bootstrap(evaluator: Evaluator, rows: Samples, resamples: int) -> dict[str, np.ndarray]:
    """Each metric on resamples of the rows.

    A metric is left out, with a warning, where resampling fails or plainly doesn't suit it.
    """
    owner = type(evaluator).__name__
    wanted = {name: metric for name, metric in evaluator.metrics.items() if metric.better and metric.interval}
    found: dict[str, list[float]] = {name: [] for name in wanted}
    resamplers = {field: each.resampler([row[field] for row in rows]) for field, each in evaluator.reduce.items()}
    for draws in draws_of(len(rows), resamples):
        with np.errstate(invalid="ignore"):
            totals = {field: resample(draws) for field, resample in resamplers.items()} | {"n": len(rows)}
        values = {name: totals[metric.mean_of] / len(rows) for name, metric in wanted.items() if metric.mean_of}
        try:
            values = metrics_of(evaluator, totals) if found.keys() - values.keys() else values
        except Exception as error:
            log.warning("%s.compute failed on a resample, so its metrics have no interval. %s", owner, describe(error))
        found = {name: each for name, each in found.items() if name in values}
        for name, each in found.items():
            each.append(values[name])
        heartbeat.beat()
    resampled = {name: np.array(each) for name, each in found.items()}
    for name, value in metrics_of_rows(evaluator, rows).items():
        if name in resampled and not wanted[name].mean_of and _excludes(interval(resampled[name]), value):
            log.warning(
                "%s has no interval for %r: resamples repeat rows, which shifts it. Metric(interval=False) says so.",
                owner,
                name,
            )
            del resampled[name]
    return resampled


def _excludes(bounds: tuple[float, float], value: float) -> bool:
    return (value < bounds[0] or value > bounds[1]) and not any(math.isclose(value, each) for each in bounds)


def interval(values: np.ndarray) -> tuple[float, float]:
    """The central 95%."""
    with np.errstate(invalid="ignore"):
        low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)


def standard_error(values: Sequence[float]) -> float:
    return float(np.std(values, ddof=1)) / math.sqrt(len(values))


def estimate(evaluator: Evaluator, rows: Samples) -> Estimate:
    if has(evaluator, OwnEstimate) and (own := evaluator.own_estimate(rows)):
        return own
    values = metrics_of_rows(evaluator, rows)
    if len(rows) < 2:
        return Estimate(values, {})
    for name, metric in evaluator.metrics.items():
        if metric.mean_of and metric.better and metric.interval:
            # The evaluator's own metric of this name wins.
            values.setdefault(f"{name}_stderr", standard_error([row[metric.mean_of] for row in rows]))
    return Estimate(values, bootstrap(evaluator, rows, evaluator.bootstrap) if evaluator.bootstrap else {})


def draws_of(rows: int, resamples: int) -> Iterator[np.ndarray]:
    """How often each row is drawn. This depends on the row count alone, so two evaluations' draws are paired."""
    generator = np.random.default_rng(0)
    return (np.bincount(generator.integers(rows, size=rows), minlength=rows) for _ in range(resamples))
