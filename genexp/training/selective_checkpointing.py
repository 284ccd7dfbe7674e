"""Selective activation checkpointing: norms and MLP activations are recomputed in the backward pass, not kept.

Unlike checkpointing whole layers, this repeats no matrix product, and the gradients are the same bit for bit.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from genexp.models.patched_forward import has_instance_forward, replace_forward

_GATED_MLP_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}
_checkpoint = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


@contextmanager
def checkpointing_cheap_operations(decoder: torch.nn.Module) -> Iterator[None]:
    """Checkpoint the decoder's norms and gated MLPs within this context.

    The architecture must be a tested one, with no dropout or other randomness: the random state is not restored.
    """
    with ExitStack() as stack:
        for module in decoder.modules():
            if has_instance_forward(module):
                continue
            forward = _checkpointed_forward(module)
            if forward:
                stack.enter_context(replace_forward(module, forward))
        yield


def _checkpointed_forward(module: Any) -> Callable[..., torch.Tensor] | None:
    """Return a checkpointed `forward` for a trained RMSNorm or a gated MLP, and None for any other module."""
    if not type(module).__module__.startswith("transformers.models."):
        return None
    if type(module).__name__.endswith("RMSNorm") and any(parameter.requires_grad for parameter in module.parameters()):
        return functools.partial(_checkpoint, module.forward)
    # A `down_proj` with an adapter is left alone: recomputing what the adapter saves would repeat the base product.
    if dict(module.named_children()).keys() == _GATED_MLP_PARTS and type(module.down_proj) is torch.nn.Linear:
        return functools.partial(_gated_mlp_forward, module)
    return None


def _gated_mlp_forward(mlp: Any, hidden: torch.Tensor) -> torch.Tensor:
    # torch stops recomputing once it has the product's inputs, so the product itself runs only once.
    return _checkpoint(
        lambda gate, up: mlp.down_proj(mlp.act_fn(gate) * up), mlp.gate_proj(hidden), mlp.up_proj(hidden)
    )
