"""One evaluation across the ranks: predict, score, summarise."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from genexp.backends.protocol import Backend
from genexp.core import heartbeat, ranks
from genexp.core.randomness import random_state_kept
from genexp.evaluation.base import Metric, Sample, Table
from genexp.evaluation.score import score, score_all
from genexp.evaluation.summarise import Summary, summarise
from genexp.evaluation.task import Task
from genexp.evaluation.teamwork import Observer, attempt

log = logging.getLogger(__name__)

# Whoever reads a samples file takes these columns for the model's or the evaluator's.
_THE_MODELS = ("answer", "reasoning", "reason", "predictions", "predicted_calls", "malformed_call", "score")


@dataclass(frozen=True)
class Result:
    """The same on every rank, except that only rank 0 holds the samples."""

    metrics: dict[str, float]
    samples: list[Sample]
    tables: dict[str, Table]
    path: str
    """How the weights were held and which code path ran."""
    declared: dict[str, Metric] = field(default_factory=dict)
    """Also the metrics of groups, and any that only the samples revealed."""
    resampled: dict[str, np.ndarray] = field(default_factory=dict)


def run_task(task: Task, backend: Backend | None, observer: Observer = Observer()) -> Result:  # noqa: B008
    """Every rank must call this. If any rank fails, all raise, with the model as it was."""
    start = time.perf_counter()
    with random_state_kept(), heartbeat.timed():
        predictions, path = task.predictor.predict(backend, observer)
        # Trainer's autocast is for the model. An evaluator's own arithmetic must give the same in every mode.
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            own = attempt(lambda: _scored(task, predictions, observer), observer)
            shares = ranks.gather_on_first(own.agreed())
            samples = sorted((row for share in shares for row in share), key=lambda row: row["index"])
            summary = attempt(
                lambda: summarise(task.evaluator, samples, bool(task.groups)) if shares else Summary({}, {}, {}, {}),
                observer,
            ).agreed()
    metrics, tables, declared, resampled = ranks.from_first(summary)
    times, paths = zip(*ranks.all_gather((time.perf_counter() - start, path)), strict=True)
    path = max(paths, key=len)
    log.info("eval.%s ran with %s", task.name, path)
    return Result(metrics | task.counts | {"seconds": max(times)}, samples, tables, path, declared, resampled)


def _scored(task: Task, predictions: Mapping[int, Any], observer: Observer) -> list[Sample]:
    pairs = [(task.examples[at], each) for at, each in predictions.items()]
    with observer.progress(f"{task.name}, scoring", len(pairs)) as advance:
        samples = list(score_all(task.evaluator, pairs, advance))
    for at, sample in zip(predictions, samples, strict=True):
        if task.within_groups:
            alone = score(task.evaluator, task.within_groups[at], predictions[at])
            sample["within_group"] = {
                name: alone[name] for name in task.evaluator.reduce if alone[name] != sample[name]
            }
        for name, value in task.marks(at).items():
            is_taken = name in _THE_MODELS or sample.get(name, value) != value
            sample[f"source_{name}" if is_taken else name] = value
    return samples


def logged_metrics(results: Mapping[str, Result], prefix: str = "eval/") -> dict[str, float]:
    return {
        f"{prefix}{name}/{metric}": value
        for name, result in results.items()
        for metric, value in result.metrics.items()
    }
