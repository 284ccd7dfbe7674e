"""One evaluation across the ranks: predict, score, summarise."""

import logging
import random
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from genexp.backends.protocol import Backend
from genexp.core import heartbeat, ranks
from genexp.evaluation.base import Sample, Table
from genexp.evaluation.score import score
from genexp.evaluation.summarise import Summary, summarise
from genexp.evaluation.task import Task
from genexp.evaluation.teamwork import Observer, attempt

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """The same on every rank, except that only rank 0 holds the samples."""

    metrics: dict[str, float]
    samples: list[Sample]
    tables: dict[str, Table]
    path: str
    """How the weights were held and which code path ran."""


def run_task(task: Task, backend: Backend | None, observer: Observer = Observer()) -> Result:  # noqa: B008
    """Every rank must call this. If any rank fails, all raise, with the model as it was."""
    start, evaluator = time.perf_counter(), task.evaluator
    with _random_state_kept(), heartbeat.timed():
        predictions, path = task.predictor.predict(backend, observer)
        own = attempt(lambda: [score(evaluator, task.examples[at], each) for at, each in predictions.items()], observer)
        shares = ranks.gather_on_first(own.agreed())
        samples = sorted((row for share in shares for row in share), key=lambda row: row["index"])
        summary = attempt(lambda: summarise(evaluator, samples) if shares else Summary({}, {}), observer).agreed()
    metrics, tables = ranks.from_first(summary)
    times, paths = zip(*ranks.all_gather((time.perf_counter() - start, path)), strict=True)
    path = max(paths, key=len)
    log.info("eval.%s ran with %s", task.name, path)
    return Result(metrics | task.counts | {"seconds": max(times)}, samples, tables, path)


def logged_metrics(results: Mapping[str, Result], prefix: str = "eval/") -> dict[str, float]:
    return {
        f"{prefix}{name}/{metric}": value
        for name, result in results.items()
        for metric, value in result.metrics.items()
    }


@contextmanager
def _random_state_kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
