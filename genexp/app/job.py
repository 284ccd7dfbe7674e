"""Running one Hydra job: check its config, open its run folder, start its ranks, and return its objective."""

import logging
import math
import os
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from genexp.app import devices, evaluate_command, lifecycle
from genexp.app.lifecycle import Job
from genexp.app.preflight import preflight
from genexp.app.rank_message import RankJob
from genexp.app.resolvers import direction_of
from genexp.app.server_process import wait_until_cleaned_up
from genexp.app.supervisor import JobOutcome, supervise
from genexp.app.watchdog import WARNING_SIGNALS
from genexp.core import secrets
from genexp.core.errors import GenexpError, SettingError
from genexp.runs import resume
from genexp.runs.added_scores import AddedScores
from genexp.runs.config import RunConfig, parse_config
from genexp.runs.folder import RunFolder
from genexp.runs.records import Pruned, Pruning
from genexp.runs.results import selection_of
from genexp.runs.sweep_jobs import JOB_STATUS_FILE as JOB_STATUS_FILE
from genexp.runs.sweep_jobs import record_job
from genexp.tracking import console

log = logging.getLogger(__name__)

# These overrides say where and how a run is recorded, so they are left out of its name.
_BOOKKEEPING_OVERRIDES = ("resume=", "overwrite=", "wandb.", "sweep=", "prune.", "prune=")


def run_job(composed: DictConfig) -> float | None:
    """Run the job, and return the best value of its `select` metric, which Hydra's sweeper optimises."""
    console.set_up()
    hydra = HydraConfig.get()
    in_sweep = hydra.mode == RunMode.MULTIRUN
    typed_overrides: Any = OmegaConf.to_container(hydra.overrides.task, resolve=False)
    overrides = [secrets.redact_override(override.lstrip("+")) for override in typed_overrides]
    folder = RunFolder(Path(hydra.runtime.output_dir))
    job = Job(
        values={},
        folder=folder,
        overrides=[override for override in overrides if not override.startswith(_BOOKKEEPING_OVERRIDES)],
        sweep=Path(hydra.sweep.dir).resolve().name if in_sweep else None,
    )
    try:
        return _run_in_sweep(job, composed, hydra) if in_sweep else _run(job, _parse_job_config(composed, job))
    except GenexpError as error:
        console.error(str(error))
        raise SystemExit(1) from None  # for any other exception, Hydra prints the overrides, secrets included
    finally:
        if in_sweep:
            with suppress(OSError):
                folder.path.rmdir()  # Hydra makes the folder even for a job that never uses it


def evaluate_job(composed: DictConfig, request: evaluate_command.Request) -> None:
    """Run the `evaluate` command: start ranks that score the checkpoints of an existing run."""
    job = Job(values={}, folder=RunFolder(Path(HydraConfig.get().runtime.output_dir)), overrides=[], sweep=None)
    record = AddedScores.of(job.folder)
    try:
        _read_values(composed, job, trains=False)
        values, serving = evaluate_command.as_evaluation(job.folder, job.values, request)
        config = parse_config(values)
        preflight(config)
        placement = _placement(config)
        if problem := _too_few_gpus(placement):
            raise GenexpError(problem)
        with record.lock() as lock:
            evaluate_command.begin(record)
            rank_job = _rank_job(values, config, record, placement)
            rank_job["evaluate"], rank_job["serving"] = request, serving
            environment = _environment(placement.ranks, placement.gpus[: placement.ranks])
            outcome = supervise(record, rank_job, placement.ranks, environment, lock)
            if serving:
                wait_until_cleaned_up(record)
            evaluate_command.finish(record)
        if outcome.error:
            raise GenexpError(outcome.error)
    except GenexpError as error:
        console.error(str(error))
        raise SystemExit(1) from None
    if outcome.status == "interrupted":
        raise SystemExit(128 + (outcome.signal or signal.SIGTERM))


