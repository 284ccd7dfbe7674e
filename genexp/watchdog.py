"""A thread in every rank that ends it when a peer has failed, its parent is gone, or it hangs."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from genexp.errors import GenexpError, describe
from genexp.runs import failures
from genexp.runs.folder import RunFolder
from genexp.tracking import console

_POLL_SECONDS = 0.25
# A rank that only waits for another holds back, so that the hung one is reported first.
_WAITING_RANK_DELAY = 2


class Interrupted(Exception):
    """The run stopped because it was asked to, after saving a checkpoint."""


class Watchdog:
    def __init__(self, run: RunFolder, rank: int, parent: int | None) -> None:
        self._run, self._rank, self._parent = run, rank, parent
        self._ending = threading.Lock()
        self._last_progress: float | None = None
        self.timeout = float("inf")
        self.stop_requested = False
        self.before_exit: list[Callable[[int], None]] = []
        """Called with the exit status when the rank ends early."""
        threading.Thread(target=self._watch, name="genexp-watchdog", daemon=True).start()

    def progress(self) -> None:
        """The timeout counts from the last call. Loading, before the first call, may take as long as it needs."""
        self._last_progress = time.monotonic()

    def pause(self) -> None:
        self._last_progress = None

    def catch_stop_signals(self) -> None:
        """From here on a signal only sets `stop_requested`. Before, it ends the rank, with nothing to lose."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "stop_requested", True))

    def fail(self, error: BaseException) -> NoReturn:
        trace = "".join(traceback.format_exception(error))
        self._fail(describe(error), trace, show_trace=not isinstance(error, GenexpError))

    def exit(self, status: int) -> NoReturn:
        """End now. A normal exit could wait for ever on a process group whose peer is gone."""
        self._ending.acquire()
        for callback in self.before_exit:
            with suppress(Exception):
                callback(status)
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)

    def _fail(self, message: str, trace: str, show_trace: bool = True) -> NoReturn:
        try:
            failures.record(self._run, self._rank, message, trace if show_trace else "")
        except GenexpError:
            console.error(message)  # the disk is full, so this is the only way out
        with suppress(OSError):
            console.write_to_log(trace)
        self.exit(1)

    def _watch(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            if self._parent is not None and os.getppid() != self._parent:
                os._exit(failures.EXIT_AFTER_PEER)
            if any(failure.rank != self._rank for failure in failures.recorded(self._run)):
                self.exit(failures.EXIT_AFTER_PEER)
            last = self._last_progress
            if last is not None and (idle := time.monotonic() - last) > self.timeout:
                stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
                waiting = "torch/distributed" in stack[-1].filename or "torch/autograd" in stack[-1].filename
                if not waiting or idle > self.timeout + _WAITING_RANK_DELAY:
                    what = "waited for another rank" if waiting else "made no progress"
                    message = f"rank {self._rank} {what} for {self.timeout:g} seconds, which is launch.timeout"
                    self._fail(message, "".join(traceback.format_list(stack[-12:])))
