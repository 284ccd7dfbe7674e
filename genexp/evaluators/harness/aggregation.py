"""Aggregating documents' scores as lm-eval does, for its tasks and groups, with genexp's confidence intervals.

A "key" here is lm-eval's name for a score, `metric,filter`, such as `acc,none`.
"""

import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from genexp.core import heartbeat
from genexp.evaluation.metric import Estimate, Metric, Samples
from genexp.evaluation.statistics import draws_of, standard_error
from genexp.evaluation.subsets import clusters_of
from genexp.evaluators.harness.loading import Loaded, filters_of
from genexp.metrics.row_mean import RowMean

# These take seconds for each resample, so they get no interval.
_SLOW = ("bleu", "chrf", "chrf++", "ter")
_DIRECTIONS: dict[object, Any] = {True: "higher", False: "lower"}


# For each task, its values by key. Beside them lies `sample_len`, by which lm-eval weights the task in a group.
_ByTask = Mapping[str, Mapping[str, Any]]


def metric_name(owner: str, key: str) -> str:
    """Return genexp's name for a score of `owner`, which is a task or a group."""
    metric, _, filter_name = key.rpartition(",")
    return f"{owner}/{metric}" if filter_name == "none" else f"{owner}/{filter_name}/{metric}"


def declared_metrics(loaded: Loaded, samples: Samples = ()) -> dict[str, Metric]:
    """Return the metrics, with any that only the samples reveal. The groups' come first, as the main results."""
    by_task = {name: _task_metrics(task) for name, task in loaded.tasks.items()}
    for sample in samples:
        for key in sample["scores"]:
            by_task[sample["task"]].setdefault(key, Metric())
    by_key = {key: metric for metrics in by_task.values() for key, metric in metrics.items()}

    # Aggregating dummy values shows which keys each group reports.
    zeros = {name: dict.fromkeys(metrics, 0.0) | {"sample_len": 1} for name, metrics in by_task.items()}
    declared = {metric_name(group, key): by_key[key] for group, key, _ in _group_values(loaded, zeros)}
    for name, metrics in by_task.items():
        for key, metric in metrics.items():
            declared[metric_name(name, key)] = metric
    return declared


def _task_metrics(task: Any) -> dict[str, Metric]:
    metrics = {}
    for task_filter in filters_of(task):
        for metric in task.aggregation():
            better = _DIRECTIONS.get(task.higher_is_better().get(metric))
            metrics[f"{metric},{task_filter.name}"] = Metric(better)
    return metrics


class _Scores(NamedTuple):
    """One score of each of a task's documents, and each document's cluster."""

    values: list[Any]
    clusters: list[int]


def _scores_by_task(samples: Samples) -> dict[str, dict[str, _Scores]]:
    by_task: dict[str, dict[str, _Scores]] = defaultdict(lambda: defaultdict(lambda: _Scores([], [])))
    for sample, cluster in zip(samples, clusters_of(samples), strict=True):
        for key, score in sample["scores"].items():
            scores = by_task[sample["task"]][key]
            scores.values.append(tuple(score) if isinstance(score, list) else score)
            scores.clusters.append(cluster)
    return by_task


def row_means(loaded: Loaded, samples: Samples) -> dict[str, tuple[RowMean | None, int]]:
    """Return, for each metric, its documents' scores if it is a weighted mean of those, and its number of draws."""
    from lm_eval.api.metrics import mean

    scores_by_task = _scores_by_task(samples)
    named: dict[str, tuple[RowMean | None, int]] = {}
    # A group is a weighted mean of its tasks. Aggregating each task's unit vector gives those weights.
    unit_vectors: dict[str, dict[str, Any]] = {}
    for unit_vector, (task, scores_by_key) in zip(np.eye(len(scores_by_task)), scores_by_task.items(), strict=True):
        unit_vectors[task] = dict.fromkeys(scores_by_key, unit_vector) | {"sample_len": _document_count(scores_by_key)}
        for key, scores in scores_by_key.items():
            is_mean = loaded.tasks[task].aggregation().get(key.rpartition(",")[0], mean) is mean
            row_mean = RowMean.of(scores.values, scores.clusters) if is_mean else None
            named[metric_name(task, key)] = (row_mean, len(set(scores.clusters)))

    for group, key, weights in _group_values(loaded, unit_vectors):
        if not isinstance(weights, np.ndarray):
            continue
        members = {task: weight for task, weight in zip(scores_by_task, weights, strict=True) if weight}
        parts, draws = zip(*(named[metric_name(task, key)] for task in members), strict=True)
        all_are_means = all(part is not None for part in parts)
        group_mean = RowMean.stratified(parts, list(members.values())) if all_are_means else None
        named[metric_name(group, key)] = (group_mean, sum(draws))
    return named


