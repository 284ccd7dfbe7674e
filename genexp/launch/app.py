"""The Hydra application: compose the config, run each job, and close a sweep."""

import os
import sys
from pathlib import Path
from typing import Any, ClassVar

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from genexp.errors import GenexpError, unknown
from genexp.launch.arguments import BUILT_IN_CONFIGS, Arguments, parse_arguments
from genexp.launch.job import FAILED_JOBS_MARK, run_job
from genexp.reporting.sweep import summarise_sweep
from genexp.runs import secrets
from genexp.runs.folder import RunFolder
from genexp.runs.resume import saved_config


class NoteSweepFolder(Callback):
    """Hydra's end-of-sweep callback is skipped on an error or Ctrl-C, so `run_app` closes the sweep itself."""

    folder: ClassVar[Path | None] = None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        NoteSweepFolder.folder = Path(config.hydra.sweep.dir)
        (NoteSweepFolder.folder / FAILED_JOBS_MARK).unlink(missing_ok=True)


def run_app(command_line: list[str]) -> None:
    arguments = parse_arguments(command_line)
    config_name = _load_saved_run(arguments) if arguments.resume_folder else "config"
    sys.argv[1:] = arguments.overrides + arguments.flags
    os.environ["HYDRA_FULL_ERROR"] = "1"  # otherwise Hydra prints errors itself, with a traceback
    try:
        hydra.main(str(BUILT_IN_CONFIGS), config_name, version_base="1.3")(run_job)()
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise GenexpError(_explain(error)) from None
    finally:
        if sweep := NoteSweepFolder.folder:
            _close_sweep(sweep, arguments)
    if sweep and (sweep / FAILED_JOBS_MARK).exists():
        raise GenexpError("some of the sweep's jobs failed")


def _load_saved_run(arguments: Arguments) -> str:
    """Make the saved config the base that the command line's overrides apply to."""

    def literal(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: literal(each) for key, each in value.items()}
        if isinstance(value, list):
            return [literal(each) for each in value]
        return value.replace("${", "\\${") if isinstance(value, str) else value

    saved = saved_config(RunFolder(Path(str(arguments.resume_folder))))
    ConfigStore.instance().store("saved_run", literal(saved), package="_global_")
    return "resume"


def _close_sweep(folder: Path, arguments: Arguments) -> None:
    record = folder / "multirun.yaml"
    if record.is_file():  # Hydra saves the command line here
        for override in arguments.overrides:
            key, _, value = override.partition("=")
            secrets.remember({key.lstrip("+"): value})
        record.write_text(secrets.scrub(record.read_text(encoding="utf-8")), encoding="utf-8")
    if any(folder.rglob("run.json")):
        summarise_sweep(folder)


def _explain(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return unknown(f"{group} config", name, error.options)
    lines = [line for line in str(error).splitlines() if line.strip()]
    cause = str(error.__cause__).splitlines()[:1] if error.__cause__ else []
    return "\n".join(dict.fromkeys(lines[: 4 if isinstance(error, YAMLError) else 2] + cause))
