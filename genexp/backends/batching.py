"""Sizing batches, and shrinking them after running out of memory."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Literal

import torch

from genexp.codecs.codec import Inputs
from genexp.models.memory import free_bytes

log = logging.getLogger(__name__)

_MAX_HALVINGS = 14
_MAX_CPU_CACHE_BYTES = 384 << 20


class Budget:
    """Limits on one batch. They don't depend on the number of examples, so neither does memory use."""

    def __init__(self, batch_size: int | Literal["auto"], device: torch.device, fixed: bool = False) -> None:
        """If `fixed`, nothing depends on how much memory happens to be free."""
        self._batch_size, self._device, self._fixed = batch_size, device, fixed
        self._on_gpu = device.type == "cuda"
        self._halvings = 0

    @property
    def rows(self) -> int:
        if self._batch_size != "auto":
            return self._batch_size
        return self._scaled(512 if self._on_gpu else 64)

    @property
    def tokens(self) -> int:
        """Tokens in one forward pass. A single longer sequence still runs, alone."""
        return self._scaled(16384 if self._on_gpu else 1024)

    @property
    def logits_tile(self) -> tuple[int, int]:
        """How many (positions, vocabulary entries) have logits at one time. On a CPU, such a tile fits in its cache."""
        if self._on_gpu:
            return max(1, self.tokens // 4), 16384
        return self.tokens, 1024

    @property
    def cache_bytes(self) -> int:
        """The most memory that the KV cache may take."""
        if self._fixed:
            return torch.cuda.mem_get_info(self._device)[1] // 8 if self._on_gpu else _MAX_CPU_CACHE_BYTES
        share = free_bytes(self._device) // 3
        return self._scaled(share if self._on_gpu else min(share, _MAX_CPU_CACHE_BYTES))

    def back_off(self) -> bool:
        """Halve every limit for the rest of the run. Return False if the limits are fixed or can't shrink further."""
        if self._fixed or self._batch_size != "auto" or self._halvings == _MAX_HALVINGS:
            return False
        self._halvings += 1
        log.warning("Out of memory while evaluating. Going on with at most %d rows a batch.", self.rows)
        return True

    def _scaled(self, cap: int) -> int:
        return max(1, cap >> self._halvings)


def batches(
    positions: Sequence[int],
    length: Callable[[int], int],
    max_rows: int,
    max_tokens: int,
    group: Callable[[int], Hashable] = lambda _: None,
) -> Iterator[list[int]]:
    """Yield batches of `positions` of similar length. Those with different values of `group` never share a batch.

    The longest come first, so that running out of memory happens early.
    """
    groups: dict[Hashable, list[int]] = {}
    for position in sorted(positions, key=length, reverse=True):
        groups.setdefault(group(position), []).append(position)
    for members in groups.values():
        start = 0
        while start < len(members):
            rows = max(1, min(max_rows, max_tokens // max(1, length(members[start]))))
            yield members[start : start + rows]
            start += rows


def on_device(inputs: Inputs, model: torch.nn.Module, device: torch.device) -> Inputs:
    """Return a batch's inputs on `device`, with floating-point ones such as pixels in the model's type."""
    dtype = next(model.parameters()).dtype
    moved = dict(inputs)
    for name, value in inputs.items():
        if torch.is_tensor(value):
            moved[name] = value.to(device, dtype if value.is_floating_point() else None)
    return moved