def _run_in_sweep(job: Job, composed: DictConfig, hydra: Any) -> float | None:
    """A failed job is recorded and scores worst, so that the sweep goes on."""
    console.say(f"\nJob {hydra.job.num}: {' '.join(job.overrides)}")
    direction = hydra.sweeper.get("direction")
    direction = getattr(direction, "name", direction)  # Optuna's is an enum.
    worst = -math.inf if direction == "maximize" else math.inf
    sweep_folder = Path(hydra.sweep.dir)
    record_job(sweep_folder, hydra.job.num, job.folder, "started")
    try:
        config = _parse_job_config(composed, job)
        if direction and (wanted := direction_of(config)) != direction:
            raise SettingError("hydra.sweeper.direction", f"is {direction}, and {config.select} needs {wanted}")
        value = _run(job, config, sweep_folder)
    except GenexpError as error:
        console.error(str(error))
        if not any(job.folder.path.glob("*")):
            lifecycle.begin(job, None)
            lifecycle.close_run(job.folder, "failed", secrets.scrub(str(error)))
        value = None
    else:
        record_job(sweep_folder, hydra.job.num, job.folder, "finished")
    return worst if direction and (value is None or math.isnan(value)) else value


def _parse_job_config(composed: DictConfig, job: Job) -> RunConfig:
    _read_values(composed, job)
    if lifecycle.was_requeued(job.folder):
        job.values.update(resume="auto", overwrite=False)
    return parse_config(job.values)


def _read_values(composed: DictConfig, job: Job, trains: bool = True) -> None:
    """Fill `job.values` with the resolved config, and note its secrets so that no message shows them."""
    secrets.remember_variables(str(OmegaConf.to_container(composed)))
    try:
        job.values.update(OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))  # type: ignore[arg-type]
    except OmegaConfBaseException as error:
        raise SettingError(str(error.full_key), str(error).splitlines()[0]) from None
    secrets.remember(job.values)
    # Only training asks a reward's judge, so nothing else needs its key.
    resume.check_secrets_given(job.values if trains else job.values | {"trainer": {}})


def _run(job: Job, config: RunConfig, sweep_folder: Path | None = None) -> float | None:
    if config.resume not in (None, "auto") and Path(str(config.resume)).resolve() != job.folder.path.resolve():
        raise SettingError("resume", "a folder to resume goes on the command line. In a config file, use resume: auto")
    pruning = _pruning(job, config, sweep_folder)
    if config.mode == "plan":  # The plan is for another machine, so this one's devices don't matter.
        preflight(config)
        from genexp.planning.report import report_plan

        report_plan(config)
        return None
    placement = _placement(config)
    preflight(config)
    if config.mode == "preview":
        from genexp.app.preview import preview

        preview(config)
        return None
    if "LOCAL_RANK" in os.environ and "MASTER_ADDR" in os.environ:
        from genexp.app.worker import join_outer_launcher

        if job.sweep:
            raise GenexpError("a sweep starts its own ranks. Run it without torchrun, or use the submitit launcher.")
        join_outer_launcher(job, config, placement.device)
        return None
    with lifecycle.open_run(job, config) as lock:
        pruned = job.folder.manifest().get("pruned")
        if resume.is_done(job.folder, config):
            console.say(f"{job.folder.path} has already finished.")
        elif pruning and pruned and pruned["step"] >= pruning["after"]:
            _close_pruned(job.folder, pruned)
        else:
            job.folder.update_manifest(pruning=pruning, pruned=None)
            _launch(job, config, placement, lock)
    return _objective(job.folder)


def _objective(run: RunFolder) -> float | None:
    """Return the best value of the `select` metric that the run has measured, whether it finished or was pruned."""
    if run.manifest().get("pruned"):
        return selection_of(run).best_value
    results = run.results()
    return results["best"]["value"] if results and results["best"] else None


def _pruning(job: Job, config: RunConfig, sweep_folder: Path | None) -> Pruning | None:
    """Return what the ranks need to prune this job, or None if it runs to its end. Refuse a key that can't work."""
    if config.prune.after is None:
        return None
    if config.select is None:
        raise SettingError("prune.after", "needs `select`, the metric that the jobs are compared by")
    if config.mode in ("eval", "score"):
        raise SettingError("prune.after", f"stops training, and mode={config.mode} has none. Set prune.after=null.")
    if config.mode != "train":
        return None
    if sweep_folder:
        relative_folder = os.path.relpath(sweep_folder.resolve(), job.folder.path.resolve())
        return {"after": config.prune.after, "sweep_folder": relative_folder}
    resumes_a_sweeps_job = config.resume and job.folder.exists() and job.folder.manifest().get("sweep")
    if not resumes_a_sweeps_job:
        # An experiment's file serves both its sweep and a trial run, so this is no error.
        log.warning("prune.after compares a sweep's jobs. This is one run, so it trains to its end.")
    return None


