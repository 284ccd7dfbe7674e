"""Starting a job's ranks on this machine and watching them.

torch's elastic agent sends ranks the same SIGTERM whether the user asked to stop or a peer died. Here the first means
"save a checkpoint, however long it takes" and the second "end now", so the two are kept apart.
"""

import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from genexp.app.watchdog import WARNING_SIGNALS
from genexp.core.errors import GenexpError
from genexp.runs import failures
from genexp.runs.folder import RunFolder
from genexp.runs.records import Status
from genexp.tracking import console

# After a failure, rank 0 gets this long to close its wandb run.
_GRACE_SECONDS = 10
# Processes are polled often, and the run folder, which may be far away, once a second.
_TURNS_PER_LOOK = 20
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, *WARNING_SIGNALS)


class Outcome(NamedTuple):
    status: Status
    error: str | None
    signal: int | None
    """The signal that asked this process to stop, if any did."""


def supervise(
    run: RunFolder, order: Mapping[str, Any], ranks: int, environment: Mapping[str, str], lock: int
) -> Outcome:
    """Run a worker on each rank until all have ended."""
    (run / "logs").mkdir(exist_ok=True)
    with ExitStack() as stack:
        received = stack.enter_context(_noting_signals())
        store = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="genexp-")), "store")
        message = json.dumps({**order, "store": store, "parent": os.getpid()})
        processes = []
        for rank in range(ranks):
            own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            process = start_rank(message, {**environment, **{name: str(value) for name, value in own.items()}}, lock)
            stack.callback(_kill, process)
            processes.append(process)
        return _watch(run, processes, received)


def start_rank(order: str, environment: Mapping[str, str], lock: int) -> subprocess.Popen[bytes]:
    """The order goes by pipe, because it may hold secrets."""
    process = subprocess.Popen(
        [sys.executable, "-m", "genexp.app.worker"],
        env=environment,
        stdin=subprocess.PIPE,
        pass_fds=[lock],
        start_new_session=True,  # Ctrl-C reaches only this process, which decides what the ranks hear
    )
    with suppress(BrokenPipeError), process.stdin as pipe:  # type: ignore[union-attr]
        pipe.write(order.encode())
    return process


def _watch(run: RunFolder, processes: list[subprocess.Popen[bytes]], received: list[int]) -> Outcome:
    asked_to_stop, deadline, silent_death = False, None, None
    turns = itertools.count()
    while True:
        codes = [process.poll() for process in processes]
        if received and not asked_to_stop:
            asked_to_stop = True
            with suppress(OSError):  # after a hang-up there is no terminal
                console.say("Stopping after this step, with a checkpoint. Press Ctrl-C again to stop at once.")
            for process in processes:
                process.terminate()
        ended_badly = [
            (rank, code) for rank, code in enumerate(codes) if code not in (None, 0, failures.EXIT_INTERRUPTED)
        ]
        stopped_early = asked_to_stop and any(-code in _STOP_SIGNALS for _, code in ended_badly)
        if stopped_early or received.count(signal.SIGINT) > 1:
            return Outcome("interrupted", None, received[0])
        look = next(turns) % _TURNS_PER_LOOK == 0
        if deadline is None and (ended_badly or (look and failures.any_recorded(run))):
            deadline = time.monotonic() + _GRACE_SECONDS
            silent_death = _note_silent_death(run, ended_badly)
        if None not in codes or (deadline and time.monotonic() > deadline):
            break
        time.sleep(0.05)
    stop_signal = received[0] if received else None
    if deadline is None:
        return Outcome("interrupted" if any(codes) else "finished", None, stop_signal)
    # A killed rank may be noticed only after a peer has reported the broken connection.
    cause = silent_death or _note_silent_death(run, ended_badly)
    explained = (failures.explain(each, run) for each in failures.recorded(run))
    return Outcome("failed", cause or next(explained, f"a rank failed. See {run / 'logs'}"), stop_signal)


def _note_silent_death(run: RunFolder, ended_badly: list[tuple[int, int]]) -> str | None:
    """Speak for a rank that died without a word, so that the others end too."""
    spoke = {failure.rank for failure in failures.recorded(run)}
    for rank, code in ended_badly:
        if rank not in spoke and code != failures.EXIT_AFTER_PEER and (code == -signal.SIGKILL or not spoke):
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            hint = ", perhaps for want of memory" if code == -signal.SIGKILL else ""
            message = f"rank {rank} {how}{hint}. Its log is {run / 'logs' / f'rank{rank}.log'}"
            with suppress(GenexpError):
                failures.record(run, rank, message)
            return message
    return None


def _kill(process: subprocess.Popen[bytes]) -> None:
    """End a rank and whatever it started, such as data loader workers."""
    if process.poll() != 0:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    received: list[int] = []
    with ExitStack() as restore:
        for number in _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup keeps its meaning
                previous = signal.signal(number, lambda number, _: received.append(number))
                restore.callback(signal.signal, number, previous)
        yield received
