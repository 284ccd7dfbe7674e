"""Timing each episode's tools and scorers, also one that blocks the event loop.

A regular signal interrupts whatever the main thread does, and the context variables then say whose code that is.
"""

import asyncio
import contextvars
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from genexp.evaluators.agents.protocol import Episode, Signal
from genexp.evaluators.agents.worker import upstream

_TICK_SECONDS = 0.2
# Hardly anything uses this signal, which is ignored by default. Libraries such as math-verify take SIGALRM.
_TICK_SIGNAL = signal.SIGURG


class TimedOut(Exception):
    """Not a TimeoutError, which Inspect would pass on to the model as the tool's reply."""


@dataclass
class Progress:
    """An episode that has started."""

    episode: Episode
    sample: Any
    """Inspect's handle on it."""
    context: contextvars.Context
    messages: list[Any] = field(default_factory=list)
    turns: int = 0
    open_turns: int = 0
    is_scoring: bool = False
    was_cut_off: bool = False
    busy_seconds: float = 0
    """Since the model last answered, without the time that it waited for others."""
    queued_seconds: float = 0
    has_timed_out: bool = False


def current_episode() -> Episode | None:
    active = upstream.sample_active()
    return Episode(active.sample.id, active.epoch) if active else None  # type: ignore[arg-type]


class Clock:
    def __init__(self, timeout: float, send: Callable[[Signal], None], on_timeout: Callable[[Progress], None]) -> None:
        self.running: dict[Episode, Progress] = {}
        self._timeout, self._send, self._on_timeout = timeout, send, on_timeout
        self._loop: asyncio.AbstractEventLoop | None = None
        self._last_tick = self._last_check = time.monotonic()
        self._is_check_due = False
        self._any_timed_out = False
        self._stuck_seconds = 0.0
        self._seconds_to_interrupt = min(max(timeout, 5), 60)  # Removing a container takes a while.

    @contextmanager
    def ticking(self) -> Iterator[None]:
        """Call this on the main thread."""
        main_thread, has_ended = threading.get_ident(), threading.Event()

        def signal_regularly() -> None:
            while not has_ended.wait(_TICK_SECONDS):
                signal.pthread_kill(main_thread, _TICK_SIGNAL)

        signal.signal(_TICK_SIGNAL, self._tick)
        threading.Thread(target=signal_regularly, name="genexp-inspect-clock", daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()
            signal.signal(_TICK_SIGNAL, signal.SIG_DFL)

    @property
    def has_started(self) -> bool:
        return self._loop is not None

    def start(self, episode: Episode) -> Progress:
        """Call this in the episode's own task."""
        self._loop = asyncio.get_running_loop()
        self.running[episode] = Progress(episode, upstream.sample_active(), contextvars.copy_context())
        return self.running[episode]

    def _tick(self, *_: object) -> None:
        now = time.monotonic()
        elapsed, self._last_tick = now - self._last_tick, now
        # If the loop hasn't come round since the last tick, the episode whose code is running blocks all others.
        episode = current_episode() if self._is_check_due else None
        blocker = self.running.get(episode) if episode else None
        if self._loop and not self._is_check_due:
            with suppress(RuntimeError):  # The loop has closed.
                self._is_check_due = True
                self._loop.call_soon_threadsafe(self._check, context=contextvars.Context())

        # A timed-out episode may ignore its interruption, or leave a thread that keeps Inspect from ending.
        only_timed_out_remain = self._any_timed_out and all(item.has_timed_out for item in self.running.values())
        is_held_up = only_timed_out_remain or (blocker is not None and blocker.has_timed_out)
        self._stuck_seconds = self._stuck_seconds + min(elapsed, _TICK_SECONDS) if is_held_up else 0
        self._send("stuck" if self._stuck_seconds > self._seconds_to_interrupt else "alive")

        if blocker:
            self._charge(blocker, elapsed)
            if blocker.has_timed_out:
                raise TimedOut

    def _check(self) -> None:
        """Charge each episode that awaits something other than the model, or its turn at a shared resource."""
        now = time.monotonic()
        elapsed = min(now - self._last_check, 2 * _TICK_SECONDS)  # Any more is time in which the loop was blocked.
        self._last_check, self._is_check_due = now, False
        for progress in list(self.running.values()):
            if progress.has_timed_out:
                progress.sample.interrupt("error")
            elif not progress.open_turns:
                queued_seconds = progress.context.run(upstream.sample_waiting_time)
                self._charge(progress, max(0, elapsed - (queued_seconds - progress.queued_seconds)))
                progress.queued_seconds = queued_seconds

    def _charge(self, progress: Progress, seconds: float) -> None:
        progress.busy_seconds += seconds
        if progress.busy_seconds > self._timeout and not progress.has_timed_out:
            progress.has_timed_out = self._any_timed_out = True
            self._on_timeout(progress)
