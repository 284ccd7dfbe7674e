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
from typing import NamedTuple

from genexp.app.rank_message import RankJob, RankMessage
from genexp.app.watchdog import WARNING_SIGNALS
from genexp.core.errors import GenexpError
from genexp.runs import failures
from genexp.runs.folder import RunFolder
from genexp.runs.records import Status
from genexp.tracking import console

# After a failure, rank 0 gets this long to close its wandb run.
_GRACE_SECONDS = 10
_POLL_SECONDS = 0.05
# The run folder may be on a slow network file system, so it is checked only once a second.
_POLLS_PER_FOLDER_CHECK = 20
_SAVING = "Stopping after this step, with a checkpoint. Press Ctrl-C again to stop at once."
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, *WARNING_SIGNALS)


class JobOutcome(NamedTuple):
    status: Status
    error: str | None
    signal: int | None
    """The signal that asked this process to stop, if any did."""


def supervise(run: RunFolder, job: RankJob, ranks: int, environment: Mapping[str, str], lock: int) -> JobOutcome:
    """Start a worker process for each rank, and wait until all have ended. They inherit the folder's `lock`."""
    (run / "logs").mkdir(exist_ok=True)
    with ExitStack() as stack:
        received_signals = stack.enter_context(_collecting_signals())
        store = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="genexp-")), "store")
        message: RankMessage = {**job, "store": store, "parent": os.getpid()}
        processes = []
        for rank in range(ranks):
            rank_environment = dict(environment)
            rank_environment["RANK"] = rank_environment["LOCAL_RANK"] = str(rank)
            rank_environment["WORLD_SIZE"] = rank_environment["LOCAL_WORLD_SIZE"] = str(ranks)
            process = start_rank(json.dumps(message), rank_environment, lock)
            stack.callback(_kill, process)
            processes.append(process)
        return _watch(run, processes, received_signals, trains="evaluate" not in job)


def start_rank(message: str, environment: Mapping[str, str], lock: int) -> subprocess.Popen[bytes]:
    """Start one worker. Its message goes through a pipe, because it may hold secrets."""
    process = subprocess.Popen(
        [sys.executable, "-m", "genexp.app.worker"],
        env=environment,
        stdin=subprocess.PIPE,
        pass_fds=[lock],
        start_new_session=True,  # Ctrl-C reaches only this process, which decides what the ranks hear
    )
    with suppress(BrokenPipeError), process.stdin as pipe:  # type: ignore[union-attr]
        pipe.write(message.encode())
    return process


def _watch(
    run: RunFolder, processes: list[subprocess.Popen[bytes]], received_signals: list[int], trains: bool
) -> JobOutcome:
    """Poll the ranks until they end. Pass a stop signal on to them, and after a failure wait only briefly."""
    asked_to_stop = False
    deadline = None  # It is set at the first failure.
    unreported_death = None
    polls = itertools.count()
    while True:
        exit_codes = [process.poll() for process in processes]
        if received_signals and not asked_to_stop:
            asked_to_stop = True
            with suppress(OSError):  # after a hang-up there is no terminal
                console.say(_SAVING if trains else "Stopping. The same command goes on from here.")
            for process in processes:
                process.terminate()
        ended_badly = [
            (rank, code) for rank, code in enumerate(exit_codes) if code not in (None, 0, failures.EXIT_INTERRUPTED)
        ]
        stopped_early = asked_to_stop and any(-code in _STOP_SIGNALS for _, code in ended_badly)
        if stopped_early or received_signals.count(signal.SIGINT) > 1:
            return JobOutcome("interrupted", None, received_signals[0])
        checks_folder = next(polls) % _POLLS_PER_FOLDER_CHECK == 0
        if deadline is None and (ended_badly or (checks_folder and failures.any_recorded(run))):
            deadline = time.monotonic() + _GRACE_SECONDS
            unreported_death = _record_unreported_death(run, ended_badly)
        if None not in exit_codes or (deadline and time.monotonic() > deadline):
            break
        time.sleep(_POLL_SECONDS)
    stop_signal = received_signals[0] if received_signals else None
    if deadline is None:
        return JobOutcome("interrupted" if any(exit_codes) else "finished", None, stop_signal)
    # A killed rank may be noticed only after a peer has reported the broken connection.
    cause = unreported_death or _record_unreported_death(run, ended_badly)
    explained = (failures.explain(failure, run) for failure in failures.recorded(run))
    return JobOutcome("failed", cause or next(explained, f"a rank failed. See {run / 'logs'}"), stop_signal)


def _record_unreported_death(run: RunFolder, ended_badly: list[tuple[int, int]]) -> str | None:
    """Record a failure for a rank that died without leaving one, so that the others end too.

    Return its message, or None if there is no such rank. Once any rank has reported a failure, only a SIGKILL counts.
    """
    reported_ranks = {failure.rank for failure in failures.recorded(run)}
    for rank, code in ended_badly:
        if (
            rank not in reported_ranks
            and code != failures.EXIT_AFTER_PEER
            and (code == -signal.SIGKILL or not reported_ranks)
        ):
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
def _collecting_signals() -> Iterator[list[int]]:
    """Yield a list to which each stop signal is appended, in place of its usual effect."""
    received_signals: list[int] = []
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # No other thread may set handlers.
            for number in _STOP_SIGNALS:
                if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                    continue  # The job runs under nohup.
                previous = signal.signal(number, lambda number, _: received_signals.append(number))
                restore.callback(signal.signal, number, previous)
        yield received_signals
