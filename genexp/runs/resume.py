"""Comparing a run's saved config with the one that resumes it: which settings may change, and which may not."""

import dataclasses
import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from genexp import compat
from genexp.core.errors import GenexpError
from genexp.core.files import DamagedError, split_step
from genexp.core.secrets import REDACTED, redact
from genexp.core.settings import may_change
from genexp.core.user_code import with_whole_path
from genexp.models.checkpoint import open_checkpoint
from genexp.runs.checkpoints import checkpoint_path
from genexp.runs.config import RunConfig, parse_config
from genexp.runs.folder import RunFolder
from genexp.runs.records import Parent
from genexp.runs.served import has_failed_rows
from genexp.runs.trainer_fields import trainer_field_may_change

_PATH_KEYS = ("path", "target_path", "prediction_path", "image_root", "include_path")
_CODE_KEYS = ("._target_", ".function", ".loss", ".optimizer", ".callbacks")
_LENGTH_KEYS = ("trainer.max_steps", "trainer.num_train_epochs", "early_stopping.patience", "early_stopping.min_delta")


def saved_config(run: RunFolder) -> dict[str, Any]:
    """The run's config, with its paths still valid if the working folder has changed or its parent moved with it."""
    manifest = run.manifest()
    started_in = Path(manifest["working_folder"])
    values = run.config() if started_in == Path.cwd() else relocated(run.config(), started_in)
    record = manifest.get("parent")
    if record and (parent := run.find_parent(record)):
        return _with_parent_at(parent.path, record, values)
    return values


def with_moved_parent(run: RunFolder, saved: dict[str, Any], model_name: str) -> dict[str, Any]:
    """Return the saved config with `model_name` as its model, if that is only a new place of the run's parent."""
    if record := run.manifest().get("parent"):
        named = Path(model_name).expanduser().resolve()
        for folder in (named, *named.parents[:2]):  # It may be RUN, RUN/model or RUN/checkpoints/checkpoint-1.
            if RunFolder(folder).holds_run(record["id"]):
                return _with_parent_at(folder, record, saved)
    return saved


def _with_parent_at(folder: Path, record: Parent, values: dict[str, Any]) -> dict[str, Any]:
    """Return the config with a `model.name` that names the parent in `folder`, or the same weights in it as before."""
    named = Path(values["model"]["name"]).expanduser()
    if named.resolve().is_relative_to(folder):
        return values
    names_the_weights = named.as_posix().endswith(f"/{record['weights']}") and named.name != Path(record["path"]).name
    new_name = folder / record["weights"] if names_the_weights else folder
    return values | {"model": values["model"] | {"name": str(new_name)}}


def relocated(values: dict[str, Any], started_in: Path) -> dict[str, Any]:
    """Return the config with each relative path made absolute, if it names something under `started_in`."""

    def relocate(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: relocate(item, f"{key}.{name}") for name, item in value.items()}
        if isinstance(value, list):
            return [relocate(item, key) for item in value]
        if isinstance(value, str) and _is_path_under(started_in, key, value):
            return str(started_in / value)
        return value

    moved = dict(relocate(values, ""))
    model = values.get("model") or {}
    if model.get("base_url") and "name" in model and not model.get("_target_"):
        moved["model"]["name"] = model["name"]  # The server knows the model by this very text.
    return moved


def _is_path_under(folder: Path, key: str, value: str) -> bool:
    """Whether the setting is a path, and exists when taken from `folder`. `key` is dotted, and starts with a dot."""
    path = folder / value
    if key.endswith(_CODE_KEYS) and ".py:" in value:  # As in plugin.py:ClassName.
        return Path(str(path).rpartition(":")[0]).exists()
    if key.startswith(".eval.") and key.endswith(".against"):
        return split_step(str(path))[0].exists()
    if key.startswith(".eval.") and key.endswith(".task") and value.partition("@")[0].endswith(".py"):
        return (folder / value.partition("@")[0]).exists()  # As in Inspect's file.py@name.
    takes_a_path = (
        key in (".model.name", ".model.tokenizer")
        or (key == ".model.chat_template" and "{" not in value)
        or key.rpartition(".")[2] in _PATH_KEYS
    )
    return takes_a_path and (path.exists() or bool(glob.glob(str(path), recursive=True)))


def check_compatible(run: RunFolder, config: RunConfig) -> None:
    saved = with_moved_parent(run, saved_config(run), config.model.name)
    if changed := changes(parse_config(saved), config):
        raise GenexpError(
            f"can't resume {run.path} with a changed config: {', '.join(changed.values())}. Start a new run."
        )


