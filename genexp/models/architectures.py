"""Which models can run packed, which can be padded, and how their logits are finished.

Every architecture in the packed and left-padded lists is tested against plain transformers.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch

from genexp.core.wrappers import base_of
from genexp.models.patched_forward import has_autocast_wrapper, has_instance_forward

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

PACKED_ARCHITECTURES = frozenset(
    {
        "cohere",
        "deepseek_v3",
        "gemma",
        "gemma2",
        "gemma3_text",
        "glm4",
        "glm4_moe",
        "gpt2",
        "gpt_neox",
        "gpt_oss",
        "granite",
        "llama",
        "llama4_text",
        "mistral",
        "mixtral",
        "olmo2",
        "olmo3",
        "phi",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "smollm3",
        "starcoder2",
    }
)
# These don't run packed, but they give the same results with and without padding.
LEFT_PADDED_ARCHITECTURES = PACKED_ARCHITECTURES | {"bloom", "falcon", "gpt_neo", "gptj", "mpt", "opt", "qwen3_5_text"}
# A short row changes these models for good, so they are never probed: BigBird drops its sparse attention, and
# Reformer fixes its number of buckets.
CHANGED_BY_A_PROBE = frozenset({"big_bird", "bigbird_pegasus", "reformer"})

_ARCHITECTURES_THAT_READ = {
    "logit_scale": {"cohere"},
    "logits_scaling": {"granite"},
    "final_logit_softcapping": {"gemma2", "gemma3_text"},
}
_TOP_K_NAMES = ("index_topk", "indexer_budget", "keep_window_size")
_SHARDING_MODULES = ("torch.distributed.fsdp", "genexp.models.fsdp")

UNPROVEN = "it has not been tested packed"
"""The one answer of `why_not_packed` that a probe at run time can overrule."""


def why_not_packed(model: PreTrainedModel) -> str | None:
    """Return why the packed forward pass may differ from the model's own, or None if it is known to be the same."""
    base = base_of(model)
    config = base.config.get_text_config()
    known_not_to_pack = (LEFT_PADDED_ARCHITECTURES - PACKED_ARCHITECTURES) | CHANGED_BY_A_PROBE
    if config.model_type in known_not_to_pack or getattr(base.config, "is_encoder_decoder", False):
        return f"{config.model_type} has no packed path"
    if customisation := why_not_stock(model):
        return customisation
    if depends_on_batch_length(config):
        return "its positions depend on the sequence length"
    if not _is_purely_causal(config):
        return "its attention is not purely causal"
    if getattr(config, "is_heterogeneous", False):  # Its layers have settings of their own.
        return "some of its attention layers are copies" if _has_copied_attention(base, config) else UNPROVEN
    has_windows = "sliding_attention" in (getattr(config, "layer_types", None) or ())
    if has_windows and getattr(config, "sliding_window", None) and not getattr(config, "use_sliding_window", True):
        return "its masks have a window that its layers don't"
    if _has_copied_attention(base, config):
        return "some of its attention layers are copies"
    return None if base.config.model_type in PACKED_ARCHITECTURES else UNPROVEN


def why_not_stock(model: PreTrainedModel) -> str | None:
    """Return how the model was customised, or None if it runs transformers' own forward pass, LoRA allowed."""
    base = base_of(model)
    hooks = (*base._forward_hooks.values(), *base._forward_pre_hooks.values())
    if not _is_stock(base) or not all(getattr(hook, "__module__", "").startswith(_SHARDING_MODULES) for hook in hooks):
        return "the model is customised"
    if base is not model and any(adapter.peft_type != "LORA" for adapter in model.peft_config.values()):
        return "the adapter is not LoRA"
    return None


def text_decoder(model: PreTrainedModel) -> PreTrainedModel:
    """Return the module that turns tokens into the output head's input, also within a vision-language model."""
    inner = getattr(model.base_model, "language_model", model.base_model)
    return inner.model if hasattr(inner, "lm_head") else inner


def why_not_tiled(model: PreTrainedModel) -> str | None:
    """Return why the logits can't be computed a tile at a time, or None if the output head is a plain linear layer."""
    head = base_of(model).get_output_embeddings()
    if head is None:
        return "the model predicts no tokens"
    plain = type(head).forward is torch.nn.Linear.forward and not (head._forward_hooks or head._forward_pre_hooks)
    return None if plain and not has_instance_forward(head) else "the output head is adapted or customised"


def pads_safely(model: PreTrainedModel) -> bool:
    """Whether the tests have shown that padding changes nothing. Any other model has to show it at run time."""
    if getattr(base_of(model).config, "is_encoder_decoder", False) or why_not_stock(model):
        return False
    config = base_of(model).config.get_text_config()
    if config.model_type not in LEFT_PADDED_ARCHITECTURES:
        return False
    return _is_purely_causal(config) and not depends_on_batch_length(config)


def depends_on_batch_length(config: PreTrainedConfig) -> bool:
    """Dynamic and long RoPE pick their frequencies from the longest sequence in the batch."""
    rope = str(getattr(config.get_text_config(), "rope_parameters", ""))
    return "dynamic" in rope or "longrope" in rope


def selects_keys(config: PreTrainedConfig, width: int) -> bool:
    """Whether attention keeps only its top k keys in a batch this wide.

    Which of two tied keys it keeps depends on the width. Such ties are too rare for a probe to be sure to meet one.
    """
    limits = (getattr(config.get_text_config(), name, None) for name in _TOP_K_NAMES)
    return any(limit and limit < width for limit in limits)


class LogitsTransform(NamedTuple):
    """What an architecture does to its logits after the output head."""

    scale: float = 1
    softcap: float | None = None

    @classmethod
    def of(cls, config: PreTrainedConfig) -> LogitsTransform:
        def read(name: str) -> float | None:
            # A config may carry keys that its architecture ignores. An unknown one is checked at run time.
            applies = (
                config.model_type in _ARCHITECTURES_THAT_READ[name] or config.model_type not in PACKED_ARCHITECTURES
            )
            return getattr(config, name, None) if applies else None

        scale = read("logit_scale") or 1 / (read("logits_scaling") or 1)
        return cls(scale, read("final_logit_softcapping"))

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        """Scale and soft-cap the logits in place."""
        if self.scale != 1:
            logits = logits.mul_(self.scale)
        if self.softcap:
            logits = logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits


def _is_purely_causal(config: PreTrainedConfig) -> bool:
    is_bidirectional = any(
        getattr(config, name, False) for name in ("add_cross_attention", "use_bidirectional_attention")
    )
    return not is_bidirectional and getattr(config, "is_causal", True)


def _has_copied_attention(model: PreTrainedModel, config: PreTrainedConfig) -> bool:
    """Whether some layer has a config of its own, as peft's copies do. Switching to packed attention would miss it."""
    distinct_configs = set()
    for module in model.modules():
        is_layer_or_model = hasattr(module, "layer_idx") or hasattr(module, "main_input_name")
        if is_layer_or_model and type(getattr(module, "config", None)) is type(config):
            distinct_configs.add(id(module.config))
    return len(distinct_configs) > 1


def _is_stock(model: PreTrainedModel) -> bool:
    """Whether the model is of a transformers class, or FSDP's subclass of one, and nobody replaced its `forward`."""
    model_class = next(cls for cls in type(model).__mro__ if not cls.__module__.startswith("torch.distributed"))
    # accelerate wraps `forward` on the instance, only to autocast it.
    patched = has_instance_forward(model) and not has_autocast_wrapper(model)
    return model_class.__module__.startswith("transformers.models.") and not patched
