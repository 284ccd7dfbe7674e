"""Making an FSDP model's weights available for evaluation: all-gathered once, or one layer at a time.

FSDP's own forward hooks are switched off meanwhile. They keep a record of forward passes to plan the next
backward pass, and ranks that evaluate different amounts would plan different collectives.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from genexp.core import ranks
from genexp.core.errors import GenexpError
from genexp.core.requests import EvalWeights
from genexp.models.memory import free_bytes, is_out_of_memory

Held = Literal["whole", "gathered", "sharded"]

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


def reshard(model: nn.Module) -> None:
    """Free all gathered weights, so that this rank holds only its shards."""
    for unit in _fsdp_units(model):
        unit.reshard()


@contextmanager
def hold_weights(model: nn.Module, mode: EvalWeights, dtype: torch.dtype | None = None) -> Iterator[Held]:
    """Make the model callable by each rank at its own pace, and yield how its weights are held.

    All ranks must enter and leave this together. `dtype` is the type that the weights will be cast to, which
    `auto` needs to know whether they fit.
    """
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise GenexpError("FSDP1 is not supported. Use FSDP2 (`fsdp_config={'version': 2}`).")
    units = _fsdp_units(model)
    if not units:
        yield "whole"
        return
    reshard(model)
    held = _choose_mode(model, dtype) if mode == "auto" else mode
    blocks = layers_gathered_in_turn(model) if held == "sharded" else []
    streamed = {unit for block in blocks for unit in _fsdp_units(block)}
    with ExitStack() as cleanup:
        cleanup.callback(reshard, model)
        for unit in units:
            cleanup.enter_context(_fsdp_hooks_off(unit))
            if unit not in streamed:
                unit.unshard()
        if blocks:
            cleanup.enter_context(_gathering_in_lockstep(blocks))
        yield held


def _fsdp_units(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def _choose_mode(model: nn.Module, dtype: torch.dtype | None) -> Literal["gathered", "sharded"]:
    """Return "gathered" if the whole model fits on every rank, and "sharded" otherwise."""
    needed = sum(parameter.numel() * (dtype or parameter.dtype).itemsize for parameter in model.parameters())
    fits = needed <= _SHARE_OF_FREE_MEMORY * free_bytes(compute_device(model))
    return "gathered" if ranks.minimum(fits) else "sharded"


def layers_gathered_in_turn(module: nn.Module) -> list[nn.Module]:
    """Return the repeated layers that are FSDP units. Everything else, such as the output head, stays gathered."""
    blocks: list[nn.Module] = []
    for child in module.children():
        is_block = isinstance(module, nn.ModuleList) and isinstance(child, FSDPModule)
        if is_block:
            blocks.append(child)
        else:
            blocks += layers_gathered_in_turn(child)
    return list(dict.fromkeys(blocks))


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


@contextmanager
def _gathering_in_lockstep(blocks: list[nn.Module]) -> Iterator[None]:
    """Gather one block at a time, whenever any rank needs it.

    Each rank names the block it wants, and all gather the earliest one named. A rank that wants a later block, or
    has finished, takes part and drops the weights again. So ranks may run any number of passes, through any blocks.
    """
    positions = {block: position for position, block in enumerate(blocks)}
    finished = len(blocks)

    def all_gather_until(wanted: int) -> None:
        while True:
            position = ranks.minimum(wanted)
            if position == finished:
                return
            _all_gather(blocks[position])
            if position == wanted:
                return
            reshard(blocks[position])

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(lambda block, _: all_gather_until(positions[block])))
            hooks.enter_context(block.register_forward_hook(lambda block, *_: reshard(block), always_call=True))
        yield
    all_gather_until(finished)


def _all_gather(block: nn.Module) -> None:
    try:
        for unit in _fsdp_units(block):
            unit.unshard()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        # The other ranks are already inside the all-gather, so this can't be retried with a smaller batch.
        raise GenexpError(
            f"out of memory while gathering a layer. Give the evaluator a small `batch_size`. ({error})"
        ) from error
