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
# These config groups are not in the defaults list, so Hydra needs a + before them.
_ADDED_GROUPS = ("experiment", "sweep")
_TOP_LEVEL_KEYS = {key.name for key in dataclasses.fields(RunConfig)}
# These keys hold one value, and not a section.
_PLAIN_KEYS = {key.name for key in dataclasses.fields(RunConfig) if key.default is not dataclasses.MISSING}


@dataclass
class Arguments:
    flags: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    resume_folder: str | None = None
    built_in_configs: Path = BUILT_IN_CONFIGS
    config_folders: list[Path] = field(default_factory=list)
    """Those given with --config-dir."""

    @property
    def other_flags(self) -> list[str]:
        """The flags apart from --config-dir."""
        return [flag for flag in self.flags if flag.startswith("-") and not flag.startswith(_FOLDER_FLAGS)]


def parse_arguments(command_line: list[str]) -> Arguments:
    """Separate Hydra's flags from the overrides, and rewrite the overrides in Hydra's syntax."""
    arguments = Arguments()
    user_folders = arguments.config_folders
    typed_overrides: list[str] = []
    for previous, argument in zip(["", *command_line], command_line, strict=False):
        if previous in _FOLDER_FLAGS or argument.startswith("--config-dir="):
            user_folders.append(Path(argument.removeprefix("--config-dir=")))
        if argument.startswith("-") or previous in (*_FLAGS_WITH_A_VALUE, "--info", "-i"):
            arguments.flags.append(argument)
        else:
            typed_overrides.append(argument)
    if replaced := {name for folder in user_folders for name in _replaced_built_ins(folder)}:
        arguments.built_in_configs = _built_in_configs_without(replaced)
    groups = {path.name for folder in (BUILT_IN_CONFIGS, *user_folders) for path in folder.iterdir() if path.is_dir()}
    has_custom_primary = any(
        flag.startswith(("--config-name", "-cn", "--config-path", "-cp")) for flag in arguments.flags
    )
    for argument in typed_overrides:
        key, _, value = argument.partition("=")
        if key.lstrip("+") == "resume" and value not in ("auto", "null"):
            arguments.resume_folder = value.strip("'\"")
            argument = f"resume={quoted(arguments.resume_folder)}"
        arguments.overrides.append(argument if has_custom_primary else _as_hydra_wants(argument, groups))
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
    """Return the override with the quotes and the leading + or ++ that Hydra needs."""
    if argument.startswith("~"):
        return argument
    key, equals, value = argument.partition("=")
    if not equals:
        raise GenexpError(
            f"{argument!r} is neither key=value nor a command "
            "(evaluate, rescore, report, compare, runs, export, workspace)"
        )
    try:
        OverridesParser.create().parse_override(argument)
    except HydraException:
        is_dict = value.startswith("{") and not value.startswith("{{")
        if not is_dict and not value.startswith(("[", "'", '"')):
            value = quoted(value)  # It is plain text, such as a template or a path with brackets or accents.
    if key in _ADDED_GROUPS:
        return f"+{key}={value}"
    if key.startswith(("+", "hydra.")) or "/" in key or "@" in key or key in groups:
        return f"{key}={value}"
    sections = _TOP_LEVEL_KEYS | groups
    if (section := key.partition(".")[0]) not in sections:
        raise SettingError(key, unknown("key", section, sections - _PLAIN_KEYS if "." in key else sections))
    # The schema checks keys itself, so one that no YAML file mentions needs no leading +.
    return f"++{key}={value}"


def _replaced_built_ins(folder: Path) -> list[str]:
    """Return the built-in configs that a user's folder replaces by having files of the same names.

    Only a config that genexp 0.1 lacked may be replaced, since a user may have chosen its name before genexp did.
    """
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


def _built_in_configs_without(names: set[str]) -> Path:
    """Return a copy of the built-in configs that lacks `names`, so that Hydra finds the user's.

    The copy is in the cache and not in a temporary folder, because a sweep's jobs may read it from other nodes.
    """
    paths = {path.relative_to(BUILT_IN_CONFIGS).as_posix(): path for path in sorted(BUILT_IN_CONFIGS.rglob("*.yaml"))}
    texts = {name: path.read_text(encoding="utf-8") for name, path in paths.items() if name not in names}
    copy = cache_folder("configs") / hashlib.sha256(repr(texts).encode()).hexdigest()[:16]
    for name, text in texts.items():
        if not (copy / name).exists():
            files.write_text(copy / name, text)
    return copy
