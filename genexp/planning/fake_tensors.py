"""Running torch code on tensors that have shapes and no values, and counting the memory that they would take.

This is the one module that uses torch's private fake tensors and dispatch modes.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

_FAKE_MODE = FakeTensorMode(allow_non_fake_inputs=True)
# Token ids, labels and padding masks steer the program, so they are really computed, up to this many elements.
_MOST_REAL_ELEMENTS = 1 << 23
_real_attention = F.scaled_dot_product_attention


def fake_like(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return a fake tensor of the same shape. It claims to be on the CPU, since autocast ignores the meta device."""
    with _FAKE_MODE:
        return torch.empty(tensor.shape, dtype=dtype or tensor.dtype)


@dataclass
class Span:
    """A stretch of a forward or backward pass. Its sizes are in bytes, above what was allocated at its start."""

    layer: torch.nn.Module | None = None
    """None for the work outside the repeated layers, such as the embeddings and the loss."""
    is_backward: bool = False
    growth: int = 0
    """What is still allocated at its end. It is negative if more was freed."""
    peak: int = 0
    gradients: int = 0
    """The weights' gradients that it finished. `growth` and `peak` leave them out."""
    peak_with_gradients: int = 0


class MemoryCounter(TorchDispatchMode):
    """Within this context, every tensor that is allocated or freed is counted in the last of the `spans`."""

    def __init__(self) -> None:
        super().__init__()
        self.spans = [Span()]
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = _tensors_in((args, kwargs))
        result = _run(operator, args, kwargs or {}, any(isinstance(tensor, FakeTensor) for tensor in inputs))
        if not (operator.is_view or operator._schema.is_mutable):
            input_storages = [tensor.untyped_storage() for tensor in inputs]
            for tensor in _tensors_in(result):
                storage = tensor.untyped_storage()
                if storage not in self._storages and storage not in input_storages:
                    self._count(storage)
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        self._storages.add(storage)
        weakref.finalize(storage, self._free, storage.nbytes())
        span = self.spans[-1]
        span.growth += storage.nbytes()
        span.peak = max(span.peak, span.growth)
        span.peak_with_gradients = max(span.peak_with_gradients, span.growth + span.gradients)

    def _free(self, size: int) -> None:
        self.spans[-1].growth -= size


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _run(operator: Callable[..., Any], args: Any, kwargs: dict[str, Any], has_fake_input: bool) -> Any:
    """Return the operator's result. It is real if its inputs are real and it is small, and otherwise fake."""
    if has_fake_input:
        if operator is aten._local_scalar_dense.default:
            return torch.zeros((), dtype=args[0].dtype).item()
        if operator is aten._grouped_mm.default:
            return _grouped_product(*args[:3], **kwargs)
        if operator in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default):
            args = (args[0], _masks_as_indices(args[1]), *args[2:])
        with _FAKE_MODE:
            return operator(*args, **kwargs)
    if getattr(operator, "is_view", False) or operator._schema.is_mutable:  # type: ignore[attr-defined]
        return operator(*args, **kwargs)
    try:
        with _FAKE_MODE:
            result = operator(*args, **kwargs)
    except (DataDependentOutputException, DynamicOutputShapeException):
        return operator(*args, **kwargs)
    is_small = all(tensor.numel() <= _MOST_REAL_ELEMENTS for tensor in _tensors_in(result))
    return operator(*args, **kwargs) if is_small else result


def _masks_as_indices(indices: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Turn real boolean masks into positions, from which the shape of the result follows."""
    converted: list[torch.Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool and not isinstance(index, FakeTensor):
            converted += index.nonzero(as_tuple=True)
        else:
            converted.append(index)
    return converted


def _grouped_product(left: torch.Tensor, right: torch.Tensor, offs: torch.Tensor, **_: Any) -> torch.Tensor:
    """The experts' matrix product. torch's own fake version takes only bfloat16."""
    groups = (len(offs),) if right.dim() == 2 else ()  # Two matrices give a product for each expert.
    return left.new_empty(*groups, left.shape[0], right.shape[-1])


def attention_as_on_a_gpu(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: torch.Tensor | None = None, **options: Any
) -> torch.Tensor:
    """A stand-in for `scaled_dot_product_attention` that keeps the attention scores only where a GPU would."""
    if options.get("enable_gqa") and query.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
        with sdpa_kernel(SDPBackend.MATH):  # No fused CUDA kernel takes grouped queries in float32.
            return _real_attention(query, key, value, attn_mask, **options)
    # The CPU's fused kernel refuses dropout, a trained mask and narrower values. A GPU's takes them all.
    options["dropout_p"] = 0.0
    mask = None if attn_mask is None else attn_mask.detach()
    width = value.shape[-1]
    if width < query.shape[-1]:
        value = F.pad(value, (0, query.shape[-1] - width))
    return _real_attention(query, key, value, mask, **options)[..., :width]
