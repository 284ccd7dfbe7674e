"""Less memory for a training step: what is cheap to compute again is not kept for the backward pass.

Unlike checkpointing whole layers, this repeats no matrix product, and the gradients are the same bit for bit.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from genexp.models.patched_forward import has_instance_forward, replace_forward

_GATED_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}
_again = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


@contextmanager
def checkpointing_cheap_operations(decoder: torch.nn.Module) -> Iterator[None]:
    """For a tested architecture with no random draws."""
    with ExitStack() as stack:
        for module in decoder.modules():
            if not has_instance_forward(module) and (forward := _lean_forward(module)):
                stack.enter_context(replace_forward(module, forward))
        yield


def _lean_forward(module: Any) -> Callable[..., torch.Tensor] | None:
    if not type(module).__module__.startswith("transformers.models."):
        return None
    if type(module).__name__.endswith("RMSNorm") and any(each.requires_grad for each in module.parameters()):
        return functools.partial(_again, module.forward)
    # An adapter's last saved tensor comes after the base product, which would then run twice.
    if dict(module.named_children()).keys() == _GATED_PARTS and type(module.down_proj) is torch.nn.Linear:
        return functools.partial(_gated, module)
    return None


def _gated(mlp: Any, hidden: torch.Tensor) -> torch.Tensor:
    # torch stops recomputing once it has the product's inputs, so the product itself runs only once.
    return _again(lambda gate, up: mlp.down_proj(mlp.act_fn(gate) * up), mlp.gate_proj(hidden), mlp.up_proj(hidden))
