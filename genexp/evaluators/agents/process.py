"""The rank's handle on its worker. All evaluators share one, which stays, as importing Inspect takes seconds."""

import atexit
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from genexp.core import heartbeat
from genexp.core.errors import GenexpError
from genexp.evaluators.agents.protocol import Channel

_SECONDS_TO_CLEAN_UP = 15
# `-c` and not `-m`, which would let a file in the working folder hide a module that the worker needs.
_START = "import sys; sys.path[0] = sys.argv.pop(); from genexp.evaluators.agents.worker.main import main; main()"


class WorkerLost(GenexpError):
    """The worker has died, or no longer answers."""


class Worker:
    def __init__(self) -> None:
        self._scratch = tempfile.mkdtemp(prefix="genexp-inspect-")
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._owner = os.getpid()
        own_end, other_end = socket.socketpair()
        with other_end:
            arguments = [str(other_end.fileno()), self._scratch, str(Path(__file__).parents[3])]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[other_end.fileno()],
                start_new_session=True,  # After Ctrl-C, the rank still finishes its evaluation.
            )
        self._channel = Channel(own_end.detach(), self._inbox.put)
        atexit.register(self.stop)

    @property
    def is_usable(self) -> bool:
        """A process that was forked from the rank can't use the rank's worker."""
        return self._owner == os.getpid() and not self._has_ended()

    def send(self, message: Any) -> None:
        self._channel.send(message)

    def receive(self, seconds: float | None) -> Any:
        """Return the next message, or None if none comes in time. An error that the worker sends is raised."""
        try:
            message = self._inbox.get(timeout=seconds)
        except queue.Empty:
            return None
        if message is None:
            self.stop()
            status = self._process.returncode
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            raise WorkerLost(f"the process that runs Inspect {how}")
        if isinstance(message, GenexpError):
            raise message
        return message

    def stop(self) -> None:
        """Give Inspect some time to remove its sandboxes. Then end the worker, and all that its tools have started."""
        if self._owner != os.getpid() or self._process.returncode is not None:
            return
        atexit.unregister(self.stop)
        self._channel.send(None)
        deadline = time.monotonic() + _SECONDS_TO_CLEAN_UP
        while not self._has_ended() and time.monotonic() < deadline:
            heartbeat.beat()
            time.sleep(0.02)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _has_ended(self) -> bool:
        """Only `stop` reaps the process. Until then its id can't be given to another, so signalling it is safe."""
        return (
            self._process.returncode is not None or psutil.Process(self._process.pid).status() == psutil.STATUS_ZOMBIE
        )


_current: Worker | None = None


def worker() -> Worker:
    """Return this process's worker. A new one is started if there is none, or the last was lost."""
    global _current
    if _current is None or not _current.is_usable:
        if _current:
            _current.stop()
        _current = Worker()
    return _current


def ask(request: Any) -> Any:
    """Return the result of a request that needs no model. Loading a task may download its data, so this isn't timed."""
    process = worker()
    process.send((request, dict(os.environ)))
    try:
        with heartbeat.timed(False):
            return process.receive(None)
    except KeyboardInterrupt:
        process.stop()  # Its answer would be taken for that of the next request.
        raise
