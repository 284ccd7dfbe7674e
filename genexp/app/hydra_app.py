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
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from genexp import compat
from genexp.app import slurm
from genexp.app.command_line import Arguments, parse_arguments
from genexp.app.evaluate_command import Request, base_config
from genexp.app.job import LEDGER, evaluate_job, run_job
from genexp.core import secrets
from genexp.core.appending import whole_lines
from genexp.core.errors import GenexpError, unknown
from genexp.reporting.sweep import check_sweep_folder, summarise_sweep
from genexp.runs.folder import RunFolder
from genexp.runs.resume import saved_config
from genexp.tracking import console


class NoteFolders(Callback):
    """Hydra's end-of-sweep callback is skipped on an error or Ctrl-C, so `run_app` closes the sweep itself."""

    sweep: ClassVar[Path | None] = None
    made_by_hydra: ClassVar[Path | None] = None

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
        (folder / LEDGER).unlink(missing_ok=True)
        slurm.request_resources(config)


__getattr__ = compat.renamed_in(__name__)


def run_app(command_line: list[str], request: Request | None = None) -> None:
    """With `request`, the command line names a run as if to resume it, and its checkpoints are scored instead."""

    def evaluate(composed: DictConfig) -> None:
        if request:
            evaluate_job(composed, request)

    arguments, config_name = parse_arguments(command_line), "config"
    if arguments.resume_folder:
        run = RunFolder(Path(arguments.resume_folder))
        config_name = _start_from(base_config(run) if request else saved_config(run))
    sys.argv[1:] = arguments.overrides + arguments.flags
    os.environ["HYDRA_FULL_ERROR"] = "1"  # otherwise Hydra prints errors itself, with a traceback
    try:
        hydra.main(str(arguments.built_in_configs), config_name, version_base="1.3")(evaluate if request else run_job)()
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise GenexpError(_explain(error)) from None
    except ValueError:  # Optuna's, when it is asked for the best of no trials
        if not NoteFolders.sweep or (NoteFolders.sweep / LEDGER).exists():
            raise
    finally:
        if unused := NoteFolders.made_by_hydra:
            with suppress(OSError):
                unused.rmdir()  # Hydra makes the folder even for a job that never uses it
        if sweep := NoteFolders.sweep:
            _close_sweep(sweep, arguments)
    if sweep:
        lines = whole_lines(sweep / LEDGER)
        outcomes = dict(line.decode().split() for line in lines)  # a requeued job's last word counts
        if not outcomes:
            raise GenexpError("none of the sweep's jobs ran")
        if set(outcomes.values()) != {"finished"}:
            raise GenexpError("some of the sweep's jobs failed")


def _start_from(saved: dict[str, Any]) -> str:
    """Make the saved config the base that the command line's overrides apply to."""

    def literal(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: literal(each) for key, each in value.items()}
        if isinstance(value, list):
            return [literal(each) for each in value]
        return value.replace("${", "\\${") if isinstance(value, str) else value

    ConfigStore.instance().store("saved_run", literal(saved), package="_global_")
    return "resume"


def _close_sweep(folder: Path, arguments: Arguments) -> None:
    record = folder / "multirun.yaml"
    if record.is_file():  # Hydra saves the command line here
        for override in arguments.overrides:
            key, _, value = override.partition("=")
            secrets.remember({key.lstrip("+"): value})
        record.write_text(secrets.scrub(record.read_text(encoding="utf-8")), encoding="utf-8")
    if any(RunFolder(path.parent).is_genexps() for path in folder.rglob("run.json")):
        summarise_sweep(folder)


def _explain(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return unknown(f"{group} config", name, error.options)
    lines = [line for line in str(error).splitlines() if line.strip()]
    cause = str(error.__cause__).splitlines()[:1] if error.__cause__ else []
    return "\n".join(dict.fromkeys(lines[: 4 if isinstance(error, YAMLError) else 2] + cause))
