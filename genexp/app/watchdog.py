"""A thread in every rank that ends it when a peer has failed, its parent is gone, or no rank advances."""

import os
import signal
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from genexp.core import heartbeat
from genexp.core.errors import GenexpError, describe
from genexp.runs import failures
from genexp.runs.folder import RunFolder
from genexp.tracking import console

_POLL_SECONDS = 1.0
# A rank that only waits for another holds back, so that the hung one is reported first.
_WAITING_RANK_DELAY = 4
_SHARINGS_PER_TIMEOUT = 8
_WAITING_MODULES = (
    "genexp.core.ranks",
    "torch.autograd",
    *(f"torch.distributed.{name}" for name in ("distributed_c10d", "rendezvous", "fsdp", "_functional_collectives")),
)
# Schedulers send these ahead of a time limit.
WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


class Watchdog:
    def __init__(self, run: RunFolder, rank: int, parent: int | None, timeout: float) -> None:
        self._run, self._rank, self._parent, self._timeout = run, rank, parent, timeout
        self._ending = threading.Lock()
        self._own_progress = self._any_progress = self._shared = time.monotonic()
        self._seen = b""
        self.stop_requested = False
        self.before_exit: list[Callable[[int], None]] = []
        """Called with the exit status when the rank ends early."""
        self._catch(WARNING_SIGNALS)
        threading.Thread(target=self._watch, name="genexp-watchdog", daemon=True).start()

    def catch_stop_signals(self) -> None:
        """From here on a signal only sets `stop_requested`. Before, it ends the rank, with nothing to lose."""
        self._catch((signal.SIGTERM, signal.SIGINT))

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

    def _catch(self, numbers: tuple[signal.Signals, ...]) -> None:
        for number in numbers:
            signal.signal(number, lambda *_: setattr(self, "stop_requested", True))

    def _watch(self) -> None:
        while True:
            time.sleep(min(_POLL_SECONDS, self._timeout / _SHARINGS_PER_TIMEOUT))
            if self._parent is not None and os.getppid() != self._parent:
                os._exit(failures.EXIT_AFTER_PEER)
            if failures.any_recorded(self._run) and any(
                each.rank != self._rank for each in failures.recorded(self._run)
            ):
                self.exit(failures.EXIT_AFTER_PEER)
            frame = sys._current_frames()[threading.main_thread().ident or 0]
            waiting = frame.f_globals.get("__name__", "").startswith(_WAITING_MODULES)
            now = time.monotonic()
            self._own_progress = max(
                self._own_progress, heartbeat.last_beat() if heartbeat.is_timed() or waiting else now
            )
            with suppress(OSError):  # shared file systems fail now and then
                self._exchange_progress(now)
            if now - max(self._own_progress, self._any_progress) > self._timeout + waiting * _WAITING_RANK_DELAY:
                what = "waited for another rank" if waiting else "made no progress"
                message = f"rank {self._rank} {what} for {self._timeout:g} seconds, which is launch.timeout"
                self._fail(message, "".join(traceback.format_stack(frame, limit=12)))

    def _exchange_progress(self, now: float) -> None:
        """A rank that advances rewrites a file, a few times per timeout. Only a rank that is idle reads it."""
        path, interval = self._run / "logs" / "heartbeat", self._timeout / _SHARINGS_PER_TIMEOUT
        if now - self._shared < interval:
            return
        advanced, self._shared = self._own_progress > self._shared, now
        if advanced:
            self._seen = uuid.uuid4().hex.encode()  # not a time, since the nodes' clocks may differ
            path.write_bytes(self._seen)
        elif (found := path.read_bytes()) != self._seen:
            self._seen, self._any_progress = found, now
