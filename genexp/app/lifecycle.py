"""Opening a run folder for a job, and closing it with the job's outcome."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from genexp.core import secrets
from genexp.core.errors import GenexpError, describe
from genexp.reporting.report import write_run_report
from genexp.runs import failures, ownership, recovery, resume, scoring_code
from genexp.runs.config import RunConfig
from genexp.runs.folder import RunFolder
from genexp.runs.manifest import TODAY, start_manifest
from genexp.runs.records import Status

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Job:
    values: dict[str, Any]
    """The resolved config, secrets included."""
    folder: RunFolder
    overrides: list[str]
    sweep: str | None


@contextmanager
def open_run(job: Job, config: RunConfig) -> Iterator[int]:
    """Lock the folder and start a run in it, or continue the one that is there. Yields the lock's descriptor."""
    run = job.folder
    ownership.check_no_clash(run)
    with run.lock() as lock:
        if not ownership.holds_work(run) or config.overwrite:
            ownership.clear(run, config)
            begin(job, config)
        elif config.resume:
            resume.check_compatible(run, config)
            resume.check_can_go_further(run, config)
        else:
            raise GenexpError(
                f"{run.path} already holds a run. Continue it with resume=auto, replace it with overwrite=true, "
                "or choose another hydra.run.dir."
            )
        done = resume.is_done(run, config)
        # These raise if the run can't go on, before anything in its folder changes.
        last_kept_step = math.inf if done else recovery.find_restart(run).step
        scoring_code.check_files(run, config.evaluators.keys() & scoring_code.scored_by(run, last_kept_step))
        failures.forget(run)
        run.update_manifest(
            status="finished" if done else "running",
            error=None,
            overrides=resume.with_new_length(run.manifest()["overrides"], job.overrides),
            slurm_job=os.environ.get("SLURM_JOB_ID"),
            date=run.manifest().get("date", TODAY),
        )
        yield lock


def begin(job: Job, config: RunConfig | None) -> None:
    """Write what is known before the ranks start. A job with a bad config has only its overrides."""
    start_manifest(job.folder, config, job.overrides, job.sweep)
    job.folder.write_config(saved_values(job.values))


def was_requeued(run: RunFolder) -> bool:
    """Whether SLURM has started again the very job that this folder's run was last part of."""
    slurm_job = os.environ.get("SLURM_JOB_ID")
    restarted = slurm_job and os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    return bool(restarted) and run.exists() and run.is_genexps() and run.manifest().get("slurm_job") == slurm_job


def saved_values(values: dict[str, Any]) -> dict[str, Any]:
    """Return the config as config.yaml holds it: without secrets, and without this attempt's resume or overwrite."""
    return dict(secrets.redact(values | {"resume": None, "overwrite": False}))


def close_run(run: RunFolder, status: Status, error: str | None = None) -> None:
    """Write the run's status and report. A problem here is only a warning, so that it can't hide the job's outcome."""
    if status == "failed" and (run / "results.json").exists():
        status, error = "finished", None  # a refused attempt to continue leaves a finished run as it was
    try:
        run.update_manifest(status=status, error=error)
        write_run_report(run)
    except Exception as problem:
        log.warning("The run's status or report was not written. %s", describe(problem))
