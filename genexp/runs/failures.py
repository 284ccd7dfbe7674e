"""Each failing rank leaves a record in the run folder. That tells the other ranks to end, and the user why."""

import json
import os
import time
from contextlib import suppress
from typing import NamedTuple

from genexp.core import files
from genexp.core.secrets import scrub
from genexp.runs.folder import RunFolder

EXIT_AFTER_PEER = 75
"""The exit status of a rank that ended only because another one failed."""
EXIT_INTERRUPTED = 143


class Failure(NamedTuple):
    time: float
    rank: int
    message: str
    details: str


def record(run: RunFolder, rank: int, message: str, details: str = "") -> None:
    path = run / "logs" / f"failure-rank{rank}.json"
    if not path.exists():
        files.write_json(path, Failure(time.time(), rank, scrub(message), scrub(details))._asdict())
        with suppress(OSError):
            (run / "logs" / "failed").touch()


def any_recorded(run: RunFolder) -> bool:
    """Whether any rank has failed. Every rank polls this, so it checks one file, and an I/O error means no."""
    return os.path.exists(run / "logs" / "failed")


def recorded(run: RunFolder) -> list[Failure]:
    """Return the failures, earliest first. The later ones are usually ranks that lost their peer."""
    failures = []
    with suppress(OSError):
        for path in (run / "logs").glob("failure-rank*.json"):
            failures.append(Failure(**json.loads(path.read_text(encoding="utf-8"))))
    return sorted(failures)


def forget(run: RunFolder) -> None:
    for path in (*(run / "logs").glob("failure-rank*.json"), run / "logs" / "failed"):
        path.unlink(missing_ok=True)


def explain(failure: Failure, run: RunFolder) -> str:
    if not failure.details:
        return failure.message
    log = run / "logs" / f"rank{failure.rank}.log"
    return f"{failure.message}\n\nOn rank {failure.rank} (see {log}):\n{failure.details.rstrip()}"