def _document_count(scores_by_key: Mapping[str, _Scores]) -> int:
    return max(len(scores.values) for scores in scores_by_key.values())


def estimate(loaded: Loaded, samples: Samples, resamples: int) -> Estimate:
    """Return every task's and group's metrics, and their values on the bootstrap's resamples."""
    scores_by_task = _scores_by_task(samples)
    values: dict[str, dict[str, Any]] = {}
    resampled: dict[str, dict[str, Any]] = {}
    for position, (name, scores_by_key) in enumerate(scores_by_task.items()):
        # Tasks of equal size get the same random draws, which would correlate their resamples within a group.
        # Rotating each task's resamples by a different offset combines independent ones instead.
        values[name], resampled[name] = _estimate_task(loaded.tasks[name], scores_by_key, resamples, offset=position)

    all_are_resampled = all(resampled[name].keys() >= scores_by_task[name].keys() for name in resampled)
    named_resamples = _by_metric_name(loaded, resampled, with_groups=all_are_resampled)
    return Estimate(_by_metric_name(loaded, values, with_groups=True), named_resamples if len(samples) > 1 else {})


def _estimate_task(
    task: Any, scores_by_key: Mapping[str, _Scores], resamples: int, offset: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return one task's (values, resampled values) by key. The resampled values are rotated by `offset`."""
    from lm_eval.api.metrics import mean

    document_count = _document_count(scores_by_key)
    values: dict[str, Any] = {"sample_len": document_count}
    resampled: dict[str, Any] = {"sample_len": document_count}
    for key, (scores, clusters) in scores_by_key.items():
        metric, _, filter_name = key.rpartition(",")
        aggregate = task.aggregation().get(metric, mean)
        value = _aggregated(aggregate, scores)
        if not isinstance(value, numbers.Real):
            continue
        values[key] = float(value)
        stderr_key = f"{metric}_stderr,{filter_name}"
        if aggregate is mean and len(set(clusters)) > 1 and stderr_key not in scores_by_key:  # a task's own metric wins
            values[stderr_key] = standard_error(scores, clusters)
        if resamples and len(set(clusters)) > 1 and metric not in _SLOW:
            with suppress(Exception):  # if resampling fails, the metric is still reported, without an interval
                draws = draws_of(len(scores), resamples, clusters)
                series = _resample_mean(scores, draws) if aggregate is mean else _resample(aggregate, scores, draws)
                resampled[key] = np.roll(series, offset)
        heartbeat.beat()
    return values, resampled


def _aggregated(aggregate: Callable[..., float], scores: Sequence[Any]) -> float:
    try:
        return aggregate(scores)
    except OverflowError:  # a perplexity per word, of a poor model or of text with no spaces
        return math.inf


def _resample_mean(scores: Sequence[float], all_draws: Iterator[np.ndarray]) -> np.ndarray:
    vector = np.asarray(scores, dtype=np.float64)
    return np.array([draws @ vector / draws.sum() for draws in all_draws])


def _resample(aggregate: Callable[..., float], scores: Sequence[Any], all_draws: Iterator[np.ndarray]) -> np.ndarray:
    values = []
    for draws in all_draws:
        drawn_rows = np.repeat(np.arange(len(scores)), draws).tolist()
        values.append(_aggregated(aggregate, [scores[row] for row in drawn_rows]))
    return np.array(values, dtype=np.float64)


def _by_metric_name(loaded: Loaded, by_task: _ByTask, with_groups: bool) -> dict[str, Any]:
    named = {}
    if with_groups:
        for group, key, value in _group_values(loaded, by_task):
            named[metric_name(group, key)] = value
    for task, values in by_task.items():
        for key, value in values.items():
            if "," in key:  # this leaves out `sample_len`
                named[metric_name(task, key)] = value
    return named


def _group_values(loaded: Loaded, by_task: _ByTask) -> Iterator[tuple[str, str, Any]]:
    """Yield (group, key, value) for each number that lm-eval aggregates over a group's tasks."""
    for name, group in loaded.groups.items():
        for key, value in group.aggregate(by_task).items():
            if "," in key and not isinstance(value, str):
                yield name, key, value
