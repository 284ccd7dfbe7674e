"""Sizing batches and the KV cache, and shrinking them after running out of memory."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Literal, NamedTuple

import torch

from genexp.codecs.codec import Inputs
from genexp.models.memory import free_bytes

log = logging.getLogger(__name__)

_MAX_HALVINGS = 14
_MAX_CPU_CACHE_BYTES = 384 << 20
# Beside the KV cache, a GPU holds a prefill's activations, the logits, CUDA graphs and any layers being gathered.
_GPU_WORKING_BYTES = 10 << 30
GPU_PAGE_SIZE = 256
"""The tokens in a page of the KV cache. FlashAttention takes no smaller pages."""
CPU_PAGE_SIZE = 16


class CacheSize(NamedTuple):
    """The KV cache of one rank, and how many rows it decodes at a time."""

    bytes: int
    rows: int
    """Rows in flight while answers are short."""
    rows_at_limit: int
    """Rows in flight if every answer runs to `max_new_tokens`."""


def cache_size(
    free: int,
    token_bytes: int,
    *,
    on_gpu: bool,
    requests: int,
    prompt_tokens: int,
    max_new_tokens: int,
    batch_size: int | Literal["auto"] = "auto",
    fixed_total: int | None = None,
) -> CacheSize:
    """Return the cache that the packed decoder takes for a rank's `requests` prompts, if they share no prefix.

    `free` is the bytes that are free once the weights are in place, and `token_bytes` is one token's keys and values
    in all layers. With `reproducible`, pass the device's whole memory as `fixed_total`. This touches no device.
    """
    page_size = GPU_PAGE_SIZE if on_gpu else CPU_PAGE_SIZE
    page_bytes = page_size * token_bytes
    max_rows = min(requests, _auto_rows(on_gpu) if batch_size == "auto" else batch_size)
    short_row = pages_for(prompt_tokens + 1, page_size)
    full_row = pages_for(prompt_tokens + max_new_tokens, page_size)
    pages = cache_pages(
        wanted=(max_rows + 1) * full_row,
        affordable=max_cache_bytes(free, on_gpu, fixed_total) // page_bytes,
        short_row=short_row,
        full_row=full_row,
        on_gpu=on_gpu,
        free=free // page_bytes if fixed_total is None else None,
    )
    return CacheSize(pages * page_bytes, min(max_rows, pages // short_row), min(max_rows, pages // full_row))


def max_cache_bytes(free: int, on_gpu: bool, fixed_total: int | None = None) -> int:
    """Return the most memory that the KV cache may take. The arguments are those of `cache_size`."""
    if fixed_total is not None:
        # The cache's size decides which rows meet in a batch, and so how they round. It can't follow the free
        # memory, which changes with the number of ranks.
        return fixed_total // 8 if on_gpu else _MAX_CPU_CACHE_BYTES
    if not on_gpu:
        return min(free // 3, _MAX_CPU_CACHE_BYTES)
    working = max(free // 6, min(free // 2, _GPU_WORKING_BYTES))
    return free - working


def cache_pages(*, wanted: int, affordable: int, short_row: int, full_row: int, on_gpu: bool, free: int | None) -> int:
    """Return the number of pages in the KV cache. All sizes are in pages, and `free` is None if it must not count.

    `short_row` holds the longest prompt, and `full_row` also holds an answer of `max_new_tokens`.
    """
    if not on_gpu:
        at_least = 2 * full_row
    elif free is None:
        at_least = full_row
    else:  # A limit that no answer reaches must not be what runs out of memory.
        at_least = max(short_row, min(full_row, free * 3 // 4))
    return max(at_least, min(wanted, affordable))


def pages_for(tokens: int, page_size: int) -> int:
    """Return how many pages hold this many tokens."""
    return -(-tokens // page_size)


def _auto_rows(on_gpu: bool) -> int:
    return 512 if on_gpu else 64


class Budget:
    """Limits on one batch. They don't depend on the number of examples, so neither does memory use."""

    def __init__(self, batch_size: int | Literal["auto"], device: torch.device, fixed: bool = False) -> None:
        """If `fixed`, nothing depends on how much memory happens to be free."""
        self._batch_size, self._device, self.fixed = batch_size, device, fixed
        self._on_gpu = device.type == "cuda"
        self._halvings = 0

    @property
    def rows(self) -> int:
        if self._batch_size != "auto":
            return self._batch_size
        return self._scaled(_auto_rows(self._on_gpu))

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
        if self.fixed:
            total = torch.cuda.mem_get_info(self._device)[1] if self._on_gpu else 0
            return max_cache_bytes(0, self._on_gpu, fixed_total=total)
        return self._scaled(max_cache_bytes(free_bytes(self._device), self._on_gpu))

    def back_off(self) -> bool:
        """Halve every limit for the rest of the run. Return False if the limits are fixed or can't shrink further."""
        if self.fixed or self._batch_size != "auto" or self._halvings == _MAX_HALVINGS:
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
