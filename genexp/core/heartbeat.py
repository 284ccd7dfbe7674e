"""Whether this process is making progress. Work calls `beat`, and the watchdog takes a long silence for a hang."""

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
    """Mark work that beats regularly, so that a silence means a hang. `on=False` exempts work such as a download."""
    global _timed
    was_timed = _timed
    _timed = on
    beat()
    try:
        yield
    finally:
        beat()
        _timed = was_timed


def is_timed() -> bool:
    return _timed


def last_beat() -> float:
    return _last_beat
