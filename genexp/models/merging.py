"""Merging a LoRA adapter into its base model."""

from __future__ import annotations

import warnings
from collections import defaultdict
from typing import TYPE_CHECKING

import torch
from torch import nn

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def merge_adapter(adapted: PreTrainedModel) -> PreTrainedModel:
    """Return the base model with the adapter merged in. `adapted` can't be used afterwards.

    An update to one of two tied layers applies to that layer alone, but PEFT would add it to the weight that both
    share. So each layer gets its own copy first, and they are tied again if they end up equal.
    """
    _copy_shared_weights(adapted)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*tie_word_embeddings")  # PEFT's advice is what happens here
        merged = adapted.merge_and_unload()
    _tie_again_if_equal(merged)
    return merged


def _tie_again_if_equal(merged: PreTrainedModel) -> None:
    """Tie the weights that the merge left equal. If any pair differs, mark the model as untied instead."""
    weights = dict(merged.named_parameters(remove_duplicate=False))
    ties = {copy: source for copy, source in merged.all_tied_weights_keys.items() if {copy, source} <= weights.keys()}
    if not all(torch.equal(weights[copy], weights[source]) for copy, source in ties.items()):
        for module in merged.modules():
            if hasattr(getattr(module, "config", None), "tie_word_embeddings"):
                module.config.tie_word_embeddings = False
    elif ties:
        merged.config.tie_word_embeddings = True  # PEFT saw the copies, and turned it off
        for copy, source in ties.items():
            owner, _, attribute = copy.rpartition(".")
            setattr(merged.get_submodule(owner), attribute, weights[source])


def _copy_shared_weights(model: nn.Module) -> None:
    """Give every module that shares its `weight` with an earlier module a copy of its own."""
    owners = defaultdict(list)
    for module in model.modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is not None:
            owners[weight].append(module)
    for weight, modules in owners.items():
        for module in modules[1:]:
            module.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)
