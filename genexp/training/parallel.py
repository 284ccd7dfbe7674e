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
_BATCHES_WORTH_A_POOL = 4
_MOST_PROCESSES = 16
_work: Any = None


def in_batches(work: Callable[[list[T]], R], items: Iterable[T]) -> Iterator[R]:
    """The processes are forks, so `work` may be a closure. The first batches run here, which does for little data."""
    remaining = iter(items)
    batches = iter(lambda: list(itertools.islice(remaining, _BATCH)), [])
    processes = min(_MOST_PROCESSES, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1)
    yield from map(work, itertools.islice(batches, _BATCHES_WORTH_A_POOL if processes > 1 else None))
    if (first := next(batches, None)) is None:
        return
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start, (work,)) as pool:
        pending = deque([pool.submit(_run, first)])
        for batch in batches:
            pending.append(pool.submit(_run, batch))
            if len(pending) > 2 * processes:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)


def _start(work: Any) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    """An orphan would hold the run's lock for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(1)


def _run(batch: list[Any]) -> Any:
    return _work(batch)
