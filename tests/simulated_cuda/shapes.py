"""An operator's results without their values, for dry runs and for graph capture."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from tests.simulated_cuda.trees import mapped, tensors_in

_SMALL = 4096


class Plan(NamedTuple):
    """A call on meta tensors."""

    arguments: dict[str, Any]
    result: Any
    needs_values: bool
    """Even in a dry run: integers and masks steer the program, and so do tests of a few numbers."""


_plans: dict[Hashable, Plan | None] = {}


def plan_for(name: str, compute: Callable[..., Any], arguments: dict[str, Any], written: list[str]) -> Plan | None:
    """None if the results' shapes depend on values, or if the call is wrong."""
    key = compute, tuple(arguments), _outline(list(arguments.values()))
    if key not in _plans:
        meta = mapped(_meta, arguments) | ({"device": "meta"} if "device" in arguments else {})
        try:
            result = compute(**meta)
        except Exception:
            _plans[key] = None
        else:
            makes_floats = any(each.is_floating_point() for each in tensors_in([result, *map(meta.get, written)]))
            reads_few = all(each.numel() <= _SMALL for each in tensors_in(meta) if each.is_floating_point())
            _plans[key] = Plan(meta, result, reads_few and (name == "copy_" or not makes_floats))
    return _plans[key]


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _outline(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_outline, value)) if isinstance(value, list | tuple) else (type(value), value)
