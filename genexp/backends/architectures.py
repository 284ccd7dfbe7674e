"""Which shortcuts are known to be right for a model. Every architecture named here is tested against transformers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from genexp.core.requests import Generate
from genexp.core.wrappers import base_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

PACKED_ARCHITECTURES = frozenset(
    {
        "cohere",
        "gemma",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "gpt_neox",
        "granite",
        "llama",
        "mistral",
        "mixtral",
        "olmo2",
        "phi",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "smollm3",
        "starcoder2",
    }
)
# These don't run packed, but their `generate` gives the same tokens with and without left padding.
LEFT_PADDED_ARCHITECTURES = PACKED_ARCHITECTURES | {"bloom", "falcon", "gpt_neo", "gptj", "mpt", "opt"}

# Generation settings that genexp sets itself, or that leave the choice of token alone.
_OVERRIDDEN = frozenset(
    "bos_token_id eos_token_id pad_token_id decoder_start_token_id max_length max_new_tokens do_sample temperature "
    "top_k top_p min_p typical_p num_beams num_return_sequences length_penalty early_stopping use_cache "
    "cache_implementation output_attentions output_hidden_states output_scores return_dict_in_generate "
    "transformers_version".split()
)
_NEUTRAL = {"repetition_penalty": 1.0, "encoder_repetition_penalty": 1.0, "guidance_scale": 1.0}
_PROCESSOR_OPTIONS = ("min_new_tokens", "repetition_penalty", "no_repeat_ngram_size")


def why_not_packed(model: PreTrainedModel) -> str | None:
    """None where the packed path computes just what the model's own forward pass does."""
    base = base_of(model)
    config = base.config
    if config.model_type not in PACKED_ARCHITECTURES:
        return f"{config.model_type} has no packed path"
    if not _is_stock(base) or base._forward_hooks or base._forward_pre_hooks:
        return "the model is customised"
    if base is not model and any(each.peft_type != "LORA" for each in model.peft_config.values()):
        return "the adapter is not LoRA"
    if depends_on_batch_length(config):
        return "its positions depend on the sequence length"
    if any(getattr(config, name, False) for name in ("add_cross_attention", "use_bidirectional_attention")):
        return "its attention is not purely causal"
    return None


def why_not_tiled(model: PreTrainedModel) -> str | None:
    """None where the output head is its weight and bias alone, and so can be applied a part at a time."""
    head = base_of(model).get_output_embeddings()
    plain = type(head).forward is torch.nn.Linear.forward and not (head._forward_hooks or head._forward_pre_hooks)
    return None if plain and "forward" not in vars(head) else "the output head is adapted or customised"


def logits_processors(model: PreTrainedModel, options: Generate) -> list[str]:
    """The settings, ours or the model's, that alter logits before a token is chosen."""
    configured = getattr(base_of(model), "generation_config", None)
    settings = configured.to_diff_dict() if configured is not None else {}
    settings |= {name: getattr(options, name) for name in _PROCESSOR_OPTIONS if getattr(options, name) is not None}
    return [name for name, value in settings.items() if _alters_logits(name, value)]


def pads_safely(model: PreTrainedModel) -> bool:
    """Whether prompts of different lengths may share a `generate` batch."""
    config = base_of(model).config
    if getattr(config, "is_encoder_decoder", False):
        return True
    text = config.get_text_config()
    return text.model_type in LEFT_PADDED_ARCHITECTURES and not depends_on_batch_length(text)


def depends_on_batch_length(config: PreTrainedConfig) -> bool:
    """Dynamic and long RoPE pick their frequencies from the longest sequence in the batch."""
    rope = str(getattr(config.get_text_config(), "rope_parameters", ""))
    return "dynamic" in rope or "longrope" in rope


def finish_logits(config: PreTrainedConfig, logits: torch.Tensor) -> torch.Tensor:
    """What these architectures do to their logits after the output head."""
    if config.model_type == "cohere":
        logits = logits.mul_(config.logit_scale)
    elif config.model_type == "granite":
        logits = logits.div_(config.logits_scaling)
    elif config.model_type in ("gemma2", "gemma3_text") and (cap := config.final_logit_softcapping):
        logits = logits.div_(cap).tanh_().mul_(cap)
    return logits


def _alters_logits(name: str, value: Any) -> bool:
    if name in _OVERRIDDEN or name.startswith("_") or value is None:
        return False
    return name.endswith("_id") or (bool(value) and value != _NEUTRAL.get(name))  # 0 is a token's id too


def _is_stock(model: PreTrainedModel) -> bool:
    """A transformers class, or FSDP's subclass of one, whose forward pass nobody replaced."""
    own = next(cls for cls in type(model).__mro__ if not cls.__module__.startswith("torch.distributed"))
    # accelerate wraps `forward` on the instance, only to autocast it.
    patched = "forward" in vars(model) and "_original_forward" not in vars(model)
    return own.__module__.startswith("transformers.models.") and not patched
