"""A training batch with its rows end to end, and how they attend.

A CPU takes one row at a time, which wastes no arithmetic. A GPU pays for every launch, so it takes all rows in one
call: to FlashAttention's variable-length kernel where that applies, and otherwise padded for the attention alone.
"""

import functools
import inspect
import itertools
import logging
from collections.abc import Callable
from typing import Any, cast

import torch

from genexp.core.errors import describe
from genexp.models.attention import AttentionSpec, attend_rows

log = logging.getLogger(__name__)

_KERNEL_TOLERANCE = 0.03
_KERNEL_MAX_HEAD_SIZE = 256


class PackedBatch:
    """An attention `Step` for a training batch. Queries, keys and values have the shape (tokens, heads, head size)."""

    def __init__(self, ids: torch.Tensor, mask: torch.Tensor, has_kernel: bool) -> None:
        """`ids` and `mask` have the shape (rows, length). `has_kernel` is the answer of `varlen_kernel_works`."""
        self.ids = ids[mask]
        self.positions = (mask.cumsum(dim=1) - 1)[mask]
        self._lengths: list[int] = mask.sum(dim=1).tolist()
        self._has_kernel = has_kernel
        self._starts_by_chunk_size: dict[int | None, torch.Tensor] = {}

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spec: AttentionSpec) -> torch.Tensor:
        if query.device.type == "cpu":
            return self.attend_row_by_row(query, key, value, spec)
        if self._has_kernel and fits_kernel(query, value, spec):
            return self.attend_with_kernel(query, key, value, spec)
        return self.attend_padded(query, key, value, spec)

    def attend_row_by_row(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spec: AttentionSpec
    ) -> torch.Tensor:
        queries, keys, values = (
            states.transpose(0, 1)[None].split(self._lengths, dim=2) for states in (query, key, value)
        )
        outputs = []
        for row_query, row_key, row_value in zip(queries, keys, values, strict=True):
            outputs.append(attend_rows(row_query, row_key, row_value, spec)[0].transpose(0, 1))
        return torch.cat(outputs)

    def attend_padded(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spec: AttentionSpec
    ) -> torch.Tensor:
        """The padding comes after each row's tokens, so causal attention needs no mask to hide it."""
        rows, width = len(self._lengths), max(self._lengths)

        def padded(states: torch.Tensor) -> torch.Tensor:
            slots = states.new_zeros(rows * width, *states.shape[1:]).index_copy_(0, self._padded_slots, states)
            return slots.unflatten(0, (rows, width)).transpose(1, 2)

        output = attend_rows(padded(query), padded(key), padded(value), spec)
        return output.transpose(1, 2).flatten(0, 1).index_select(0, self._padded_slots)

    def attend_with_kernel(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spec: AttentionSpec
    ) -> torch.Tensor:
        from torch.nn.attention.varlen import varlen_attn

        options: dict[str, Any] = {"scale": spec.scale, "window_size": (spec.window - 1 if spec.window else -1, 0)}
        groups = query.shape[1] // key.shape[1]
        if _shares_key_heads(varlen_attn):
            options["enable_gqa"] = True
        elif groups > 1:
            key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
        starts, longest = self._sequence_starts(spec.chunk), max(self._lengths)
        return cast(torch.Tensor, varlen_attn(query, key, value, starts, starts, longest, longest, **options))

    @functools.cached_property
    def _padded_slots(self) -> torch.Tensor:
        """Each token's place in the padded batch, flattened."""
        rows = torch.arange(len(self._lengths)).repeat_interleave(torch.tensor(self._lengths))
        return rows.to(self.positions.device) * max(self._lengths) + self.positions

    def _sequence_starts(self, chunk_size: int | None) -> torch.Tensor:
        """Return where each sequence starts, and where the last ends. Under chunked attention, each chunk is one."""
        if chunk_size not in self._starts_by_chunk_size:
            starts: list[int] = []
            for start, end in itertools.pairwise(itertools.accumulate(self._lengths, initial=0)):
                starts += range(start, end, chunk_size or max(self._lengths))
            starts.append(sum(self._lengths))
            self._starts_by_chunk_size[chunk_size] = torch.tensor(starts, dtype=torch.int32, device=self.ids.device)
        return self._starts_by_chunk_size[chunk_size]


def varlen_kernel_works(device: torch.device) -> bool:
    """Return whether the variable-length kernel gives the right outputs and gradients here, and warn if it doesn't.

    It needs a recent GPU, and its arguments have changed from one torch to the next, so it is tried on a small batch.
    """
    if device.type != "cuda":
        return False
    try:
        problem = None if _kernel_equals_plain_attention(device) else "Its results are wrong."
    except Exception as error:
        problem = describe(error).splitlines()[0]
    if problem:
        log.warning(
            "torch %s's variable-length attention kernel is not used, so training pads the rows for attention. %s",
            torch.__version__,
            problem,
        )
    return not problem


def _kernel_equals_plain_attention(device: torch.device) -> bool:
    mask = torch.arange(24, device=device) < torch.tensor([[24], [5], [17]], device=device)
    batch = PackedBatch(mask.long(), mask, has_kernel=True)
    generator = torch.Generator().manual_seed(0)  # The run's own random state is left alone.
    states = torch.randn(len(batch.ids), 8, 64, generator=generator).to(device, torch.float16).requires_grad_()

    def output_and_gradient(attend: Callable[..., torch.Tensor], spec: AttentionSpec) -> list[torch.Tensor]:
        output = attend(*states.split([4, 2, 2], dim=1), spec).float()
        return [output, torch.autograd.grad(output.square().sum(), states)[0].float()]

    with torch.enable_grad():
        for spec in (AttentionSpec(layer=0, scale=0.2), AttentionSpec(layer=0, scale=0.2, window=4)):
            actual = output_and_gradient(batch.attend_with_kernel, spec)
            expected = output_and_gradient(batch.attend_padded, spec)
            for ours, plain in zip(actual, expected, strict=True):
                if not (ours - plain).norm() <= _KERNEL_TOLERANCE * plain.norm():  # NaN fails this too.
                    return False
    return True


def fits_kernel(query: torch.Tensor, value: torch.Tensor, spec: AttentionSpec) -> bool:
    head_size = query.shape[2]
    has_usual_heads = head_size == value.shape[2] and head_size <= _KERNEL_MAX_HEAD_SIZE and head_size % 8 == 0
    is_half = query.dtype in (torch.bfloat16, torch.float16)
    return is_half and has_usual_heads and not spec.softcap and spec.sinks is None


@functools.cache
def _shares_key_heads(kernel: Callable[..., object]) -> bool:
    """Whether the kernel takes fewer key heads than query heads, which it does from torch 2.12."""
    return "enable_gqa" in inspect.signature(kernel).parameters
