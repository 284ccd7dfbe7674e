"""Wrapping a model in a LoRA adapter, and choosing the layers and embedding rows that the adapter trains."""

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
    """The ids of tokens whose rows in the output head were never trained."""
    weights: Sequence[str]
    """The names of weights that the model's files lack, and that start at random."""


def with_adapter(model: PreTrainedModel, blueprint: Blueprint, empty: bool, unlearned: Unlearned) -> PreTrainedModel:
    """Return the model wrapped in the blueprint's saved or new adapter, or unchanged if the blueprint has none.

    `empty` says that the model is on the meta device, so that no adapter weights are read either.
    """
    lora = blueprint.settings.adapter
    if blueprint.adapter is None and lora is None:
        return model
    import peft

    embeddings = embedding_layers(model).values()
    resized = {layer.weight for layer in embeddings} if blueprint.settings.embedding_rows else set()
    saved_folder = blueprint.adapter or blueprint.resumed
    try:
        if blueprint.adapter and not (empty or blueprint.checkpoint):
            model = peft.PeftModel.from_pretrained(model, str(blueprint.adapter), is_trainable=True, torch_device="cpu")
        elif saved_folder:  # Only the structure is built here. The weights come from a checkpoint or from rank 0.
            config = peft.PeftConfig.from_pretrained(str(saved_folder))
            config.inference_mode = False
            model = peft.get_peft_model(model, config)
        elif lora:
            model = peft.get_peft_model(model, _lora_config(model, lora, blueprint, unlearned))
    except ValueError as error:
        raise SettingError("model.lora", str(error)) from None
    # Resized embeddings are frozen, but the published base lacks their new rows, so they are saved with the adapter.
    parameters = model.named_parameters(remove_duplicate=False)
    model.resized_weights = {name for name, parameter in parameters if parameter in resized}
    return model


def _lora_config(model: PreTrainedModel, lora: LoraSettings, blueprint: Blueprint, unlearned: Unlearned) -> Any:
    import peft

    # Adapting the image encoder costs a backward pass through it, so it has to be asked for by name.
    left_out = [
        name for name, module in model.named_modules() if is_in_vision_tower(name) or _is_custom_router(name, module)
    ]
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
    model: PreTrainedModel, lora: LoraSettings, added_ids: Sequence[int], untrained_ids: Sequence[int]
) -> tuple[dict[str, list[int]], list[str]]:
    """Return the token ids to train in each embedding layer, and the layers to train whole instead.

    A layer that is a LoRA target, or is saved whole, can learn any token already. PEFT can't train single rows of
    such a layer, or of a layer that is tied to one.
    """
    token_ids = sorted({*added_ids, *untrained_ids})
    if not token_ids:
        return {}, []
    trained_rows: dict[str, list[int]] = {}
    trained_whole: list[str] = []
    for layer_name, layer in embedding_layers(model).items():
        tied_names = [name for name, module in model.named_modules() if getattr(module, "weight", None) is layer.weight]
        if not any(_is_adapted(name, lora) for name in tied_names):
            trained_rows[layer_name] = token_ids
        elif added_ids:
            if getattr(model.config, "is_encoder_decoder", False) and len(tied_names) > 2:
                # The shared embedding is never called: the encoder and the decoder have layers that are tied to it.
                tied_names.remove(layer_name)
            trained_whole += [name for name in tied_names if not _is_adapted(name, lora)]
    return trained_rows, trained_whole


def _new_modules(missing_weights: Sequence[str], lora: LoraSettings) -> list[str]:
    """Return a classifier's new layers, such as a pooler. Unless they are saved, every load makes them random again."""
    saved_already = (*lora.modules_to_save, "classifier", "score")  # PEFT adds the head's usual names itself
    modules = {name.rpartition(".")[0] for name in missing_weights}
    return sorted(module for module in modules if not any(f"{name}." in f"{module}." for name in saved_already))


def _is_adapted(module_name: str, lora: LoraSettings) -> bool:
    """Return whether PEFT adapts this embedding layer or saves it whole. `all-linear` matches no such layer."""
    if module_name.endswith(tuple(lora.modules_to_save)):
        return True
    if isinstance(lora.target_modules, str):
        return bool(re.fullmatch(lora.target_modules, module_name))
    return any(f".{module_name}".endswith(f".{target}") for target in lora.target_modules)


def _is_custom_router(name: str, module: torch.nn.Module) -> bool:
    """Return whether this is a mixture-of-experts router that subclasses Linear with its own `forward`.

    Llama 4's returns more than a matrix product, so LoRA can't wrap it.
    """
    has_custom_forward = type(module).forward is not torch.nn.Linear.forward
    return isinstance(module, torch.nn.Linear) and has_custom_forward and bool(re.search(r"(router|gate)$", name))
