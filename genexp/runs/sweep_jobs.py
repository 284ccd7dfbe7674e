"""A sweep's record of its jobs.

The process that starts a sweep has no other way to know how they ended, since a job may run in another process and
may never get a run folder. The record starts afresh each time that the sweep's command is run.
"""

import os
from pathlib import Path
from typing import Literal
from urllib.parse import quote, unquote

from genexp.core.appending import append_line, whole_lines
from genexp.runs.folder import RunFolder

JOB_STATUS_FILE = ".genexp-jobs"
"""Each job appends "<number>:<folder> started" to this file and, unless it fails, "<number>:<folder> finished"."""


def record_job(sweep: Path, number: int, run: RunFolder, status: Literal["started", "finished"]) -> None:
    folder = quote(os.path.relpath(run.path.resolve(), sweep.resolve()))  # Quoted, it has no spaces.
    append_line(sweep / JOB_STATUS_FILE, f"{number}:{folder} {status}")


def started_runs(sweep: Path) -> list[RunFolder]:
    """Return the runs of the jobs that have started. What an earlier sweep left in the folder is not among them."""
    runs = []
    for line in whole_lines(sweep / JOB_STATUS_FILE):
        job, _, _ = line.decode().partition(" ")
        _, _, folder = job.partition(":")
        run = RunFolder((sweep / unquote(folder)).resolve())
        if run not in runs and run.exists():
            runs.append(run)
    return runs
