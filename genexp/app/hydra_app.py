"""The Hydra application: compose the config, run each job, and close a sweep."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from genexp import compat
from genexp.app import slurm
from genexp.app.command_line import Arguments, parse_arguments, quoted
from genexp.app.evaluate_command import Request, base_config, config_to_evaluate
from genexp.app.job import JOB_STATUS_FILE, evaluate_job, run_job
from genexp.core import secrets
from genexp.core.appending import whole_lines
from genexp.core.errors import GenexpError, unknown
from genexp.reporting.sweep import check_sweep_folder, summarise_sweep
from genexp.runs.folder import RunFolder
from genexp.runs.resume import saved_config
from genexp.tracking import console


class NoteFolders(Callback):
    """A Hydra callback that notes which folders Hydra uses, so that `run_app` can tidy up afterwards.

    Hydra skips its own end-of-sweep callback on an error or Ctrl-C. Users' copies of conf/runtime.yaml name this class.
    """

    sweep: ClassVar[Path | None] = None
    made_by_hydra: ClassVar[Path | None] = None
    """A single run's folder, if it didn't exist before."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(config.hydra.run.dir)
        NoteFolders.made_by_hydra = None if folder.exists() else folder

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(config.hydra.sweep.dir)
        try:
            check_sweep_folder(folder, starting=True)
        except GenexpError as error:
            console.error(str(error))
            raise SystemExit(1) from None  # Hydra would turn an exception into a warning, and go on
        NoteFolders.sweep = folder
        (folder / JOB_STATUS_FILE).unlink(missing_ok=True)
        slurm.request_resources(config)


__getattr__ = compat.renamed_in(__name__)


def run_app(command_line: list[str], request: Request | None = None) -> None:
    """Run the job or the sweep that the command line describes.

    With `request`, the command line names a run as if to resume it, and that run's checkpoints are scored instead.
    """

    def evaluate(composed: DictConfig) -> None:
        if request:
            evaluate_job(composed, request)

    arguments = parse_arguments(command_line)
    config_name = "config"
    if arguments.resume_folder:
        run = RunFolder(Path(arguments.resume_folder))
        saved = config_to_evaluate(run, request) if request else saved_config(run)
        if saved.get("mode") == "script":
            raise GenexpError(
                f"{run.path} is a script's run, whose checkpoints are Trainer's own. To go on, have the script call "
                "train(resume_from_checkpoint=True). To score a model that it saved, use mode=eval model.name=FOLDER."
            )
        config_name = _register_saved_config(saved)
    sys.argv[1:] = arguments.overrides + arguments.flags
    os.environ["HYDRA_FULL_ERROR"] = "1"  # otherwise Hydra prints errors itself, with a traceback
    task_function = evaluate if request else run_job
    try:
        hydra.main(str(arguments.built_in_configs), config_name, version_base="1.3")(task_function)()
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise GenexpError(_explain(error)) from None
    except ValueError:  # Optuna raises this when it is asked for the best of no trials. That case is reported below.
        if not NoteFolders.sweep or (NoteFolders.sweep / JOB_STATUS_FILE).exists():
            raise
    finally:
        if unused := NoteFolders.made_by_hydra:
            with suppress(OSError):
                unused.rmdir()  # Hydra makes the folder even for a job that never uses it
        if sweep := NoteFolders.sweep:
            _close_sweep(sweep, arguments)
    if sweep:
        _check_jobs_finished(sweep)


def compose_on_run(run: RunFolder, command_line: list[str]) -> dict[str, Any]:
    """Return the run's saved config with the command line's overrides applied and resolved. No job is run."""
    arguments = parse_arguments(command_line)
    config_name = _register_saved_config(base_config(run))
    overrides = list(arguments.overrides)
    if arguments.other_flags:
        raise GenexpError(f"unknown option {arguments.other_flags[0]}")
    if arguments.config_folders:
        folders = ",".join(quoted(f"file://{folder.resolve()}") for folder in arguments.config_folders)
        overrides.append(f"hydra.searchpath=[{folders}]")
    try:
        with hydra.initialize_config_dir(str(arguments.built_in_configs), version_base="1.3"):
            composed = hydra.compose(config_name, overrides)
        secrets.remember_variables(str(OmegaConf.to_container(composed)))
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise GenexpError(_explain(error)) from None
    secrets.remember(values)
    return dict(values)


def _check_jobs_finished(sweep: Path) -> None:
    lines = whole_lines(sweep / JOB_STATUS_FILE)
    last_status_by_job = dict(line.decode().split() for line in lines)
    if not last_status_by_job:
        raise GenexpError("none of the sweep's jobs ran")
    if set(last_status_by_job.values()) != {"finished"}:
        raise GenexpError("some of the sweep's jobs failed")


def _register_saved_config(saved: dict[str, Any]) -> str:
    """Make the saved config the base that the overrides apply to. Return the primary config's name."""

    def escape_interpolations(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: escape_interpolations(item) for key, item in value.items()}
        if isinstance(value, list):
            return [escape_interpolations(item) for item in value]
        return value.replace("${", "\\${") if isinstance(value, str) else value

    ConfigStore.instance().store("saved_run", escape_interpolations(saved), package="_global_")
    return "resume"


def _close_sweep(folder: Path, arguments: Arguments) -> None:
    """Remove secrets from Hydra's record of the sweep, and write the summaries if any job has a run folder."""
    record = folder / "multirun.yaml"
    if record.is_file():  # Hydra saves the command line here
        for override in arguments.overrides:
            key, _, value = override.partition("=")
            secrets.remember({key.lstrip("+"): value})
        record.write_text(secrets.scrub(record.read_text(encoding="utf-8")), encoding="utf-8")
    if any(RunFolder(path.parent).is_genexps() for path in folder.rglob("run.json")):
        summarise_sweep(folder)


def _explain(error: Exception) -> str:
    """Return the part of an error from Hydra, OmegaConf or YAML that tells the user what to mend."""
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return unknown(f"{group} config", name, error.options)
    lines = [line for line in str(error).splitlines() if line.strip()]
    cause = str(error.__cause__).splitlines()[:1] if error.__cause__ else []
    useful_lines = 4 if isinstance(error, YAMLError) else 2
    return "\n".join(dict.fromkeys(lines[:useful_lines] + cause))
