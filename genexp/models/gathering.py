"""Making an FSDP model's weights available for evaluation: all-gathered once, or one layer at a time.

FSDP's own forward hooks are switched off meanwhile. They keep a record of forward passes to plan the next
backward pass, and ranks that evaluate different amounts would plan different collectives.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from genexp.core import ranks
from genexp.core.errors import GenexpError
from genexp.core.requests import EvalWeights
from genexp.models.lockstep import fsdp_units, gathering_in_lockstep, reshard
from genexp.models.memory import free_bytes

Held = Literal["whole", "gathered", "sharded"]
"""The weights were never sharded; or are gathered for the whole evaluation; or are gathered a layer at a time."""

# `auto` leaves the rest of the free memory to activations and the KV cache.
_SHARE_OF_FREE_MEMORY = 0.5


def is_sharded(model: nn.Module) -> bool:
    return all(isinstance(parameter, DTensor) for parameter in model.parameters())


def compute_device(model: nn.Module) -> torch.device:
    """Return the device on which the model computes. With CPU offload, its shards are stored elsewhere."""
    parameter = next(model.parameters())
    if isinstance(parameter, DTensor) and parameter.device_mesh.device_type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return parameter.device


def gathers_weights(mode: EvalWeights, model_bytes: int, free: int) -> bool:
    """Return whether an evaluation gathers the whole model on each rank, or else leaves it sharded.

    `model_bytes` is the model's size in the type that it computes in. `free` is the least memory that any rank has
    left beside its training state.
    """
    if mode != "auto":
        return mode == "gathered"
    return model_bytes <= _SHARE_OF_FREE_MEMORY * free


def gathered_bytes(model: nn.Module, dtype: torch.dtype | None) -> int:
    """Return the size of the whole model, with its weights cast to `dtype` if there is one."""
    return sum(parameter.numel() * (dtype or parameter.dtype).itemsize for parameter in model.parameters())


@contextmanager
def hold_weights(model: nn.Module, mode: EvalWeights, dtype: torch.dtype | None = None) -> Iterator[Held]:
    """Make the model callable by each rank at its own pace, and yield how its weights are held.

    All ranks must enter and leave this together. `dtype` is the type that the weights will be cast to, which
    `auto` needs to know whether they fit.
    """
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise GenexpError("FSDP1 is not supported. Use FSDP2 (`fsdp_config={'version': 2}`).")
    units = fsdp_units(model)
    if not units:
        yield "whole"
        return
    reshard(model)
    gathers = ranks.minimum(gathers_weights(mode, gathered_bytes(model, dtype), free_bytes(compute_device(model))))
    stacks = [] if gathers else _stacks_of_layers(model)
    streamed = {unit for stack in stacks for layer in stack for unit in fsdp_units(layer)}
    with ExitStack() as cleanup:
        cleanup.callback(reshard, model)
        for unit in units:
            cleanup.enter_context(_fsdp_hooks_off(unit))
            if unit not in streamed:
                unit.unshard()
        if stacks:
            cleanup.enter_context(gathering_in_lockstep(stacks))
        yield "gathered" if gathers else "sharded"


def layers_gathered_in_turn(model: nn.Module) -> list[nn.Module]:
    """Return the repeated layers that are FSDP units. Everything else, such as the output head, stays gathered."""
    return list(dict.fromkeys(layer for stack in _stacks_of_layers(model) for layer in stack))


def _stacks_of_layers(module: nn.Module) -> list[list[nn.Module]]:
    """Return the layers that are gathered in turn, grouped by the ModuleList that holds them."""
    stacks: list[list[nn.Module]] = []
    layers: list[nn.Module] = []
    for child in module.children():
        if isinstance(module, nn.ModuleList) and isinstance(child, FSDPModule):
            layers.append(child)
        else:
            stacks += _stacks_of_layers(child)
    return [layers, *stacks] if layers else stacks


@contextmanager
def _fsdp_hooks_off(unit: nn.Module) -> Iterator[None]:
    tables = (unit._forward_pre_hooks, unit._forward_hooks)
    before = [dict(table) for table in tables]
    for table in tables:
        for key, hook in list(table.items()):
            if getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
                del table[key]
    # Trainer wraps `generate` on the instance so that it runs the same hooks.
    wrapped_generate = vars(unit).pop("generate", None) if hasattr(type(unit), "generate") else None
    try:
        yield
    finally:
        for table, hooks in zip(tables, before, strict=True):
            table.clear()
            table.update(hooks)
        if wrapped_generate is not None:
            vars(unit)["generate"] = wrapped_generate
