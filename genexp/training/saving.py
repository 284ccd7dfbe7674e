"""Writing a run's checkpoints, and restoring the optimizer, the scheduler and the callbacks from one."""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer
from transformers.trainer_callback import ExportableState

from genexp.core import files, heartbeat, ranks
from genexp.core.wrappers import base_of
from genexp.models import saved_weights
from genexp.models.blueprint import Blueprint
from genexp.models.checkpoint import write_info
from genexp.runs.folder import RunFolder, write_events


def write_checkpoint(trainer: Trainer, blueprint: Blueprint, run: RunFolder, path: Path, info: dict[str, Any]) -> None:
    """Write a checkpoint, which appears at `path` only when it is complete. Every rank must call this."""
    partial = files.partial_folder(path)
    try:
        saved_weights.save_weights(trainer.model, partial)
        saved_weights.save_optimizer(trainer.model, trainer.optimizer, partial)
        trainer._save_rng_state(str(partial))
        trainer.save_method_state(partial)
        ranks.barrier()
        if ranks.rank() == 0:
            _save_trainer_state(trainer, partial)
            _save_configs(trainer.model, blueprint, partial)
            write_events(partial / "metrics.jsonl", run.events())
            write_info(partial, info | blueprint.record(path))
            files.publish_folder(path)
    except OSError as error:
        problem = files.write_error(path, error)
        shutil.rmtree(partial, ignore_errors=True)  # On a full disk, this makes room to record the failure.
        raise problem from error


def _save_trainer_state(trainer: Trainer, folder: Path) -> None:
    torch.save(trainer.lr_scheduler.state_dict(), folder / "scheduler.pt")
    trainer._save_scaler(str(folder))
    callback_states = {key: callback.state() for key, callback in _stateful_callbacks(trainer).items()}
    trainer.state.stateful_callbacks = trainer.state.stateful_callbacks | callback_states
    trainer.state.save_to_json(str(folder / "trainer_state.json"))


def _save_configs(model: PreTrainedModel, blueprint: Blueprint, folder: Path) -> None:
    blueprint.config.save_pretrained(folder)
    blueprint.processor.save_pretrained(folder)
    base = base_of(model)
    if base.can_generate():
        base.generation_config.to_json_file(folder / "generation_config.json")
    if base is not model:
        model.active_peft_config.save_pretrained(str(folder))


def load_optimizer_and_scheduler(trainer: Trainer, path: Path) -> None:
    with heartbeat.timed(False):
        saved_weights.load_optimizer(trainer.model, trainer.optimizer, path)
        trainer.lr_scheduler.load_state_dict(torch.load(path / "scheduler.pt", weights_only=True))


def restore_callbacks(trainer: Trainer) -> None:
    for key, callback in _stateful_callbacks(trainer).items():
        saved = trainer.state.stateful_callbacks.get(key, {})
        for name, value in saved.get("attributes", {}).items():
            setattr(callback, name, value)


def _stateful_callbacks(trainer: Trainer) -> dict[str, ExportableState]:
    """Return the callbacks that have state to save. Their keys are numbered, because two may be of one class."""
    callbacks = (callback for callback in trainer.callback_handler.callbacks if isinstance(callback, ExportableState))
    return {f"{type(callback).__name__} {number}": callback for number, callback in enumerate(callbacks)}