def _close_pruned(run: RunFolder, pruned: Pruned) -> None:
    lifecycle.close_run(run, "pruned")
    console.say(f"Pruned at step {pruned['step']}: {pruned['reason']}")
    console.say(f"To train it to its end: python -m genexp resume={console.for_shell(run.path)}")


def _launch(job: Job, config: RunConfig, placement: devices.Placement, lock: int) -> None:
    if problem := _too_few_gpus(placement):
        lifecycle.close_run(job.folder, "failed", problem)
        raise GenexpError(problem)
    with ExitStack() as stack:
        gpus = placement.gpus[: placement.ranks]  # one process that saw more would run DataParallel on them
        if gpus and job.sweep:
            gpus = stack.enter_context(devices.reserve_gpus(placement.gpus, placement.ranks))
        rank_job = _rank_job(job.values, config, job.folder, placement)
        outcome = supervise(job.folder, rank_job, placement.ranks, _environment(placement.ranks, gpus), lock)
    if outcome.status == "interrupted" and (pruned := job.folder.manifest().get("pruned")):
        outcome = outcome._replace(status="pruned")
        _close_pruned(job.folder, pruned)
    else:
        _close(job.folder, outcome)
    _raise_if_stopped_or_failed(outcome)


def _close(run: RunFolder, outcome: JobOutcome) -> None:
    lifecycle.close_run(run, outcome.status, outcome.error)
    if outcome.status == "interrupted":
        console.say(f"Interrupted. To continue: python -m genexp resume={console.for_shell(run.path)}")
    elif outcome.error is None:
        console.say(f"Run folder: {run.path}")


def _raise_if_stopped_or_failed(outcome: JobOutcome) -> None:
    interrupted = outcome.status == "interrupted"
    near_time_limit = outcome.signal in WARNING_SIGNALS
    if interrupted and outcome.signal and near_time_limit and callable(signal.getsignal(outcome.signal)):
        signal.raise_signal(outcome.signal)  # Now that the checkpoint is saved, submitit's handler can requeue the job.
    if interrupted or (outcome.signal and not near_time_limit):
        if outcome.error:
            console.error(outcome.error)
        # Hydra would swallow an ordinary exception and start the sweep's next job.
        raise SystemExit(128 + (outcome.signal or signal.SIGTERM))
    if outcome.error:
        raise GenexpError(outcome.error)


def _too_few_gpus(placement: devices.Placement) -> str | None:
    if placement.gpus and placement.ranks > len(placement.gpus):
        return f"launch.nproc: asks for {placement.ranks} ranks, and there are {len(placement.gpus)} GPUs"
    return None


def _placement(config: RunConfig) -> devices.Placement:
    return devices.place(config, [] if config.launch.device == "cpu" else devices.visible_gpus())


def _rank_job(values: dict[str, Any], config: RunConfig, folder: RunFolder, placement: devices.Placement) -> RankJob:
    return {
        "values": values,
        "folder": str(folder.path),
        "device": placement.device,
        "secrets": list(secrets.known),
        "timeout": config.launch.timeout,
    }


def _environment(ranks: int, gpus: list[str]) -> dict[str, str]:
    """Return the ranks' environment variables. The user's own win over the defaults here."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {
        "OMP_NUM_THREADS": str(max(1, cores // ranks)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "MASTER_ADDR": "127.0.0.1",
    }
    if sys.platform == "linux" and not gpus:
        # Without huge pages, the page faults of large CPU tensors can take as long as the arithmetic.
        defaults["THP_MEM_ALLOC_ENABLE"] = "1"
    return {**defaults, **os.environ, "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
