"""What may change when a run continues, and what may not."""

import dataclasses
import glob
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from genexp.errors import GenexpError
from genexp.runs.config import RunConfig
from genexp.runs.folder import RunFolder
from genexp.runs.secrets import REDACTED, redact

_PATH_KEYS = ("path", "prediction_path", "image_root")
# These don't change what is learned or how it is scored. Data is judged by its content, not by where it lies.
_FREE = re.compile(
    r"""resume | overwrite | (launch|wandb|fsdp|early_stopping)\..* | model\.(wrap|attention|lora\.merge)
    | (eval\.[^.]+\.)?data\.(fewshot\.)?(path|prediction_path|image_root)
    | eval\.[^.]+\.(batch_size|every|bootstrap|_target_)
    | trainer\.( max_steps | num_train_epochs | per_device_train_batch_size | gradient_accumulation_steps
               | (logging|save|eval|ddp|hub|log)_.* | report_to | run_name | disable_tqdm
               | dataloader_(?!drop_last).* | (activation|gradient)_checkpointing.* )""",
    re.VERBOSE,
)


def saved_config(run: RunFolder) -> dict[str, Any]:
    """The run's config, with relative paths still pointing where they did if the working folder has changed."""
    started_in = Path(run.manifest()["working_folder"])

    def relocate(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: relocate(each, f"{key}.{name}") for name, each in value.items()}
        if not isinstance(value, str) or started_in == Path.cwd():
            return value
        is_path = key == ".model.name" or key.rpartition(".")[2] in _PATH_KEYS
        there = started_in / value
        # A plugin's file is followed by its class, and a data path may be a glob.
        file = Path(str(there).rpartition(":")[0]) if key.endswith("._target_") and ".py:" in value else None
        found = file.exists() if file else is_path and (there.exists() or glob.glob(str(there), recursive=True))
        return str(there) if found else value

    return dict(relocate(run.config(), ""))


def check_compatible(saved: RunConfig, now: RunConfig, run: RunFolder) -> None:
    before, after = _flat(saved), _flat(now)
    changed = [
        f"{key} ({before.get(key)!r} -> {after.get(key)!r})"
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key) and not _FREE.fullmatch(key)
    ]
    if changed:
        raise GenexpError(f"can't resume {run.path} with a changed config: {', '.join(changed)}. Start a new run.")


def check_secrets_given(values: Mapping[str, Any]) -> None:
    for key, value in _leaves(values):
        if isinstance(value, str) and REDACTED in value and key != "trainer.hub_token":
            raise GenexpError(f"{key} is a secret, so it was not saved. Give it again on the command line.")


def check_same_data(saved: Mapping[str, Any], now: Mapping[str, Any], run: RunFolder) -> None:
    if changed := [key for key in saved if saved[key] != now.get(key)]:
        raise GenexpError(
            f"can't resume {run.path}: the content of {' and '.join(changed)} has changed since it started"
        )


def _flat(config: RunConfig) -> dict[str, Any]:
    """Every setting with its default filled in, so that spelling a default out is no change."""
    values = dataclasses.asdict(config)
    values["eval"] = {
        name: {"type": type(evaluator).__name__, **dataclasses.asdict(evaluator)}
        for name, evaluator in config.evaluators.items()
    }
    if Path(config.model.name).exists():
        values["model"]["name"] = str(Path(config.model.name).resolve())
    return dict(_leaves(redact(values)))


def _leaves(values: Mapping[str, Any], parent: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{parent}{key}.")
        else:
            yield f"{parent}{key}", value
