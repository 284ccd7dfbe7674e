"""Opening a run folder for a job, and closing it with the job's outcome."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from genexp.errors import GenexpError, describe
from genexp.reporting.report import write_run_report
from genexp.runs import failures, resume, secrets
from genexp.runs.config import RunConfig
from genexp.runs.folder import RunFolder

log = logging.getLogger(__name__)

Status = Literal["finished", "failed", "interrupted"]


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
    with run.lock() as lock:
        if config.resume and run.exists() and run.holds_work():
            resume.check_compatible(run, config)
            resume.check_can_go_further(run, config)
        else:
            _clear(run, config)
            begin(job, config)
        failures.forget(run)
        run.update_manifest(status="finished" if resume.is_done(run, config) else "running", error=None)
        yield lock


def begin(job: Job, config: RunConfig | None) -> None:
    """Write what is known before the ranks start. A job with a bad config has only its overrides."""
    objective = config and config.objective
    job.folder.write_config(saved_values(job.values))
    job.folder.update_manifest(
        name=",".join(job.overrides) or job.folder.path.name,
        overrides=job.overrides,
        sweep=job.sweep,
        working_folder=str(Path.cwd()),
        wandb_id=uuid.uuid4().hex[:12],
        select={"metric": objective.key, "better": objective.better} if objective else None,
        evaluators={
            name: {
                metric: {"better": each.better, "mean_of": each.mean_of} for metric, each in evaluator.metrics.items()
            }
            for name, evaluator in (config.evaluators if config else {}).items()
        },
    )


def saved_values(values: dict[str, Any]) -> dict[str, Any]:
    return dict(secrets.redact(values | {"resume": None, "overwrite": False}))


def close_run(run: RunFolder, status: Status, error: str | None = None) -> None:
    """Never raises: the job's own outcome matters more, and the disk may be full."""
    if status == "failed" and run.results() is not None:
        status, error = "finished", None  # a refused attempt to continue leaves a finished run as it was
    try:
        run.update_manifest(status=status, error=error)
        write_run_report(run)
    except Exception as problem:
        log.warning("The run's status or report was not written. %s", describe(problem))


def _clear(run: RunFolder, config: RunConfig) -> None:
    if run.holds_work():
        if not config.overwrite:
            raise GenexpError(
                f"{run.path} already holds a run. Continue it with resume=auto, replace it with overwrite=true, "
                "or choose another hydra.run.dir."
            )
        inputs = [config.model.name, config.data.path]
        inputs += [path for each in config.evaluators.values() for path in (each.data.path, each.data.prediction_path)]
        for path in filter(None, inputs):
            if Path(path).exists() and Path(path).resolve().is_relative_to(run.path.resolve()):
                raise GenexpError(f"overwriting {run.path} would delete {path}, which this run reads")
    run.clear()
