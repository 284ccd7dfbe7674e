"""Starting one checkpoint's server for `evaluate --serve`, waiting until it answers, and stopping it."""

import collections
import fcntl
import http.client
import json
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, cast

from genexp.app.server_command import filled_in
from genexp.app.server_keeper import Launch
from genexp.core import secrets
from genexp.core.errors import GenexpError
from genexp.runs.added_scores import AddedScores

_HOST = "127.0.0.1"
_GRACE_SECONDS = 15.0
_POLL_SECONDS = 0.1
_PROBE_SECONDS = 5
_LINES_SHOWN = 20
_LONGEST_LINE = 500


class ServerProcess:
    """One server, which runs under server_keeper.py. Get one from `server_process`."""

    def __init__(self, keeper: subprocess.Popen[bytes], folder: Path, log_path: Path) -> None:
        self.folder = folder
        """An empty folder for the export. It is deleted when the server has stopped."""
        self.base_url = ""
        self._to_keeper, self._from_keeper = cast(IO[bytes], keeper.stdin), cast(IO[bytes], keeper.stdout)
        self._keeper, self._log_path = keeper, log_path
        self._ending: str | None = None
        self._last_lines: collections.deque[str] = collections.deque(maxlen=_LINES_SHOWN)
        self._logging = threading.Thread(target=self._copy_output, name="genexp-server-log", daemon=True)
        self._logging.start()

    def start(self, command: Sequence[str], environment: Mapping[str, str], model: Path, timeout: float) -> None:
        """Start the server on a free port, and wait until it answers."""
        with socket.create_server((_HOST, 0)) as listener:
            port = listener.getsockname()[1]
        self.base_url = f"http://{_HOST}:{port}/v1"
        launch: Launch = {
            "arguments": filled_in(command, model, port),
            "environment": {"PYTHONUNBUFFERED": "1", **environment},  # or a crash would lose its last lines
            "grace_seconds": _GRACE_SECONDS,
        }
        with suppress(BrokenPipeError):
            self._to_keeper.write(json.dumps(launch).encode() + b"\n")
            self._to_keeper.flush()
        deadline = time.monotonic() + timeout
        while not _answers(port):
            self.check_running(wait=_POLL_SECONDS)
            if time.monotonic() > deadline:
                raise self.error(f"the server didn't answer at {self.base_url} in launch.timeout, {timeout:g} seconds")
        self.check_running()

    def check_running(self, wait: float = 0) -> None:
        """Raise if the server has ended, or ends within `wait` seconds."""
        if self._ending is None and select.select([self._from_keeper], [], [], wait)[0]:
            self._ending = _ending_in_words(self._from_keeper.readline())
        if self._ending:
            raise self.error(f"the server {self._ending}")

    def error(self, problem: str) -> GenexpError:
        """Stop the server, so that all its output is there, and return an error that shows its last lines."""
        self.stop()
        if not self._last_lines:
            return GenexpError(f"{problem.rstrip('.')}. It printed nothing.")
        lines = "".join(f"\n  {line}" for line in self._last_lines)
        return GenexpError(f"{problem.rstrip('.')}. These are the last lines of {self._log_path}:{lines}")

    def stop(self) -> None:
        """Return once the server's processes and the export are gone."""
        self._ending = self._ending or "was stopped"
        with suppress(BrokenPipeError, ValueError), self._to_keeper:
            self._to_keeper.write(b"\n")
        self._keeper.wait()
        self._logging.join(_PROBE_SECONDS)

    def _copy_output(self) -> None:
        """Servers print their options, keys included, so their output is scrubbed on its way to the log."""
        for raw_line in cast(IO[bytes], self._keeper.stderr):
            # A progress bar redraws its line, and only the last state is kept.
            line = secrets.scrub(raw_line.decode(errors="replace").rstrip().rpartition("\r")[2])
            if line:
                self._last_lines.append(line[:_LONGEST_LINE])
                # A full disk must not stop the reading, or the server would block.
                with suppress(OSError), self._log_path.open("a", encoding="utf-8") as log:
                    log.write(line + "\n")


@contextmanager
def server_process(record: AddedScores) -> Iterator[ServerProcess]:
    """Yield a server that is yet to be started. It and its folder are gone afterwards, even if this rank is killed."""
    # The export lies with the run, because a temporary folder is often too small for a large model.
    folder = (record.run / ".export").absolute()
    with _cleaning_lock(record) as lock:
        shutil.rmtree(folder, ignore_errors=True)  # One is left only if the keeper was killed too, as by a power cut.
        keeper = subprocess.Popen(
            [sys.executable, "-m", "genexp.app.server_keeper", str(folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[lock],
            start_new_session=True,  # The supervisor kills a rank's whole process group.
        )
    with keeper:
        server = ServerProcess(keeper, folder, record / "logs" / "server.log")
        try:
            yield server
        finally:
            server.stop()


def wait_until_cleaned_up(record: AddedScores) -> None:
    """For the parent process, whose rank may have been killed with its server still running."""
    with _cleaning_lock(record):
        pass


@contextmanager
def _cleaning_lock(record: AddedScores) -> Iterator[int]:
    """A keeper inherits this lock, and so holds it until it has cleaned up."""
    with (record / ".serving").open("a") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX)
        yield stream.fileno()


def _answers(port: int) -> bool:
    """Whether the server is ready. While it loads, vLLM gives no reply, and llama.cpp's server gives status 503."""
    try:
        status = _status_of("/health", port)
        if status == http.HTTPStatus.NOT_FOUND:
            status = _status_of("/v1/models", port)
    except (OSError, http.client.HTTPException):
        return False
    return status < http.HTTPStatus.INTERNAL_SERVER_ERROR or status == http.HTTPStatus.NOT_IMPLEMENTED


def _status_of(route: str, port: int) -> int:
    with closing(http.client.HTTPConnection(_HOST, port, timeout=_PROBE_SECONDS)) as connection:
        connection.request("GET", route)
        return connection.getresponse().status


def _ending_in_words(status_line: bytes) -> str:
    if not status_line.strip():  # The keeper itself has ended.
        return "could not be run"
    status = int(status_line)
    if status >= 0:
        return f"exited with status {status}"
    hint = ", perhaps for want of memory" if -status == signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
