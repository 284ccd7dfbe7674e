"""Running a transformers model on many sequences packed into one row, with no padding.

Only attention mixes positions, so the model's own layers run unchanged and attention is supplied from here, through
transformers' attention interface. That lets sequences share a prefix's keys and values instead of recomputing them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface
from transformers.activations import NewGELUActivation

from genexp.core import heartbeat
from genexp.core.wrappers import replaced
from genexp.models import onednn
from genexp.models.architectures import LogitsTransform, text_decoder
from genexp.models.attention import AttentionSpec, Step
from genexp.models.patched_forward import has_instance_forward, replace_forward

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_IMPLEMENTATION = "genexp_packed"


class _CacheSizeStep:
    """A step of one token that adds up the sizes of its keys and values."""

    def __init__(self, device: torch.device) -> None:
        self.ids = self.positions = torch.zeros(1, dtype=torch.long, device=device)
        self.bytes = 0

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spec: AttentionSpec) -> torch.Tensor:
        self.bytes += key.nbytes + value.nbytes
        return query.new_zeros(*query.shape[:2], value.shape[2])


class PackedModel:
    """A model's decoder and output head, called separately. It works only inside `packed_attention`."""

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        self._decoder = text_decoder(model)
        self._head = model.get_output_embeddings()
        self.device = device
        self.config = self._decoder.config
        self.dtype: torch.dtype = model.get_input_embeddings().weight.dtype
        self._transform_logits = LogitsTransform.of(self.config)

    def measure_cache(self) -> int:
        """Return the bytes of keys and values that one token takes in all layers.

        One token runs through the model for this. Configs have many ways to give the sizes, and layers may differ.
        """
        step = _CacheSizeStep(self.device)
        self.hidden(step)
        return step.bytes

    def hidden(self, step: Step) -> torch.Tensor:
        """Return the last hidden state of each of the step's tokens."""
        output = self._decoder(
            input_ids=step.ids[None], position_ids=step.positions[None], use_cache=False, packed_step=step
        )
        heartbeat.beat()
        return output.last_hidden_state[0]

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._transform_logits(self._head(hidden))

    def logit_tiles(self, hidden: torch.Tensor, indices: torch.Tensor, width: int) -> Iterator[torch.Tensor]:
        """Yield the logits of `hidden[indices]`, `width` vocabulary entries at a time.

        This needs an output head that `architectures.why_not_tiled` accepts.
        """
        head, hidden = self._head, hidden[indices]
        for start in range(0, head.out_features, width):
            tile = slice(start, start + width)
            yield self._transform_logits(
                onednn.linear(hidden, head.weight[tile], None if head.bias is None else head.bias[tile])
            )


@contextmanager
def packed_attention(model: PreTrainedModel, device: torch.device) -> Iterator[PackedModel]:
    """Within this context, the model's layers leave attention to the `Step` that `PackedModel.hidden` is given."""
    decoder = text_decoder(model)
    implementation = decoder.config._attn_implementation
    with ExitStack() as stack:
        stack.callback(setattr, decoder.config, "_attn_implementation", implementation)
        decoder.config._attn_implementation = _IMPLEMENTATION
        if device.type == "cuda":  # cuDNN's kernel makes a plan for each new shape, and here few shapes recur
            kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
            stack.enter_context(sdpa_kernel(kernels))
        for module in decoder.modules():
            # GPT-2 spells this GELU out in eight passes over memory; torch has the same function as one.
            if type(module) is NewGELUActivation and not has_instance_forward(module):
                stack.enter_context(replace_forward(module, torch.nn.GELU(approximate="tanh").forward))
            # Llama 4 takes a token's place in the row for its position, so `_attention` scales its queries instead.
            if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
                stack.enter_context(replaced(module, attn_temperature_tuning=False, tunes_temperature=True))
        yield PackedModel(model, device)


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    packed_step: Step,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_ids: object = None,
    **other_arguments: object,
) -> tuple[torch.Tensor, None]:
    """The function that transformers calls in every attention layer. It hands the work to `packed_step`."""
    if attention_mask is not None or any(map(torch.is_tensor, other_arguments.values())):
        raise NotImplementedError("the layer asks for more than packed attention gives")
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    if getattr(module, "tunes_temperature", False):
        temperature = ((packed_step.positions.float() + 1) / module.floor_scale).floor().log1p() * module.attn_scale + 1
        query = (query * temperature[:, None, None]).to(value.dtype)
    chunk = getattr(getattr(module, "config", None), "attention_chunk_size", None)
    layer_types = getattr(module.config, "layer_types", None) if chunk else None
    if not layer_types or layer_types[module.layer_idx] != "chunked_attention":
        chunk = None
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    spec = AttentionSpec(module.layer_idx, scale, sliding_window, chunk, softcap, s_aux)
    return packed_step.attend(query, key, value, spec)[None].contiguous(), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
