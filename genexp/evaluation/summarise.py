"""From scored samples to metrics, confidence intervals and tables. This needs neither ranks nor a model."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from genexp.evaluation.base import Evaluator, Table
from genexp.evaluation.capabilities import AdaptsToSamples, has
from genexp.evaluation.metric import Estimate, Metric, Samples
from genexp.evaluation.statistics import estimate, interval, totals_of

log = logging.getLogger(__name__)


class Summary(NamedTuple):
    metrics: dict[str, float]
    tables: dict[str, Table]
    declared: dict[str, Metric]
    resampled: dict[str, np.ndarray]


def summarise(evaluator: Evaluator, samples: Samples, grouped: bool = False) -> Summary:
    """Summarise all the samples, and under a prefix each subset of them.

    The prefixes are `by/<group>/`, `macro/` for the mean of the groups, and `unseen/` for rows not trained on.
    """
    evaluator = summariser_of(evaluator, samples)
    groups = _samples_by_group(samples) if grouped else {}
    unseen = [sample for sample in samples if not sample.get("seen_in_training")]
    has_unseen = 0 < len(unseen) < len(samples)

    estimates = {"": _estimate_with_count(evaluator, samples)}
    if groups:
        by_group = {f"by/{name}/": _estimate_with_count(evaluator, groups[name]) for name in sorted(groups)}
        estimates |= by_group
        estimates["macro/"] = _macro_average(evaluator, list(by_group.values()))
    if has_unseen:
        estimates["unseen/"] = _estimate_with_count(evaluator, unseen)

    metrics, resampled = _flatten_with_intervals(estimates)
    possible = with_subsets(evaluator.metrics, groups, has_unseen)
    declared = {name: metric for name, metric in possible.items() if name in metrics}
    tables = dict(evaluator.tables(totals_of(evaluator, samples)))
    return Summary(metrics, tables, declared, resampled)


def summariser_of(evaluator: Evaluator, samples: Samples) -> Evaluator:
    """Return the evaluator as it summarises these samples, which may have revealed more of its metrics."""
    return cast(Evaluator, evaluator.for_samples(samples)) if has(evaluator, AdaptsToSamples) else evaluator


def with_subsets(metrics: Mapping[str, Metric], groups: Iterable[str], unseen: bool) -> dict[str, Metric]:
    """Return the declared metrics, and a copy of them under each prefix that `summarise` will use."""
    group_names = sorted(groups)
    prefixes = ["macro/"] if group_names else []
    if unseen:
        prefixes.append("unseen/")
    prefixes += [f"by/{name}/" for name in group_names]
    declared = dict(metrics)
    for prefix in prefixes:
        for name, metric in metrics.items():
            declared.setdefault(prefix + name, replace(metric, mean_of=None))
    return declared


def _samples_by_group(samples: Samples) -> dict[str, list[Mapping[str, Any]]]:
    """Return each group's samples, with the scores that they have when the group alone is the corpus."""
    groups: dict[str, list[Mapping[str, Any]]] = defaultdict(list)
    for sample in samples:
        groups[sample["group"]].append({**sample, **sample.get("within_group", {})})
    return groups


def _flatten_with_intervals(estimates: Mapping[str, Estimate]) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """Return (metrics, resampled) under their full names, given the estimates by prefix.

    Where the evaluator has a metric with a name that would be derived here, the evaluator's metric is kept.
    """
    metrics: dict[str, float] = {}
    resampled = {}
    for prefix, subset in estimates.items():
        for name, value in subset.values.items():
            metrics.setdefault(prefix + name, value)
        for name, resamples in subset.resampled.items():
            if prefix and prefix + name in estimates[""].values:
                continue
            resampled[prefix + name] = resamples
            low_name, high_name = f"{name}_ci_low", f"{name}_ci_high"
            if low_name not in subset.values and high_name not in subset.values:
                metrics[prefix + low_name], metrics[prefix + high_name] = interval(resamples)
    return metrics, resampled


def _estimate_with_count(evaluator: Evaluator, rows: Samples) -> Estimate:
    values, resampled = estimate(evaluator, rows)
    if values.get("n", len(rows)) != len(rows):
        log.warning("%s's metric 'n' gives way to the number of rows. Give it another name.", type(evaluator).__name__)
    return Estimate(values | {"n": len(rows)}, resampled)


def _macro_average(evaluator: Evaluator, groups: list[Estimate]) -> Estimate:
    """Return each metric's unweighted mean over the groups that have it, and that mean on every resample."""
    macro = Estimate({}, {})
    for name in evaluator.metrics:
        with_metric = [group for group in groups if name in group.values]
        if with_metric:
            macro.values[name] = math.fsum(group.values[name] for group in with_metric) / len(with_metric)
        if any(name in group.resampled for group in with_metric):
            rotated = []
            for position, group in enumerate(with_metric):
                # A group of one row has no resamples, and adds its value to all of them.
                resamples = group.resampled.get(name, group.values[name])
                # Groups of equal size get the same random draws, which would correlate their resamples.
                # Rotating each group's resamples by a different offset averages independent ones instead.
                rotated.append(np.roll(resamples, position))
            macro.resampled[name] = np.asarray(sum(rotated)) / len(with_metric)
    return macro
