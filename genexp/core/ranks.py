"""The few collectives genexp uses. Each also works in a single process, with no process group."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def all_gather(value: T) -> list[T]:
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def gather_on_first(value: T) -> list[T]:
    """Return every rank's value on rank 0, and an empty list elsewhere."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size() if rank() == 0 else []
    dist.gather_object(value, values or None, dst=0)
    return values


def from_first(value: T) -> T:
    """Broadcast rank 0's value, and return it on every rank."""
    values = [value]
    if world_size() > 1:
        dist.broadcast_object_list(values, src=0)
    return values[0]


def minimum(value: int) -> int:
    if world_size() == 1:
        return value
    tensor = torch.tensor([value], device=_device())
    dist.all_reduce(tensor, op=dist.ReduceOp.MIN)
    return int(tensor)


def any_of(*flags: bool) -> list[bool]:
    """Return, for each flag, whether it is set on any rank."""
    if world_size() == 1:
        return list(flags)
    tensor = torch.tensor(flags, dtype=torch.long, device=_device())
    dist.all_reduce(tensor, op=dist.ReduceOp.MAX)
    return list(map(bool, tensor.tolist()))


def _device() -> str:
    return "cpu" if "gloo" in dist.get_backend_config() else "cuda"


def barrier() -> None:
    minimum(0)
