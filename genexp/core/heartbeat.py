"""Whether this process is advancing. Work reports here, and the watchdog reads it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_last_beat = time.monotonic()
_timed = False


def beat() -> None:
    """Call this after each small piece of work: a forward pass, or scoring an example."""
    global _last_beat
    _last_beat = time.monotonic()


@contextmanager
def timed(on: bool = True) -> Iterator[None]:
    """Within this, no beats means no progress. Other work, such as a download, has no pieces to count."""
    global _timed
    before, _timed = _timed, on
    beat()
    try:
        yield
    finally:
        beat()
        _timed = before


def is_timed() -> bool:
    return _timed


def last_beat() -> float:
    return _last_beat
