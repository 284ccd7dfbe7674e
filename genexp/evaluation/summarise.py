"""Step 3: from scored rows to metrics, intervals and tables. It needs neither ranks nor a model."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from genexp.evaluation.base import Estimate, Evaluator, Metric, Samples, Table
from genexp.evaluation.capabilities import AdaptsToSamples, has
from genexp.evaluation.statistics import estimate, interval, totals_of

log = logging.getLogger(__name__)


class Summary(NamedTuple):
    metrics: dict[str, float]
    tables: dict[str, Table]
    declared: dict[str, Metric]
    resampled: dict[str, np.ndarray]


def summarise(evaluator: Evaluator, samples: Samples, grouped: bool = False) -> Summary:
    """The whole, then each group, their mean, and the rows that training hasn't seen."""
    evaluator = summariser_of(evaluator, samples)
    groups: dict[str, list[Mapping[str, Any]]] = defaultdict(list)
    for row in samples if grouped else ():
        groups[row["group"]].append({**row, **row.get("within_group", {})})
    unseen = [row for row in samples if not row.get("seen_in_training")]
    subsets = {f"by/{name}/": groups[name] for name in sorted(groups)}
    estimates = {prefix: _counted(evaluator, rows) for prefix, rows in {"": samples, **subsets}.items()}
    if subsets:
        estimates["macro/"] = _mean_of(evaluator, [estimates[prefix] for prefix in subsets])
    if has_unseen := 0 < len(unseen) < len(samples):
        estimates["unseen/"] = _counted(evaluator, unseen)

    # Where one of the evaluator's own metrics has a name that is derived here, it wins.
    metrics, resampled = dict[str, float](), {}
    for prefix, (values, draws) in estimates.items():
        for name, value in values.items():
            metrics.setdefault(prefix + name, value)
        for name, resamples in draws.items():
            if prefix and prefix + name in estimates[""].values:
                continue
            resampled[prefix + name] = resamples
            low, high = f"{name}_ci_low", f"{name}_ci_high"
            if low not in values and high not in values:
                metrics[prefix + low], metrics[prefix + high] = interval(resamples)
    declared = {
        name: each for name, each in with_subsets(evaluator.metrics, groups, has_unseen).items() if name in metrics
    }
    return Summary(metrics, dict(evaluator.tables(totals_of(evaluator, samples))), declared, resampled)


def summariser_of(evaluator: Evaluator, samples: Samples) -> Evaluator:
    """Return the evaluator as it summarises these samples, which may have revealed more of its metrics."""
    return cast(Evaluator, evaluator.for_samples(samples)) if has(evaluator, AdaptsToSamples) else evaluator


def with_subsets(metrics: Mapping[str, Metric], groups: Iterable[str], unseen: bool) -> dict[str, Metric]:
    prefixes = [f"by/{name}/" for name in sorted(groups)]
    prefixes = ["macro/"] * bool(prefixes) + ["unseen/"] * unseen + prefixes
    declared = dict(metrics)
    for prefix in prefixes:
        for name, metric in metrics.items():
            declared.setdefault(prefix + name, replace(metric, mean_of=None))
    return declared


def _counted(evaluator: Evaluator, rows: Samples) -> Estimate:
    values, resampled = estimate(evaluator, rows)
    if values.get("n", len(rows)) != len(rows):
        log.warning("%s's metric 'n' gives way to the number of rows. Give it another name.", type(evaluator).__name__)
    return Estimate(values | {"n": len(rows)}, resampled)


def _mean_of(evaluator: Evaluator, groups: list[Estimate]) -> Estimate:
    """Each group is resampled by itself. One that has a single row counts as certain."""
    macro = Estimate({}, {})
    for name in evaluator.metrics:
        if having := [each for each in groups if name in each.values]:
            macro.values[name] = math.fsum(each.values[name] for each in having) / len(having)
        if any(name in each.resampled for each in having):
            # Groups of one size have the same draws. Shifting those keeps the groups independent.
            draws = (np.roll(each.resampled.get(name, each.values[name]), at) for at, each in enumerate(having))
            macro.resampled[name] = np.asarray(sum(draws)) / len(having)
    return macro
