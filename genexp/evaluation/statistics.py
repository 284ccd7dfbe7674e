"""Metrics from totals, with standard errors and their values on seeded bootstrap resamples."""

import logging
import math
from collections.abc import Iterator, Sequence

import numpy as np

from genexp.core import heartbeat
from genexp.core.errors import GenexpError, describe
from genexp.evaluation.base import Evaluator
from genexp.evaluation.capabilities import OwnEstimate, has
from genexp.evaluation.metric import Estimate, Samples, Totals
from genexp.evaluation.subsets import clusters_of
from genexp.metrics.row_mean import RowMean

log = logging.getLogger(__name__)


def totals_of(evaluator: Evaluator, rows: Samples) -> Totals:
    """Return each field reduced over the rows, and their number as `n`."""
    totals = {field: reduction.total([row[field] for row in rows]) for field, reduction in evaluator.reduce.items()}
    return totals | {"n": len(rows)}


def metrics_of(evaluator: Evaluator, totals: Totals) -> dict[str, float]:
    """Return the metrics in the order in which they are declared. A count stays an int."""
    declared = evaluator.metrics
    values = {name: totals[metric.mean_of] / totals["n"] for name, metric in declared.items() if metric.mean_of}
    values |= evaluator.compute(totals)
    if values.keys() != declared.keys():
        raise GenexpError(f"{type(evaluator).__name__} declares the metrics {list(declared)}, and gave {list(values)}")
    return {name: values[name] if isinstance(values[name], int) else float(values[name]) for name in declared}


def metrics_of_rows(evaluator: Evaluator, rows: Samples) -> dict[str, float]:
    return metrics_of(evaluator, totals_of(evaluator, rows))


def bootstrap(evaluator: Evaluator, rows: Samples, resamples: int) -> dict[str, np.ndarray]:
    """Return each metric's value on every resample of the rows.

    A metric is left out, with a warning, if resampling fails or biases it.
    """
    resampled = _resample_metrics(evaluator, rows, resamples)
    for name, value in metrics_of_rows(evaluator, rows).items():
        if name not in resampled or evaluator.metrics[name].mean_of:
            continue
        if _is_outside(value, _central_95(resampled[name])):
            log.warning(
                "%s has no interval for %r: resamples repeat rows, which shifts it. Metric(interval=False) says so.",
                type(evaluator).__name__,
                name,
            )
            del resampled[name]
    return resampled


def _resample_metrics(evaluator: Evaluator, rows: Samples, resamples: int) -> dict[str, np.ndarray]:
    wanted = {name: metric for name, metric in evaluator.metrics.items() if metric.better and metric.interval}
    series: dict[str, list[float]] = {name: [] for name in wanted}
    resamplers = {
        field: reduction.resampler([row[field] for row in rows]) for field, reduction in evaluator.reduce.items()
    }
    for draws in draws_of(len(rows), resamples, clusters_of(rows)):
        row_count = int(draws.sum())  # it varies if clusters are drawn
        with np.errstate(invalid="ignore"):
            totals = {field: resample(draws) for field, resample in resamplers.items()} | {"n": row_count}
        values = {name: totals[metric.mean_of] / row_count for name, metric in wanted.items() if metric.mean_of}
        needs_compute = any(name not in values for name in series)
        if needs_compute:
            try:
                values = metrics_of(evaluator, totals)
            except Exception as error:
                owner = type(evaluator).__name__
                log.warning(
                    "%s.compute failed on a resample, so its metrics have no interval. %s", owner, describe(error)
                )
                series = {name: series[name] for name in series if name in values}  # only the means go on
        for name in series:
            series[name].append(values[name])
        heartbeat.beat()
    return {name: np.array(series[name]) for name in series}


def _is_outside(value: float, bounds: tuple[float, float]) -> bool:
    """Whether the value lies outside the bounds by more than rounding."""
    low, high = bounds
    return (value < low or value > high) and not (math.isclose(value, low) or math.isclose(value, high))


def _central_95(values: np.ndarray) -> tuple[float, float]:
    with np.errstate(invalid="ignore"):
        low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)


def standard_error(values: Sequence[float], clusters: Sequence[int] = ()) -> float:
    if 0 < len(set(clusters)) < len(values):
        return math.sqrt(RowMean.of(values, clusters).variance)
    return float(np.std(values, ddof=1)) / math.sqrt(len(values))


def estimate(evaluator: Evaluator, rows: Samples) -> Estimate:
    """Return the metrics of these rows, with the standard errors of the means and the bootstrap's resamples."""
    if has(evaluator, OwnEstimate):
        custom_estimate = evaluator.own_estimate(rows)
        if custom_estimate:
            return custom_estimate
    values = metrics_of_rows(evaluator, rows)
    clusters = clusters_of(rows)
    if len(set(clusters)) < 2:
        return Estimate(values, {})
    for name, metric in evaluator.metrics.items():
        if metric.mean_of and metric.better and metric.interval:
            # The evaluator's own metric of this name wins.
            values.setdefault(f"{name}_stderr", standard_error([row[metric.mean_of] for row in rows], clusters))
    return Estimate(values, bootstrap(evaluator, rows, evaluator.bootstrap) if evaluator.bootstrap else {})


def draws_of(rows: int, resamples: int, clusters: Sequence[int] = ()) -> Iterator[np.ndarray]:
    """Yield, for each resample, how often each row is drawn. With `clusters`, a cluster's rows are drawn together.

    The draws depend only on the arguments, so two evaluations of the same data can be compared pair by pair.
    """
    generator = np.random.default_rng(0)
    cluster_of_row = np.unique(clusters, return_inverse=True)[1] if clusters else np.arange(rows)
    count = int(cluster_of_row.max()) + 1
    for _ in range(resamples):
        yield np.bincount(generator.integers(count, size=count), minlength=count)[cluster_of_row]
