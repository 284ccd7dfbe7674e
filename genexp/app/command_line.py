"""Reading the command line before Hydra does, so that overrides can be typed as people expect."""

import dataclasses
import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

import genexp.app.resolvers  # noqa: F401
from genexp import compat
from genexp.core import files
from genexp.core.errors import GenexpError, SettingError, unknown
from genexp.data.cache import cache_folder
from genexp.runs.config import RunConfig

_PACKAGE = Path(__file__).resolve().parent.parent
# An installed wheel has the configs inside the package; a checkout has them beside it.
BUILT_IN_CONFIGS = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

_FOLDER_FLAGS = ("--config-dir", "-cd")
_FLAGS_WITH_A_VALUE = (*_FOLDER_FLAGS, "--config-path", "-cp", "--config-name", "-cn", "--cfg", "-c", "--package", "-p")
_ADDED_GROUPS = ("experiment", "sweep")
_PLAIN_KEYS = {each.name for each in dataclasses.fields(RunConfig) if each.default is not dataclasses.MISSING}


@dataclass
class Arguments:
    flags: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    resume_folder: str | None = None
    built_in_configs: Path = BUILT_IN_CONFIGS


def parse_arguments(command_line: list[str]) -> Arguments:
    arguments, user_folders = Arguments(), []
    typed: list[str] = []
    for previous, argument in zip(["", *command_line], command_line, strict=False):
        if previous in _FOLDER_FLAGS or argument.startswith("--config-dir="):
            user_folders.append(Path(argument.removeprefix("--config-dir=")))
        is_flag = argument.startswith("-") or previous in (*_FLAGS_WITH_A_VALUE, "--info", "-i")
        (arguments.flags if is_flag else typed).append(argument)
    if overruled := {name for folder in user_folders for name in _same_names(folder)}:
        arguments.built_in_configs = _without(overruled)
    groups = {path.name for folder in (BUILT_IN_CONFIGS, *user_folders) for path in folder.iterdir() if path.is_dir()}
    own_primary = any(flag.startswith(("--config-name", "-cn", "--config-path", "-cp")) for flag in arguments.flags)
    for argument in typed:
        key, _, value = argument.partition("=")
        if key.lstrip("+") == "resume" and value not in ("auto", "null"):
            arguments.resume_folder = value.strip("'\"")
            argument = f"resume={quoted(arguments.resume_folder)}"
        arguments.overrides.append(argument if own_primary else _as_hydra_wants(argument, groups))
    if arguments.resume_folder:
        if {"-m", "--multirun"} & set(arguments.flags):
            raise SettingError(
                "resume", "to continue a sweep, repeat its command with its hydra.sweep.dir and resume=auto"
            )
        arguments.overrides.append(f"hydra.run.dir={quoted(arguments.resume_folder)}")
    return arguments


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _as_hydra_wants(argument: str, groups: set[str]) -> str:
    if argument.startswith("~"):
        return argument
    key, equals, value = argument.partition("=")
    if not equals:
        raise GenexpError(
            f"{argument!r} is neither key=value nor a command (evaluate, report, compare, runs, export, workspace)"
        )
    try:
        OverridesParser.create().parse_override(argument)
    except HydraException:
        if not value.startswith(("[", "'", '"')) and not (value.startswith("{") and not value.startswith("{{")):
            value = quoted(value)  # a template, or a path with brackets or accents
    if key in _ADDED_GROUPS:
        return f"+{key}={value}"
    if key.startswith(("+", "hydra.")) or "/" in key or "@" in key or key in groups:
        return f"{key}={value}"
    sections = {each.name for each in dataclasses.fields(RunConfig)} | groups
    if (section := key.partition(".")[0]) not in sections:
        raise SettingError(key, unknown("key", section, sections - _PLAIN_KEYS if "." in key else sections))
    # The schema checks keys itself, so one that no YAML file mentions needs no leading +.
    return f"++{key}={value}"


def _same_names(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise GenexpError(f"--config-dir: {folder} is not a folder")
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*.yaml"))
    same = [name for name in names if (BUILT_IN_CONFIGS / name).exists() and folder.resolve() != BUILT_IN_CONFIGS]
    for name in same:
        if name not in compat.CONFIGS_ADDED_SINCE_0_1:
            raise GenexpError(
                f"{folder / name} has the name of a built-in config, which Hydra would use instead. Rename it."
            )
    return same


def _without(names: set[str]) -> Path:
    """A copy of the built-in configs, since Hydra looks there first. A sweep's jobs may read it from other nodes."""
    paths = {path.relative_to(BUILT_IN_CONFIGS).as_posix(): path for path in sorted(BUILT_IN_CONFIGS.rglob("*.yaml"))}
    texts = {name: path.read_text(encoding="utf-8") for name, path in paths.items() if name not in names}
    copy = cache_folder("configs") / hashlib.sha256(repr(texts).encode()).hexdigest()[:16]
    for name, text in texts.items():
        if not (copy / name).exists():
            files.write_text(copy / name, text)
    return copy
