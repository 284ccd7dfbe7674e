"""Each metric's `Variation`, from an evaluation's samples. An evaluation and a later comparison both use this."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from genexp.evaluation.metric import Metric, Samples
from genexp.evaluation.subsets import MACRO, WHOLE, clusters_of, group_prefixes
from genexp.metrics.intervals import Scale
from genexp.metrics.row_mean import RowMean
from genexp.metrics.variation import Variation, inferred_scale

# In a resamples file, every other key is a metric's name.
_DETAILS_KEY = "_variation"


def row_means(metrics: Mapping[str, Metric], subsets: Mapping[str, Samples]) -> dict[str, RowMean]:
    """Return the metrics that are a field's mean, for every subset, under their full names."""
    means = {}
    for prefix, samples in subsets.items():
        clusters = clusters_of(samples)
        for name, metric in metrics.items():
            is_taken = prefix + name in means  # by a metric of the evaluator's own, such as `by/x/y`
            if metric.mean_of and metric.better and metric.interval and not is_taken:
                means[prefix + name] = RowMean.of([sample[metric.mean_of] for sample in samples], clusters)
    return means


def variations_of(
    metrics: Mapping[str, Metric],
    subsets: Mapping[str, Samples],
    values: Mapping[str, float],
    resampled: Mapping[str, np.ndarray],
    means: Mapping[str, RowMean],
) -> dict[str, Variation]:
    """Return the variation of each of an evaluator's `metrics`, also for each subset and the groups' average.

    The keys of `values`, `resampled` and `means` have their subset's prefix, as those of the result do.
    """
    draws = {prefix: len(set(clusters_of(samples))) for prefix, samples in subsets.items()}
    groups = group_prefixes(subsets)
    if groups:
        draws[MACRO] = round(len(groups) ** 2 / sum(1 / draws[prefix] for prefix in groups))  # Kish's effective size

    variations = {}
    for name, metric in metrics.items():
        if not (metric.better and metric.interval):
            continue
        scale = metric.scale or _scale_from_all_rows(means.get(name), resampled.get(name), metric)
        for prefix in draws:
            full_name = prefix + name
            if full_name not in values or (prefix != WHOLE and full_name in metrics):  # the evaluator's own name wins
                continue
            mean = means.get(full_name)
            if prefix == MACRO:
                mean = _average_of([means.get(group + name) for group in groups if group + name in values])
            variations[full_name] = Variation(
                value=values[full_name], draws=draws[prefix], scale=scale, mean=mean, resamples=resampled.get(full_name)
            )
    return variations


def _scale_from_all_rows(mean: RowMean | None, resamples: np.ndarray | None, metric: Metric) -> Scale | None:
    observed = resamples if mean is None else mean.values
    return None if observed is None else inferred_scale(observed, metric.better == "higher")


def _average_of(group_means: list[RowMean | None]) -> RowMean | None:
    means = [mean for mean in group_means if mean is not None]
    if len(means) < len(group_means):
        return None
    return RowMean.stratified(means, [1 / len(means)] * len(means))


def as_saved(variations: Mapping[str, Variation], with_means: bool) -> dict[str, Any]:
    """Return a resamples file's content. `with_means` is for means that can't be found again in the samples."""
    saved: dict[str, Any] = {}
    details = {}
    for name, variation in variations.items():
        if variation.resamples is not None:
            saved[name] = [float(f"{value:.7g}") for value in variation.resamples]
        details[name] = {"draws": variation.draws, "scale": variation.scale} | (
            {"mean": variation.mean.to_json()} if with_means and variation.mean else {}
        )
    return saved | {_DETAILS_KEY: details} if details else {}


def saved_resamples(saved: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.array(values) for name, values in saved.items() if name != _DETAILS_KEY}


def with_saved_details(variations: Mapping[str, Variation], saved: Mapping[str, Any]) -> dict[str, Variation]:
    """Return the variations with what only the evaluator knew, such as a metric's declared scale."""
    completed = dict(variations)
    for name, details in saved.get(_DETAILS_KEY, {}).items():
        if name in completed:
            mean = RowMean.from_json(details["mean"]) if "mean" in details else completed[name].mean
            scale = details["scale"] and tuple(details["scale"])
            completed[name] = replace(completed[name], draws=details["draws"], scale=scale, mean=mean)
    return completed
