"""Setting up a run's model, in the same way for training it and for scoring its checkpoints."""

from dataclasses import replace
from typing import Any

import torch
import transformers

from genexp import compat
from genexp.app import parent_model
from genexp.backends.local import LocalBackend
from genexp.core import ranks
from genexp.models.blueprint import Blueprint, DataLabels, open_model
from genexp.models.building import load_model
from genexp.models.checkpoint import Checkpoint
from genexp.models.options import ModelSettings
from genexp.models.own_model import OwnModel
from genexp.runs.config import RunConfig
from genexp.runs.folder import RunFolder
from genexp.tracking import console
from genexp.training import precision


def blueprint_of(
    settings: ModelSettings,
    run: RunFolder,
    checkpoint: Checkpoint | None = None,
    labels: DataLabels | None = None,
    merge_parent: bool = True,
) -> Blueprint:
    """Describe the model without loading its weights.

    With a checkpoint, the classifier head and the vocabulary are as they were saved. Chat templates get the date on
    which the run started, so that prompts stay the same on a later day.
    """
    generation_config = parent_model.generation_config_of(settings.name)
    settings = parent_model.starting_settings(settings, run, merge_parent)
    if settings._target_:
        OwnModel(settings)  # a wrong name is refused before the data is read
    saved = checkpoint.info["model"] if checkpoint else {}
    if saved.get("kind") == "classifier":  # the head's rows are in the saved order
        head: dict[str, Any] = {name: saved.get(name) for name in ("kind", "labels", "multi_label", "regression")}
        settings = replace(settings, **head)
    blueprint = open_model(settings, labels)
    settings = replace(blueprint.settings, chat_date=blueprint.settings.chat_date or run.manifest().get("date"))
    if saved and not compat.grew_embeddings(saved):
        settings = replace(settings, added_tokens=())
    resumed = checkpoint.path if checkpoint else None
    return replace(blueprint, settings=settings, resumed=resumed, generation_config=generation_config)


def load_backend(config: RunConfig, blueprint: Blueprint, device: torch.device, training: bool = False) -> LocalBackend:
    """Load the model's weights, and return the back end through which evaluators use it."""
    sharding = config.fsdp.strategy if config.fsdp.enabled else "unsharded"
    console.say(f"Loading {config.model.name} on {ranks.world_size()} x {device.type}, {sharding}.")
    precision.advise(config, device)
    transformers.set_seed(config.seed)  # new heads and adapters start equal on every rank
    half_precision = precision.half_precision(config, device)
    model = load_model(blueprint, device, config.fsdp, half_precision, training=training)
    return LocalBackend(
        model, blueprint.codec, config.fsdp.eval_weights, config.seed, half_precision, config.reproducible
    )
