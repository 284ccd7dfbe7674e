"""QLoRA's frozen base: linear layers stored as 4-bit NormalFloat (NF4), through bitsandbytes."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from genexp.core.errors import SettingError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

log = logging.getLogger(__name__)

# PEFT keeps a layer that it adapts under one of these names, inside a wrapper that has taken the layer's place.
_WRAPPED_LAYERS = ("base_layer", "token_adapter", "original_module")


def is_published_in_nf4(config: PreTrainedConfig) -> bool:
    published = getattr(config, "quantization_config", None)
    if not isinstance(published, dict):
        return False
    return bool(published.get("load_in_4bit")) and published.get("bnb_4bit_quant_type") == "nf4"


def loading_options(config: PreTrainedConfig, compute_dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Return the arguments of `from_pretrained` that quantise each layer as it is read, with QLoRA's settings."""
    options: dict[str, Any] = {"device_map": {"": device}}
    if is_published_in_nf4(config):
        config.quantization_config["bnb_4bit_compute_dtype"] = str(compute_dtype).removeprefix("torch.")
        return options
    if getattr(config, "quantization_config", None):
        raise SettingError("model.quantize", "the model is published in another quantised format. Leave this unset.")
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute_dtype,
    )
    return options | {"quantization_config": quantization}


def prepare(model: PreTrainedModel) -> None:
    """Make a freshly quantised model safe to train and to evaluate in turn."""
    layers = _quantised_layers(model).values()
    if not layers:
        raise SettingError("model.quantize", "the model has no linear layer to quantise")
    for layer in layers:
        # On some CPUs, a layer's first evaluation repacks its weight for a kernel that has no gradient.
        layer.support_avx512bf16_for_cpu = False
    quantised = sum(layer.in_features * layer.out_features for layer in layers)
    in_experts = sum(weight.numel() for weight in model.parameters() if weight.dim() == 3)
    if in_experts > quantised:
        log.warning("model.quantize saves little here: bitsandbytes can't quantise this model's experts.")


def dequantise(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Replace each 4-bit layer by a plain one that holds the values which its 4 bits stand for.

    transformers' own `dequantize` turns GPT-2's layers into Linear ones, whose weights then load transposed.
    """
    from bitsandbytes.functional import dequantize_4bit

    for name, layer in _quantised_layers(model).items():
        weight = dequantize_4bit(layer.weight.data, layer.weight.quant_state).to(dtype)
        with torch.device("meta"):
            if layer.source_cls is Conv1D:
                plain, weight = Conv1D(layer.out_features, layer.in_features), weight.T
            else:
                plain = nn.Linear(layer.in_features, layer.out_features)
        plain.weight, plain.bias = nn.Parameter(weight.contiguous()), layer.bias
        model.set_submodule(name, plain)
    model.hf_quantizer.remove_quantization_config(model)
    model.is_loaded_in_4bit = False


def save_base(base: PreTrainedModel, folder: Path) -> None:
    """Save the 4-bit model inside an adapted one: the very bits that were trained on and scored."""
    with ExitStack() as undo:
        _take_off_adapter(base, undo)
        # transformers can't go back to the original format of a model that it read in 4 bits.
        base.save_pretrained(folder, save_original_format=not base.hf_quantizer.pre_quantized)


def _take_off_adapter(module: nn.Module, undo: ExitStack) -> None:
    """Put each layer that PEFT has wrapped back in its wrapper's place, until `undo` closes."""
    for name, child in list(module.named_children()):
        layer = child
        while wrapped := [inner for key, inner in layer.named_children() if key in _WRAPPED_LAYERS]:
            layer = wrapped[0]
        if layer is child:
            _take_off_adapter(child, undo)
        else:
            undo.callback(setattr, module, name, child)
            setattr(module, name, layer)


def _quantised_layers(model: nn.Module) -> dict[str, Any]:
    from bitsandbytes.nn import Linear4bit

    return {name: module for name, module in model.named_modules() if isinstance(module, Linear4bit)}
