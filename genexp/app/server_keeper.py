"""A small process that runs the server of `evaluate --serve`, and cleans up after it however the command ends.

A rank that is killed can run no code of its own. But the system then closes its pipes, and this process notices.

    python -m genexp.app.server_keeper FOLDER

The first line on stdin is a `Launch`. A second line, or the end of stdin, stops the server and deletes FOLDER. The
server's output goes to stderr. When the server ends, its exit status is written to stdout.
"""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import TypedDict

import psutil

_PR_SET_CHILD_SUBREAPER = 36


class Launch(TypedDict):
    arguments: list[str]
    environment: dict[str, str]
    grace_seconds: float
    """How long the server may take to stop before it is killed."""


def main(folder: str) -> None:
    # A scheduler signals every process of a job. This one must outlive the rank, so it does nothing about that.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    try:
        line = sys.stdin.readline()
        if line.strip():
            _serve(json.loads(line))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _serve(launch: Launch) -> None:
    if sys.platform == "linux":  # Workers whose parent has died then become children of this process, and can be found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        server = subprocess.Popen(
            launch["arguments"],
            env=launch["environment"],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            start_new_session=True,
        )
    except OSError as error:
        sys.exit(f"can't start {launch['arguments'][0]}: {error}")
    reaper = threading.Thread(target=_reap_children, args=(server,), daemon=True)
    reaper.start()
    sys.stdin.readline()

    _signal_all(server, signal.SIGTERM)
    reaper.join(launch["grace_seconds"])
    deadline = time.monotonic() + launch["grace_seconds"]  # A process that is stuck in a driver can't be killed.
    _signal_all(server, signal.SIGKILL)
    while reaper.is_alive() and time.monotonic() < deadline:
        reaper.join(0.1)
        _signal_all(server, signal.SIGKILL)


def _reap_children(server: subprocess.Popen[bytes]) -> None:
    """Wait until no child is left, and report the server's own end."""
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == server.pid:
                server.returncode = os.waitstatus_to_exitcode(status)
                with suppress(OSError):  # The rank may be gone.
                    os.write(sys.stdout.fileno(), f"{server.returncode}\n".encode())


def _signal_all(server: subprocess.Popen[bytes], number: signal.Signals) -> None:
    """Signal the server's process group, and once each of its workers that has left the group."""
    workers = psutil.Process().children(recursive=True)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(server.pid, number)
    for worker in workers:
        with suppress(OSError, psutil.Error):
            if os.getpgid(worker.pid) != server.pid:
                worker.send_signal(number)


if __name__ == "__main__":
    main(sys.argv[1])
