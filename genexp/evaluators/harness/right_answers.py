"""`bits_per_byte` of the right answer, which genexp adds to lm-eval's multiple-choice tasks and to their groups."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from genexp.core import heartbeat
from genexp.evaluation.metric import Estimate, Metric, Samples
from genexp.evaluation.statistics import draws_of
from genexp.evaluation.subsets import clusters_of
from genexp.evaluators.harness.loading import Loaded

_METRIC = "bits_per_byte"


def has_right_choices(task: Any) -> bool:
    """A task that scores by a function of its own may keep anything in its target."""
    return task.OUTPUT_TYPE == "multiple_choice" and not task.get_config("process_results")


def gold_positions(task: Any, doc: Mapping[str, Any]) -> list[int | None]:
    """Return the position of each of a document's right answers, or None for one that is not among its choices."""
    choices = task.doc_to_choice(doc)
    gold = task.doc_to_text(doc) if getattr(task, "multiple_input", False) else task.doc_to_target(doc)
    positions: list[int | None] = []
    for answer in gold if isinstance(gold, list) else [gold]:
        if isinstance(answer, int):
            positions.append(answer if 0 <= answer < len(choices) else None)
        else:
            positions.append(choices.index(answer) if answer in choices else None)
    return positions


def sample_fields(task: Any, doc: Mapping[str, Any], nlls: Sequence[float]) -> dict[str, float]:
    """Return the negative log-likelihood and the size of the document's first right answer, if it has one."""
    positions = [position for position in gold_positions(task, doc) if position is not None]
    if not positions:
        return {}
    # With `multiple_input` the choices are contexts, and each is followed by the same text.
    text = task.doc_to_target(doc) if getattr(task, "multiple_input", False) else task.doc_to_choice(doc)[positions[0]]
    size = len(str(text).encode())
    return {"answer_nll": nlls[positions[0]], "answer_bytes": size} if size else {}


def gets_metric(task: Any) -> bool:
    return has_right_choices(task) and _METRIC not in task.aggregation()  # A task's own metric keeps its name.


def declared_metrics(loaded: Loaded) -> dict[str, Metric]:
    return dict.fromkeys(_tasks_by_metric(loaded), Metric("lower"))


def estimate(loaded: Loaded, samples: Samples, resamples: int) -> Estimate:
    """A group's value is over all its tasks' documents, as if they were one task."""
    result = Estimate({}, {})
    for name, rows in _samples_by_metric(loaded, samples).items():
        bits = np.array([row["answer_nll"] for row in rows]) / math.log(2)
        sizes = np.array([row["answer_bytes"] for row in rows], dtype=np.float64)
        result.values[name] = float(bits.sum() / sizes.sum())
        clusters = clusters_of(rows)
        if resamples and len(set(clusters)) > 1:
            with np.errstate(invalid="ignore"):  # An answer of probability 0 has infinitely many bits.
                series = [(draws @ bits) / (draws @ sizes) for draws in draws_of(len(rows), resamples, clusters)]
            result.resampled[name] = np.array(series)
        heartbeat.beat()
    return result


def draw_counts(loaded: Loaded, samples: Samples) -> dict[str, int]:
    """Return the number of documents, or of clusters, that each of these metrics rests on."""
    return {name: len(set(clusters_of(rows))) for name, rows in _samples_by_metric(loaded, samples).items()}


def _tasks_by_metric(loaded: Loaded) -> dict[str, list[str]]:
    """Return each metric's tasks. A group has one only if it reports scores, and all its tasks have the metric."""
    names = [name for name, task in loaded.tasks.items() if gets_metric(task)]
    tasks_by_owner = {}
    for name, group in loaded.groups.items():
        members = [task.task_name for task in group.get_all_tasks()]
        if group.aggregate_metric_list and members and set(members) <= set(names):
            tasks_by_owner[name] = members
    tasks_by_owner |= {name: [name] for name in names}
    return {f"{owner}/{_METRIC}": tasks for owner, tasks in tasks_by_owner.items()}


def _samples_by_metric(loaded: Loaded, samples: Samples) -> dict[str, Samples]:
    """Samples of an earlier release lack the right answer's fields, and so give none of these metrics."""
    by_task = defaultdict(list)
    for sample in samples:
        if "answer_nll" in sample:
            by_task[sample["task"]].append(sample)
    by_metric: dict[str, Samples] = {}
    for name, tasks in _tasks_by_metric(loaded).items():
        if rows := [sample for task in tasks for sample in by_task[task]]:
            by_metric[name] = rows
    return by_metric
