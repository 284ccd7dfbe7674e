"""What may change when a run continues, and what may not."""

import dataclasses
import glob
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from genexp import compat
from genexp.core.errors import GenexpError
from genexp.core.files import DamagedError
from genexp.core.secrets import REDACTED, redact
from genexp.core.settings import may_change
from genexp.core.user_code import with_whole_path
from genexp.models.checkpoint import open_checkpoint
from genexp.runs.checkpoints import checkpoint_path
from genexp.runs.config import RunConfig, parse_config
from genexp.runs.folder import RunFolder
from genexp.runs.trainer_fields import trainer_field_may_change

_PATH_KEYS = ("path", "target_path", "prediction_path", "image_root", "include_path")
_CODE_KEYS = ("._target_", ".function", ".loss", ".optimizer", ".callbacks")
_LENGTH_KEYS = ("trainer.max_steps", "trainer.num_train_epochs", "early_stopping.patience", "early_stopping.min_delta")


def saved_config(run: RunFolder) -> dict[str, Any]:
    """The run's config, with relative paths still pointing where they did if the working folder has changed."""
    started_in = Path(run.manifest()["working_folder"])
    return run.config() if started_in == Path.cwd() else relocated(run.config(), started_in)


def relocated(values: dict[str, Any], started_in: Path) -> dict[str, Any]:
    def relocate(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: relocate(each, f"{key}.{name}") for name, each in value.items()}
        if isinstance(value, list):
            return [relocate(each, key) for each in value]
        if not isinstance(value, str):
            return value
        is_path = (
            key == ".model.name"
            or (key == ".model.chat_template" and "{" not in value)
            or key.rpartition(".")[2] in _PATH_KEYS
        )
        there = started_in / value
        # A plugin's file is followed by its class, and a data path may be a glob.
        file = Path(str(there).rpartition(":")[0]) if key.endswith(_CODE_KEYS) and ".py:" in value else None
        found = file.exists() if file else is_path and (there.exists() or glob.glob(str(there), recursive=True))
        return str(there) if found else value

    return dict(relocate(values, ""))


def check_compatible(run: RunFolder, config: RunConfig) -> None:
    if changed := changes(parse_config(saved_config(run)), config):
        raise GenexpError(
            f"can't resume {run.path} with a changed config: {', '.join(changed.values())}. Start a new run."
        )


def changes(then: RunConfig, now: RunConfig) -> dict[str, str]:
    """Return each key whose change matters, with that change in words."""
    before, after, changed = _flat(then), _flat(now), {}
    for key in sorted(before.keys() | after.keys()):
        was_secret = REDACTED in str(before.get(key))  # its value wasn't saved
        if before.get(key) != after.get(key) and not (was_secret or _may_change(then, key) or _may_change(now, key)):
            changed[key] = f"{key} ({before.get(key)!r} -> {after.get(key)!r})"
    return changed


def _may_change(config: RunConfig, key: str) -> bool:
    """Whether the field that a dotted key names, or a section above it, is marked with `MayChange`."""
    section: object
    match key.split("."):
        case ["trainer", name, *_]:
            return trainer_field_may_change(name)
        case ["eval", _, name] if name in compat.PLUGIN_FIELDS_THAT_MAY_CHANGE:
            return True
        case ["eval", evaluator, *names]:
            section = config.evaluators.get(evaluator)
        case ["data", "mix", position, *names] if int(position) < len(config.data.mix):
            section = config.data.parts[int(position)].spec
        case names:
            section = config
    for name in names:
        if not dataclasses.is_dataclass(section):
            return False
        if may_change(section, name, in_evaluator=key.startswith("eval.")):
            return True
        section = getattr(section, name, None)
    return False


def is_done(run: RunFolder, config: RunConfig) -> bool:
    """Whether the run has finished, and is not asked to go further."""
    if run.results() is None:
        return False
    before, after = _then_and_now(run, config)
    return config.mode != "train" or all(before.get(key) == after.get(key) for key in _LENGTH_KEYS)


def check_can_go_further(run: RunFolder, config: RunConfig) -> None:
    """Going back to an earlier checkpoint would destroy a finished run's results."""
    results = run.results()
    if results and not is_done(run, config):
        try:
            open_checkpoint(checkpoint_path(run.path, results["step"]))
        except DamagedError as error:
            raise GenexpError(
                f"{run.path} finished at step {results['step']} with no checkpoint there, so it can't go further: "
                f"{error}. Start a new run from its weights, with model.name={run / 'model'}"
            ) from None


def with_new_length(saved: Sequence[str], given: Sequence[str]) -> list[str]:
    """The run's overrides after a resume. One that trains for longer is another setting of its sweep."""
    longer = [each for each in given if each.partition("=")[0] in _LENGTH_KEYS]
    return list({each.partition("=")[0]: each for each in (*saved, *longer)}.values()) if longer else list(saved)


def check_secrets_given(values: Mapping[str, Any]) -> None:
    for key, value in leaves(values):
        if isinstance(value, str) and REDACTED in value and key != "trainer.hub_token":
            raise GenexpError(f"{key} is a secret, so it was not saved. Give it again on the command line.")


def check_same_data(saved: Mapping[str, Any], now: Mapping[str, Any], run: RunFolder) -> None:
    if changed := [key for key in saved if saved[key] != now.get(key)]:
        raise GenexpError(
            f"can't resume {run.path}: the content of {' and '.join(changed)} has changed since it started"
        )


def _then_and_now(run: RunFolder, config: RunConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    return _flat(parse_config(saved_config(run))), _flat(config)


def _flat(config: RunConfig) -> dict[str, Any]:
    """Every setting with its default filled in, so that spelling a default out is no change."""
    values = dataclasses.asdict(config)
    values["eval"] = {
        name: {"type": type(evaluator).__name__, **dataclasses.asdict(evaluator)}
        for name, evaluator in config.evaluators.items()
    }
    values["data"]["mix"] = dict(enumerate(values["data"]["mix"]))
    if Path(config.model.name).exists():
        values["model"]["name"] = str(Path(config.model.name).resolve())
    return {key: _with_whole_paths(value) for key, value in leaves(redact(values))}


def _with_whole_paths(value: Any) -> Any:
    """The user's code is the same code from any working folder."""
    if isinstance(value, list | tuple):
        return [_with_whole_paths(each) for each in value]
    if isinstance(value, dict):
        return {key: _with_whole_paths(each) for key, each in value.items()}
    return with_whole_path(value) if isinstance(value, str) else value


def leaves(values: Mapping[str, Any], parent: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{parent}{key}.")
        else:
            yield f"{parent}{key}", value
