"""LoRA: adding an adapter, and which weights belong to it."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import torch

from genexp.core.errors import SettingError
from genexp.models.blueprint import Blueprint
from genexp.models.options import LoraSettings
from genexp.models.sharding import is_in_vision_tower
from genexp.models.vocabulary import embedding_layers

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PEFT_TASKS = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "classifier": "SEQ_CLS"}


def with_adapter(model: PreTrainedModel, blueprint: Blueprint, empty: bool) -> PreTrainedModel:
    lora = blueprint.settings.adapter
    if blueprint.adapter is None and lora is None:
        return model
    import peft

    resized = {layer.weight for layer in embedding_layers(model).values() if blueprint.settings.embedding_rows}
    try:
        if blueprint.adapter and not (empty or blueprint.checkpoint):
            model = peft.PeftModel.from_pretrained(model, str(blueprint.adapter), is_trainable=True, torch_device="cpu")
        elif blueprint.adapter:
            config = peft.PeftConfig.from_pretrained(str(blueprint.adapter))
            config.inference_mode = False
            model = peft.get_peft_model(model, config)
        elif lora:
            model = peft.get_peft_model(model, _lora_config(model, lora, blueprint))
    except ValueError as error:
        raise SettingError("model.lora", str(error)) from None
    # They are frozen, but the base model doesn't have them, so they are saved with the adapter.
    model.resized_weights = {name for name, each in model.named_parameters(remove_duplicate=False) if each in resized}
    return model


def _lora_config(model: PreTrainedModel, lora: LoraSettings, blueprint: Blueprint) -> Any:
    import peft

    # Adapting the image encoder costs a backward pass through it, so it has to be asked for by name.
    left_out = [name for name, module in model.named_modules() if is_in_vision_tower(name) or _routes(name, module)]
    whole = [name for name in embedding_layers(model) if name.rpartition(".")[2] in lora.modules_to_save]
    new_rows = {name: ids for name in embedding_layers(model) if name not in whole and (ids := blueprint.new_token_ids)}
    return peft.LoraConfig(
        r=lora.r,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=lora.target_modules if isinstance(lora.target_modules, str) else list(lora.target_modules),
        exclude_modules=left_out if left_out and lora.target_modules == "all-linear" else None,
        modules_to_save=list(lora.modules_to_save) or None,
        trainable_token_indices=new_rows or None,
        task_type=_PEFT_TASKS.get(blueprint.kind),
    )


def _routes(name: str, module: torch.nn.Module) -> bool:
    """A router may be a Linear that returns more than its product, as in Llama 4."""
    is_plain = type(module).forward is torch.nn.Linear.forward
    return isinstance(module, torch.nn.Linear) and not is_plain and bool(re.search(r"(router|gate)$", name))
