"""The reference model of DPO and GRPO: the model as it was when the stage began, in as little memory as will do."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
import transformers

from genexp.core.wrappers import base_of
from genexp.models.blueprint import Blueprint
from genexp.models.building import load_model
from genexp.runs.config import RunConfig
from genexp.training.precision import half_precision

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def reference_model(
    model: PreTrainedModel, blueprint: Blueprint, config: RunConfig, device: torch.device
) -> PreTrainedModel | None:
    """Return a frozen twin of `model`, or None if switching its adapter off gives the same. Every rank must call this.

    `model` must still have its initial weights. It has them also in a resumed run, until training starts.
    """
    has_new_adapter = base_of(model) is not model and blueprint.adapter is None
    # When PEFT switches an adapter on again, it may unfreeze what `model.freeze` froze.
    if has_new_adapter and not blueprint.settings.freeze:
        return None
    if not config.fsdp.enabled:
        return _copy_of_trained_weights(model)
    # `shard_grad_op` keeps a layer gathered until its backward pass, and the reference has none.
    strategy = "full_shard" if config.fsdp.strategy == "shard_grad_op" else config.fsdp.strategy
    transformers.set_seed(config.seed)  # Weights that start at random must equal the model's.
    reference = load_model(
        blueprint,
        device,
        replace(config.fsdp, strategy=strategy),
        half_precision(config, device),
        training=bool(config.trainer.get("sync_ref_model")),  # Only weights that move need float32 copies.
    )
    return reference.requires_grad_(False)


def _copy_of_trained_weights(model: PreTrainedModel) -> PreTrainedModel:
    """Return a frozen copy of the model that shares its frozen weights."""
    shared = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    return copy.deepcopy(model, memo=shared).requires_grad_(False)
