"""The memory that Trainer's optimizers take."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from genexp.planning.skeleton import Weight, size_of

DEFAULT = "adamw_torch_fused"


class _Kind(NamedTuple):
    states: int
    """How many values it keeps for each parameter."""
    bytes_per_value: float | None = None
    """None if they have the parameter's own type."""
    temporary_copies: int = 0
    """How many more tensors like the parameters exist while it steps."""


_KINDS = {
    "adamw_torch_fused": _Kind(2),
    "adamw_torch": _Kind(2, temporary_copies=1),
    "sgd": _Kind(0),
    **dict.fromkeys(("adagrad", "rmsprop"), _Kind(1, temporary_copies=1)),
    "adamw_torch_4bit": _Kind(2, 0.5),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit"), _Kind(2, 1)),
    "paged_adamw_32bit": _Kind(2, 4),
    **dict.fromkeys(("lion_8bit", "paged_lion_8bit", "rmsprop_bnb_8bit"), _Kind(1, 1)),
    **dict.fromkeys(("lion_32bit", "paged_lion_32bit", "rmsprop_bnb", "rmsprop_bnb_32bit"), _Kind(1, 4)),
    **dict.fromkeys(("ademamix_8bit", "paged_ademamix_8bit"), _Kind(3, 1)),
    **dict.fromkeys(("ademamix", "paged_ademamix_32bit"), _Kind(3, 4)),
}
KNOWN = {*_KINDS, "adafactor"}


class OptimizerMemory(NamedTuple):
    state: float
    temporary: float
    """What it takes besides its state while it steps."""


def optimizer_memory(name: str, weights: Sequence[Weight]) -> OptimizerMemory:
    """Return the bytes that one of the `KNOWN` optimizers needs to train these weights, before any sharding."""
    if name == "adafactor":
        # It steps one weight at a time, and holds two float32 tensors of that weight's size.
        largest = max(weight.count for weight in weights)
        return OptimizerMemory(4 * sum(map(_factored_count, weights)), 2 * 4 * largest)
    kind = _KINDS[name]
    state = 0.0
    for weight in weights:
        bytes_per_value = kind.bytes_per_value or weight.dtype.itemsize
        if weight.is_embedding and kind.bytes_per_value == 1 and "torch" not in name:
            bytes_per_value = 4  # Trainer has bitsandbytes keep the embeddings' state in float32.
        state += kind.states * weight.count * bytes_per_value
    return OptimizerMemory(state, kind.temporary_copies * size_of(weights))


def _factored_count(weight: Weight) -> int:
    """Return how many values Adafactor keeps: for a matrix, one for each row and one for each column."""
    if len(weight.shape) < 2:
        return weight.count
    return math.prod(weight.shape[:-2]) * sum(weight.shape[-2:])
