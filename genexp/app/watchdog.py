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
_WAITING_RANK_DELAY_SECONDS = 4
_HEARTBEATS_PER_TIMEOUT = 8
# A rank whose main thread is in one of these modules is waiting for another rank.
_WAITING_MODULES = (
    "genexp.core.ranks",
    *(f"torch.distributed.{name}" for name in ("distributed_c10d", "rendezvous", "fsdp", "_functional_collectives")),
)
_GPU_QUERY_SECONDS = 0.5
# Schedulers send these ahead of a time limit.
WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


class Watchdog:
    def __init__(self, run: RunFolder, rank: int, parent: int | None, timeout: float) -> None:
        self._run, self._rank, self._parent, self._timeout = run, rank, parent, timeout
        self._exit_lock = threading.Lock()
        self._last_own_progress = self._last_peer_progress = self._last_exchange = time.monotonic()
        self._last_token = b""
        self._gpu = _GpuQuery()
        self.stop_requested = False
        self.before_exit: list[Callable[[int], None]] = []
        """Called with the exit status when the rank ends early."""
        self._request_stop_on(WARNING_SIGNALS)
        threading.Thread(target=self._watch, name="genexp-watchdog", daemon=True).start()

    def catch_stop_signals(self) -> None:
        """Make SIGTERM and SIGINT only set `stop_requested`, so that training can save a checkpoint first."""
        self._request_stop_on((signal.SIGTERM, signal.SIGINT))

    def fail(self, error: BaseException) -> NoReturn:
        """Record the error in the run folder, which ends the other ranks too, and end this process."""
        trace = "".join(traceback.format_exception(error))
        self._fail(describe(error), trace, show_trace=not isinstance(error, GenexpError))

    def exit(self, status: int) -> NoReturn:
        """End now. A normal exit could wait for ever on a process group whose peer is gone."""
        self._exit_lock.acquire()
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
            console.error(message)  # The record couldn't be written, as on a full disk.
        with suppress(OSError):
            console.write_to_log(trace)
        self.exit(1)

    def _request_stop_on(self, numbers: tuple[signal.Signals, ...]) -> None:
        for number in numbers:
            signal.signal(number, lambda *_: setattr(self, "stop_requested", True))

    def _watch(self) -> None:
        while True:
            time.sleep(min(_POLL_SECONDS, self._timeout / _HEARTBEATS_PER_TIMEOUT))
            if self._parent is not None and os.getppid() != self._parent:
                os._exit(failures.EXIT_AFTER_PEER)
            if self._peer_has_failed():
                self.exit(failures.EXIT_AFTER_PEER)
            self._fail_if_stalled()

    def _peer_has_failed(self) -> bool:
        if not failures.any_recorded(self._run):
            return False
        return any(failure.rank != self._rank for failure in failures.recorded(self._run))

    def _fail_if_stalled(self) -> None:
        """Fail if no rank has advanced within the timeout."""
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        is_waiting = self._is_waiting(frame.f_globals.get("__name__", ""))
        now = time.monotonic()
        # Work that isn't timed counts as progress for as long as it lasts, unless it is a wait for another rank.
        last_progress = heartbeat.last_beat() if heartbeat.is_timed() or is_waiting else now
        self._last_own_progress = max(self._last_own_progress, last_progress)
        with suppress(OSError):  # Shared file systems fail now and then.
            self._exchange_progress(now)

        allowed_seconds = self._timeout + _WAITING_RANK_DELAY_SECONDS if is_waiting else self._timeout
        if now - max(self._last_own_progress, self._last_peer_progress) > allowed_seconds:
            problem = "waited for another rank" if is_waiting else "made no progress"
            message = f"rank {self._rank} {problem} for {self._timeout:g} seconds, which is launch.timeout"
            self._fail(message, "".join(traceback.format_stack(frame, limit=12)))

    def _is_waiting(self, module: str) -> bool:
        """Whether this rank, whose main thread is in `module`, is waiting for another rank."""
        if module.startswith(_WAITING_MODULES):
            return True
        if not _uses_nccl():
            return module.startswith("torch.autograd")  # The backward pass has collectives of its own.
        # NCCL's collectives return at once. The wait comes at the next read from the GPU, which may be anywhere, so
        # the stack can't tell. But the rank that hangs leaves its GPU idle, while the others' GPUs are stuck.
        is_silent = time.monotonic() - heartbeat.last_beat() > self._timeout / _HEARTBEATS_PER_TIMEOUT
        return is_silent and self._gpu.is_busy()

    def _exchange_progress(self, now: float) -> None:
        """Write a new token to the heartbeat file if this rank has advanced. Otherwise look for a peer's new token."""
        if now - self._last_exchange < self._timeout / _HEARTBEATS_PER_TIMEOUT:
            return
        has_advanced = self._last_own_progress > self._last_exchange
        self._last_exchange = now
        path = self._run / "logs" / "heartbeat"
        if has_advanced:
            self._last_token = uuid.uuid4().hex.encode()  # A time wouldn't do, since the nodes' clocks may differ.
            path.write_bytes(self._last_token)
        elif (token := path.read_bytes()) != self._last_token:
            self._last_token = token
            self._last_peer_progress = now


class _GpuQuery:
    """Asks whether this rank's GPU has unfinished work, in a thread of its own, since a stuck driver may not answer."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._is_idle = False

    def is_busy(self) -> bool:
        """No answer counts as busy."""
        if self._thread is None or not self._thread.is_alive():
            self._is_idle = False
            self._thread = threading.Thread(target=self._ask, name="genexp-gpu-query", daemon=True)
            self._thread.start()
        self._thread.join(_GPU_QUERY_SECONDS)
        return not self._is_idle

    def _ask(self) -> None:
        import torch

        try:
            with torch.cuda.device(int(os.environ["LOCAL_RANK"])):  # A new thread starts on the first GPU.
                self._is_idle = torch.cuda.default_stream().query()
        except RuntimeError:  # A GPU that has failed is this rank's own fault, and no wait for another.
            self._is_idle = True


def _uses_nccl() -> bool:
    """Whether this is one of several ranks on GPUs. It imports nothing, as the main thread may be importing."""
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and is_initialized is not None and is_initialized()