def changes(then: RunConfig, now: RunConfig) -> dict[str, str]:
    """Return each key whose change matters, with that change in words."""
    before, after = _flat(then), _flat(now)
    changed = {}
    for key in sorted(before.keys() | after.keys()):
        was_secret = REDACTED in str(before.get(key))  # A secret wasn't saved, so it can't be compared.
        if before.get(key) != after.get(key) and not (was_secret or _may_change(then, key) or _may_change(now, key)):
            changed[key] = f"{key} ({before.get(key)!r} -> {after.get(key)!r})"
    return changed


def _may_change(config: RunConfig, key: str) -> bool:
    """Whether the field that a dotted key names, or a section above it, is marked with `MayChange`."""
    section: object
    match key.split("."):
        case ["trainer", "reward", position, *names] if position.isdigit() and int(position) < len(config.rewards):
            section = config.rewards[int(position)].evaluator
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
    """Whether the run has finished, is not asked to go further, and has no row that a server failed on."""
    results = run.results()
    if results is None or (config.server and has_failed_rows(config.evaluators, results["metrics"])):
        return False
    before, after = _flat(parse_config(saved_config(run))), _flat(config)
    return config.mode != "train" or all(before.get(key) == after.get(key) for key in _LENGTH_KEYS)


def check_can_go_further(run: RunFolder, config: RunConfig) -> None:
    """Refuse to extend a finished run that has no checkpoint of its last step.

    It would resume from an earlier checkpoint, and lose its results.
    """
    results = run.results()
    if results and config.mode == "train" and not is_done(run, config):
        try:
            open_checkpoint(checkpoint_path(run.path, results["step"]))
        except DamagedError as error:
            raise GenexpError(
                f"{run.path} finished at step {results['step']} with no checkpoint there, so it can't go further: "
                f"{error}. Start a new run from its weights, with model.name={run / 'model'}"
            ) from None


def with_new_length(saved_overrides: Sequence[str], new_overrides: Sequence[str]) -> list[str]:
    """Return the run's overrides, updated with the new ones that change how long it trains.

    A sweep groups its jobs by their overrides, and a job that trained for longer must not pass for the same setting.
    """
    length_overrides = [override for override in new_overrides if override.partition("=")[0] in _LENGTH_KEYS]
    if not length_overrides:
        return list(saved_overrides)
    by_key = {override.partition("=")[0]: override for override in (*saved_overrides, *length_overrides)}
    return list(by_key.values())


def check_secrets_given(values: Mapping[str, Any]) -> None:
    for key, value in leaves(values):
        if key == "trainer.reward" and isinstance(value, list):
            check_secrets_given({key: dict(enumerate(value))})
        if isinstance(value, str) and REDACTED in value and key != "trainer.hub_token":
            raise GenexpError(f"{key} is a secret, so it was not saved. Give it again on the command line.")


def check_same_data(saved: Mapping[str, Any], now: Mapping[str, Any], run: RunFolder) -> None:
    """Refuse a resume if any of the data's saved fingerprints differs from the present one."""
    if changed := [key for key in saved if saved[key] != now.get(key)]:
        raise GenexpError(
            f"can't resume {run.path}: the content of {' and '.join(changed)} has changed since it started"
        )


def _flat(config: RunConfig) -> dict[str, Any]:
    """Return every setting by its dotted key, defaults included, so that spelling a default out is no change."""
    values = dataclasses.asdict(config)
    values["eval"] = {
        name: {"type": type(evaluator).__name__, **dataclasses.asdict(evaluator)}
        for name, evaluator in config.evaluators.items()
    }
    values["trainer"]["reward"] = {position: reward.settings() for position, reward in enumerate(config.rewards)}
    values["data"]["mix"] = dict(enumerate(values["data"]["mix"]))
    if not config.server and Path(config.model.name).exists():
        values["model"]["name"] = str(Path(config.model.name).resolve())
    return {key: _with_whole_paths(value) for key, value in leaves(redact(values))}


def _with_whole_paths(value: Any) -> Any:
    """Make the paths of the user's code absolute, so that they compare equal from any working folder."""
    if isinstance(value, list | tuple):
        return [_with_whole_paths(item) for item in value]
    if isinstance(value, dict):
        return {key: _with_whole_paths(item) for key, item in value.items()}
    if isinstance(value, str) and (file := value.partition("@")[0]).endswith(".py") and os.path.isfile(file):
        return str(Path(file).resolve()) + value.removeprefix(file)
    return with_whole_path(value) if isinstance(value, str) else value


def leaves(values: Mapping[str, Any], parent: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for everything in a nested mapping that is not itself a mapping."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{parent}{key}.")
        else:
            yield f"{parent}{key}", value
