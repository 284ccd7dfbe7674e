"""Exporting a step's weights as a whole model, for the server of `evaluate --serve` to load."""

import gc
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from genexp.core import files
from genexp.core.errors import GenexpError
from genexp.models.blueprint import Blueprint
from genexp.models.building import load_model
from genexp.models.checkpoint import INFO_NAME, Checkpoint, open_checkpoint
from genexp.models.export import export_checkpoint, export_model
from genexp.models.memory import return_freed_memory
from genexp.models.options import FsdpSettings
from genexp.runs.config import RunConfig

log = logging.getLogger(__name__)

_ADAPTER_CONFIG = "adapter_config.json"
_GENERATION_CONFIG = "generation_config.json"
_LOGITS_PROCESSORS = ("repetition_penalty", "no_repeat_ngram_size", "min_new_tokens")


def export_if_whole(checkpoint: Checkpoint, config: RunConfig, folder: Path) -> bool:
    """Return whether the checkpoint was exported. A live run may rotate it away at any moment."""
    # The copy lies as deep in the run as the checkpoint does, which is how a moved run finds its adapter's base.
    with _held(checkpoint, folder.with_name("checkpoint")) as source:
        try:
            _export_merged(source, config, folder)
            _undo_the_runs_decoding(folder, checkpoint, source)
        except Exception:  # Each library has its own error for a file that has vanished.
            if not _has_been_lost(checkpoint, source):
                raise
            return False
        # Some files are optional, such as the chat template. So an export can succeed although one was missing.
        return not _has_been_lost(checkpoint, source)


def export_initial_weights(blueprint: Blueprint, config: RunConfig, folder: Path) -> None:
    """Step 0 has no checkpoint, so its model is built as the run built it."""
    transformers.set_seed(config.seed)
    export_model(load_model(blueprint, torch.device("cpu"), FsdpSettings()), blueprint, folder)
    _free_memory()
    if (folder / _ADAPTER_CONFIG).is_file():
        _export_merged(folder.rename(folder.with_name("adapter")), config, folder)
    _change_generation_config(folder, {})


@contextmanager
def _held(checkpoint: Checkpoint, links: Path) -> Iterator[Path]:
    """Yield a copy made of hard links, which outlasts a rotation. Without such links, yield the checkpoint itself."""
    source = links
    try:
        for name in (INFO_NAME, *checkpoint.info["files"]):
            (links / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(checkpoint.path / name, links / name)
    except OSError:
        source = checkpoint.path
    try:
        yield source
    finally:
        shutil.rmtree(links, ignore_errors=True)


def _export_merged(source: Path, config: RunConfig, folder: Path) -> None:
    export_checkpoint(source, folder, merge=(source / _ADAPTER_CONFIG).is_file(), dtype=config.model.export_dtype)
    _free_memory()


def _undo_the_runs_decoding(folder: Path, checkpoint: Checkpoint, source: Path) -> None:
    """An export decodes as the run's selecting evaluator did. A server would apply that to every other one too."""
    models_own = files.read_json(source / _GENERATION_CONFIG) if (source / _GENERATION_CONFIG).is_file() else {}
    options = (checkpoint.info.get("decoding") or {}).get("options", {})
    restored = {name: models_own.get(name) if name in _LOGITS_PROCESSORS else None for name in options}
    _change_generation_config(folder, restored)


def _change_generation_config(folder: Path, changes: dict[str, Any]) -> None:
    """None removes a key. `max_new_tokens` always goes, since vLLM takes it as a limit on every request."""
    path = folder / _GENERATION_CONFIG
    if path.is_file():
        settings = files.read_json(path) | changes | {"max_new_tokens": None}
        files.write_json(path, {name: value for name, value in settings.items() if value is not None})


def _free_memory() -> None:
    """The server needs it."""
    gc.collect()
    return_freed_memory()


def _has_been_lost(checkpoint: Checkpoint, source: Path) -> bool:
    try:
        if open_checkpoint(source).info.get("digest") == checkpoint.info.get("digest"):
            return False
        problem = "a resume has replaced it"
    except (GenexpError, OSError) as error:
        problem = str(error)
    log.warning("Step %d is not scored, since its checkpoint was removed or is damaged: %s", checkpoint.step, problem)
    return True
