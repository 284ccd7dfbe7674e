"""lm-eval's aggregations, for tasks and for groups, with genexp's intervals."""

import itertools
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from genexp.core import heartbeat
from genexp.evaluation.base import Estimate, Metric, Samples
from genexp.evaluation.statistics import draws_of, standard_error
from genexp.evaluators.harness.loading import Loaded, filters_of

# These take seconds for each resample, so they get no interval.
_SLOW = ("bleu", "chrf", "chrf++", "ter")
_DIRECTIONS: dict[object, Any] = {True: "higher", False: "lower"}


def metric_name(owner: str, key: str) -> str:
    """`key` is lm-eval's `metric,filter`."""
    metric, _, filter_ = key.rpartition(",")
    return f"{owner}/{metric}" if filter_ == "none" else f"{owner}/{filter_}/{metric}"


def declared_metrics(loaded: Loaded, samples: Samples = ()) -> dict[str, Metric]:
    """The groups come first, because they are the headline."""
    by_task = {
        name: {
            f"{metric},{each.name}": Metric(_DIRECTIONS.get(task.higher_is_better().get(metric)))
            for each, metric in itertools.product(filters_of(task), task.aggregation())
        }
        for name, task in loaded.tasks.items()
    }
    for row in samples:
        for key in row["scores"]:
            by_task[row["task"]].setdefault(key, Metric())
    known = {key: metric for metrics in by_task.values() for key, metric in metrics.items()}
    zeros = {name: dict.fromkeys(metrics, 0.0) | {"sample_len": 1} for name, metrics in by_task.items()}
    declared = {metric_name(group, key): known[key] for group, key, _ in _of_groups(loaded, zeros)}
    return declared | {
        metric_name(name, key): each for name, metrics in by_task.items() for key, each in metrics.items()
    }


def estimate(loaded: Loaded, samples: Samples, resamples: int) -> Estimate:
    from lm_eval.api.metrics import mean

    items: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for row in samples:
        for key, value in row["scores"].items():
            items[row["task"]][key].append(tuple(value) if isinstance(value, list) else value)
    values: dict[str, dict[str, Any]] = {}
    draws: dict[str, dict[str, Any]] = {}
    for number, (name, by_key) in enumerate(items.items()):
        values[name], draws[name] = ({"sample_len": max(map(len, by_key.values()))} for _ in range(2))
        for key, found in by_key.items():
            metric, _, filter_ = key.rpartition(",")
            aggregate = loaded.tasks[name].aggregation().get(metric, mean)
            if not isinstance(value := _aggregated(aggregate, found), numbers.Real):
                continue
            values[name][key] = float(value)
            stderr_key = f"{metric}_stderr,{filter_}"
            if aggregate is mean and len(found) > 1 and stderr_key not in by_key:  # a task's own metric wins
                values[name][stderr_key] = standard_error(found)
            if resamples and metric not in _SLOW:
                # Tasks of one size have the same draws. Shifting those keeps a group's tasks independent.
                with suppress(Exception):  # a failed interval costs only the interval
                    resampled = _resampled(None if aggregate is mean else aggregate, found, resamples)
                    draws[name][key] = np.roll(resampled, number)
            heartbeat.beat()
    complete = {name: each for name, each in draws.items() if each.keys() >= items[name].keys() - {"sample_len"}}
    all_draws = _flat(loaded, draws, with_groups=len(complete) == len(draws))
    return Estimate(_flat(loaded, values, with_groups=True), all_draws if len(samples) > 1 else {})


def _aggregated(aggregate: Callable[..., float], items: Sequence[Any]) -> float:
    try:
        return aggregate(items)
    except OverflowError:  # a perplexity per word, of a poor model or of text with no spaces
        return math.inf


def _resampled(aggregate: Callable[..., float] | None, items: Sequence[Any], resamples: int) -> np.ndarray:
    if aggregate is None:
        numbers = np.asarray(items, dtype=np.float64)
        return np.array([each @ numbers / len(items) for each in draws_of(len(items), resamples)])
    rows = (np.repeat(np.arange(len(items)), each).tolist() for each in draws_of(len(items), resamples))
    return np.array([_aggregated(aggregate, [items[at] for at in each]) for each in rows], dtype=np.float64)


def _flat(loaded: Loaded, by_task: Mapping[str, Mapping[str, Any]], with_groups: bool) -> dict[str, Any]:
    of_tasks = ((name, key, value) for name, each in by_task.items() for key, value in each.items() if "," in key)
    found = itertools.chain(_of_groups(loaded, by_task) if with_groups else (), of_tasks)
    return {metric_name(owner, key): value for owner, key, value in found}


def _of_groups(loaded: Loaded, by_task: Mapping[str, Mapping[str, Any]]) -> Iterator[tuple[str, str, Any]]:
    for name, group in loaded.groups.items():
        for key, value in group.aggregate(by_task).items():
            if "," in key and not isinstance(value, str):
                yield name, key, value
