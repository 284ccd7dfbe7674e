"""Metrics from totals, with standard errors and seeded bootstrap intervals."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from genexp.errors import GenexpError
from genexp.evaluation.base import Evaluator, Totals

Rows = Sequence[Mapping[str, Any]]

UNCERTAINTY_SUFFIXES = ("_stderr", "_ci_low", "_ci_high")


def metrics_of(evaluator: Evaluator, totals: Totals) -> dict[str, float]:
    declared = evaluator.metrics
    values = {name: totals[metric.mean_of] / totals["n"] for name, metric in declared.items() if metric.mean_of}
    values |= evaluator.compute(totals)
    if values.keys() != declared.keys():
        raise GenexpError(f"{type(evaluator).__name__} declares the metrics {list(declared)}, and gave {list(values)}")
    return {name: values[name] if isinstance(values[name], int) else float(values[name]) for name in declared}


def metrics_of_rows(evaluator: Evaluator, rows: Rows) -> dict[str, float]:
    totals = {
        field: reduction.merge([reduction.partial(list(enumerate(row[field] for row in rows)))])
        for field, reduction in evaluator.reduce.items()
    }
    return metrics_of(evaluator, totals | {"n": len(rows)})


def bootstrap(evaluator: Evaluator, rows: Rows, resamples: int) -> dict[str, np.ndarray]:
    """Each metric on resamples of the rows. The draws depend on the row count alone, so two runs' are paired."""
    resamplers = {field: each.resampler([row[field] for row in rows]) for field, each in evaluator.reduce.items()}
    generator = np.random.default_rng(0)
    values = []
    with np.errstate(invalid="ignore"):
        for _ in range(resamples):
            draws = np.bincount(generator.integers(len(rows), size=len(rows)), minlength=len(rows))
            totals = {field: resample(draws) for field, resample in resamplers.items()}
            values.append(metrics_of(evaluator, totals | {"n": len(rows)}))
    return {
        name: np.array([each[name] for each in values]) for name, metric in evaluator.metrics.items() if metric.better
    }


def interval(values: np.ndarray) -> tuple[float, float]:
    """The central 95%."""
    with np.errstate(invalid="ignore"):
        low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)


def uncertainty(evaluator: Evaluator, rows: Rows) -> dict[str, float]:
    if len(rows) < 2:
        return {}
    values = {}
    for name, metric in evaluator.metrics.items():
        if metric.mean_of and metric.better:
            spread = np.std([row[metric.mean_of] for row in rows], ddof=1)
            values[f"{name}_stderr"] = float(spread) / math.sqrt(len(rows))
    if evaluator.bootstrap:
        for name, resampled in bootstrap(evaluator, rows, evaluator.bootstrap).items():
            values[f"{name}_ci_low"], values[f"{name}_ci_high"] = interval(resampled)
    return values
