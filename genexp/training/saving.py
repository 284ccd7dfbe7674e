"""Writing a run's checkpoints, and loading what Trainer doesn't."""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from genexp.core import files, heartbeat, ranks
from genexp.core.wrappers import base_of
from genexp.models import saved_weights
from genexp.models.blueprint import Blueprint
from genexp.models.checkpoint import write_info
from genexp.runs.folder import RunFolder, write_events


def write_checkpoint(trainer: Trainer, blueprint: Blueprint, run: RunFolder, path: Path, info: dict[str, Any]) -> None:
    """Every rank calls this. The folder gets its name only when it is complete."""
    partial, model = files.partial_folder(path), trainer.model
    try:
        saved_weights.save_weights(model, partial)
        saved_weights.save_optimizer(model, trainer.optimizer, partial)
        trainer._save_rng_state(str(partial))
        ranks.barrier()
        if ranks.rank() == 0:
            torch.save(trainer.lr_scheduler.state_dict(), partial / "scheduler.pt")
            trainer._save_scaler(str(partial))
            states = {key: each.state() for key, each in _stateful(trainer).items()}
            trainer.state.stateful_callbacks = trainer.state.stateful_callbacks | states
            trainer.state.save_to_json(str(partial / "trainer_state.json"))
            blueprint.config.save_pretrained(partial)
            blueprint.processor.save_pretrained(partial)
            if base_of(model).can_generate():
                base_of(model).generation_config.to_json_file(partial / "generation_config.json")
            if base_of(model) is not model:
                model.active_peft_config.save_pretrained(str(partial))
            write_events(partial / "metrics.jsonl", run.events())
            write_info(partial, info | blueprint.record())
            files.publish_folder(path)
    except OSError as error:
        problem = files.write_error(path, error)
        shutil.rmtree(partial, ignore_errors=True)  # frees the room to say what went wrong
        raise problem from error


def load_optimizer_and_scheduler(trainer: Trainer, path: Path) -> None:
    with heartbeat.timed(False):
        saved_weights.load_optimizer(trainer.model, trainer.optimizer, path)
        trainer.lr_scheduler.load_state_dict(torch.load(path / "scheduler.pt", weights_only=True))


def restore_callbacks(trainer: Trainer) -> None:
    for key, callback in _stateful(trainer).items():
        for name, value in trainer.state.stateful_callbacks.get(key, {}).get("attributes", {}).items():
            setattr(callback, name, value)


def _stateful(trainer: Trainer) -> dict[str, ExportableState]:
    found = (each for each in trainer.callback_handler.callbacks if isinstance(each, ExportableState))
    return {f"{type(each).__name__} {number}": each for number, each in enumerate(found)}
