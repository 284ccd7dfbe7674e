"""LoRA: adding an adapter, and which weights belong to it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from genexp.core.errors import SettingError
from genexp.models.blueprint import Blueprint
from genexp.models.fsdp import is_in_vision_tower
from genexp.models.options import LoraSettings
from genexp.models.vocabulary import embedding_layers

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PEFT_TASKS = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "classifier": "SEQ_CLS"}


class Unlearned(NamedTuple):
    """What a base model never learned. A new adapter trains it."""

    tokens: Sequence[int]
    weights: Sequence[str]
    """The names of those that its files lack, and that start at random."""


def with_adapter(model: PreTrainedModel, blueprint: Blueprint, empty: bool, unlearned: Unlearned) -> PreTrainedModel:
    lora = blueprint.settings.adapter
    if blueprint.adapter is None and lora is None:
        return model
    import peft

    resized = {layer.weight for layer in embedding_layers(model).values() if blueprint.settings.embedding_rows}
    try:
        if blueprint.adapter and not (empty or blueprint.checkpoint):
            model = peft.PeftModel.from_pretrained(model, str(blueprint.adapter), is_trainable=True, torch_device="cpu")
        elif saved := blueprint.adapter or blueprint.resumed:
            config = peft.PeftConfig.from_pretrained(str(saved))
            config.inference_mode = False
            model = peft.get_peft_model(model, config)
        elif lora:
            model = peft.get_peft_model(model, _lora_config(model, lora, blueprint, unlearned))
    except ValueError as error:
        raise SettingError("model.lora", str(error)) from None
    # They are frozen, but the base model doesn't have them, so they are saved with the adapter.
    model.resized_weights = {name for name, each in model.named_parameters(remove_duplicate=False) if each in resized}
    return model


def _lora_config(model: PreTrainedModel, lora: LoraSettings, blueprint: Blueprint, unlearned: Unlearned) -> Any:
    import peft

    # Adapting the image encoder costs a backward pass through it, so it has to be asked for by name.
    left_out = [name for name, module in model.named_modules() if is_in_vision_tower(name) or _routes(name, module)]
    trained_rows, trained_whole = _embedding_plan(model, lora, blueprint.new_token_ids, unlearned.tokens)
    if blueprint.kind == "classifier":
        trained_whole += _new_modules(unlearned.weights, lora)
    return peft.LoraConfig(
        r=lora.r,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=lora.target_modules if isinstance(lora.target_modules, str) else list(lora.target_modules),
        exclude_modules=left_out if left_out and lora.target_modules == "all-linear" else None,
        modules_to_save=[*lora.modules_to_save, *trained_whole] or None,
        trainable_token_indices=trained_rows or None,
        task_type=_PEFT_TASKS.get(blueprint.kind),
    )


def _embedding_plan(
    model: PreTrainedModel, lora: LoraSettings, added: Sequence[int], untrained: Sequence[int]
) -> tuple[dict[str, list[int]], list[str]]:
    """Return the token ids to train in each embedding layer, and the layers to train whole instead.

    A layer that is a target, or is saved whole, can learn any token already. PEFT can't train single rows of it, or
    of a layer that is tied to it.
    """
    token_ids = sorted({*added, *untrained})
    trained_rows: dict[str, list[int]] = {}
    trained_whole: list[str] = []
    for name, layer in embedding_layers(model).items() if token_ids else ():
        tied = [other for other, module in model.named_modules() if getattr(module, "weight", None) is layer.weight]
        if not any(_is_adapted(other, lora) for other in tied):
            trained_rows[name] = token_ids
        elif added:
            if getattr(model.config, "is_encoder_decoder", False) and len(tied) > 2:
                tied.remove(name)  # it only holds the weight, and the encoder and the decoder have their own layers
            trained_whole += [other for other in tied if not _is_adapted(other, lora)]
    return trained_rows, trained_whole


def _new_modules(missing_weights: Sequence[str], lora: LoraSettings) -> list[str]:
    """Return a classifier's new layers, such as a pooler. Left out of the adapter, each load would draw them anew."""
    saved_already = (*lora.modules_to_save, "classifier", "score")  # PEFT adds the head's usual names itself
    modules = {name.rpartition(".")[0] for name in missing_weights}
    return sorted(module for module in modules if not any(f"{name}." in f"{module}." for name in saved_already))


def _is_adapted(module_name: str, lora: LoraSettings) -> bool:
    """PEFT's rules for matching a name. Its `all-linear` leaves out the head."""
    if module_name.endswith(tuple(lora.modules_to_save)):
        return True
    if isinstance(lora.target_modules, str):
        return bool(re.fullmatch(lora.target_modules, module_name))
    return any(f".{module_name}".endswith(f".{target}") for target in lora.target_modules)


def _routes(name: str, module: torch.nn.Module) -> bool:
    """A router may be a Linear that returns more than its product, as in Llama 4."""
    is_plain = type(module).forward is torch.nn.Linear.forward
    return isinstance(module, torch.nn.Linear) and not is_plain and bool(re.search(r"(router|gate)$", name))
