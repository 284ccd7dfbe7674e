"""Mapping a function over a stream on several cores, in order and in bounded memory."""

import itertools
import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_BATCH = 256
_BATCHES_BEFORE_POOL = 4
_MAX_PROCESSES = 16
_PENDING_BATCHES_PER_PROCESS = 2

# In a worker process, this is the function to run on each batch.
_work: Any = None


def in_batches(work: Callable[[list[T]], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `work(batch)` for consecutive batches of the items.

    The first few batches run in this process, so that small data starts no pool. The workers are forked, so `work`
    may be a closure.
    """
    batches = _batches(items)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    processes = min(_MAX_PROCESSES, cores)
    if processes == 1:
        yield from map(work, batches)
        return
    yield from map(work, itertools.islice(batches, _BATCHES_BEFORE_POOL))
    next_batch = next(batches, None)
    if next_batch is None:
        return
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(processes, fork, initializer=_start_worker, initargs=(work,)) as pool:
        pending = deque([pool.submit(_run, next_batch)])
        for batch in batches:
            pending.append(pool.submit(_run, batch))
            if len(pending) > _PENDING_BATCHES_PER_PROCESS * processes:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def _batches(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, _BATCH)):
        yield batch


def _start_worker(work: Any) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    """Exit when the parent dies. An orphaned worker would hold the run's lock, which it inherited, for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(1)


def _run(batch: list[Any]) -> Any:
    return _work(batch)
