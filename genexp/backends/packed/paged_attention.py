"""Attention for the newest token of every row, over the paged KV cache.

On CUDA a FlashAttention kernel does this. Elsewhere, and for what that kernel can't do, plain PyTorch does.
"""

import logging
from typing import NamedTuple

import torch

from genexp.backends.packed.kv_cache import PagedKVCache
from genexp.core.errors import describe
from genexp.models.attention import AttentionSpec, attend_rows
from genexp.models.memory import is_out_of_memory

log = logging.getLogger(__name__)

KERNEL_PAGE_SIZE = 256
"""FlashAttention takes no smaller pages."""
_KERNEL_TOLERANCE = 0.03


class PageTables(NamedTuple):
    """Which pages hold each row's keys and values. Pages that many rows share are listed once, and so read once."""

    pages: torch.Tensor
    """All of each row's pages, as (rows, pages)."""
    private: torch.Tensor
    """Each row's pages after its common ones, as (rows, pages)."""
    private_start: torch.Tensor
    """The position of the first token in each row's private pages."""
    common: torch.Tensor
    """The pages that many rows share."""
    common_start: torch.Tensor
    """Where each common page starts in each row, as (rows, pages). A row that lacks it has an unreachable position."""


class Kernel:
    """FlashAttention's paged kernel, on CUDA. Each layer's first result is checked against the portable code's."""

    def __init__(self) -> None:
        self.usable = True
        self.checked: set[int] = set()

    def __call__(self, query: torch.Tensor, spec: AttentionSpec, step: "Decode") -> torch.Tensor:
        from torch.nn.attention.varlen import varlen_attn

        pages = step.tables.pages
        page_size = step.cache.page_size
        keys, values = (
            states.unflatten(1, (-1, page_size)).permute(1, 2, 0, 3) for states in step.cache.layers[spec.layer]
        )
        starts = torch.arange(len(query) + 1, device=query.device, dtype=torch.int32)
        output = varlen_attn(
            query.contiguous(),
            keys,
            values,
            starts,
            starts * (pages.shape[1] * page_size),  # FlashAttention 2 wants these, though `seqused_k` decides
            1,
            pages.shape[1] * page_size,
            scale=spec.scale,
            window_size=(spec.window - 1, 0) if spec.window else (-1, -1),
            enable_gqa=True,
            seqused_k=(step.positions + 1).int(),
            block_table=pages.int(),
            num_splits=1,  # With more splits, a row's result would depend on its batch
        )
        return output if isinstance(output, torch.Tensor) else output[0]

    def check(self, query: torch.Tensor, spec: AttentionSpec, step: "Decode", expected: torch.Tensor) -> None:
        """Compare the kernel's result with `expected`. If it differs or fails, warn and stop using the kernel."""
        self.checked.add(spec.layer)
        try:
            error = (self(query, spec, step).float() - expected.float()).norm() / expected.float().norm()
            problem = None if error <= _KERNEL_TOLERANCE else f"Its result is off by {error:.1%}."
        except Exception as failure:
            if is_out_of_memory(failure):
                raise
            problem = describe(failure).splitlines()[0]
        if problem:
            self.usable = False
            log.warning("The paged attention kernel is not used, so decoding is slower. %s", problem)


class Decode:
    """An attention `Step` for one new token per row. It never waits for the device, so a CUDA graph can record it."""

    def __init__(
        self, ids: torch.Tensor, positions: torch.Tensor, tables: PageTables, cache: PagedKVCache, kernel: Kernel | None
    ) -> None:
        self.ids, self.positions, self.tables, self.cache, self._kernel = ids, positions, tables, cache, kernel
        page_size = cache.page_size
        self._slots = tables.pages.gather(1, positions[:, None] // page_size)[:, 0] * page_size + positions % page_size
        self._masks: dict[object, torch.Tensor] = {}
        self._indexes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spec: AttentionSpec) -> torch.Tensor:
        self.cache.write(spec.layer, self._slots, key, value)
        kernel = self._kernel
        needs_more_than_kernel = spec.softcap or spec.chunk or spec.sinks is not None
        if kernel is None or not kernel.usable or needs_more_than_kernel:
            return self._attend_portably(query, key.shape[1], spec)
        if spec.layer in kernel.checked:
            return kernel(query, spec, self)
        expected = self._attend_portably(query, key.shape[1], spec)
        kernel.check(query, spec, self, expected)
        return expected

    def _attend_portably(self, query: torch.Tensor, key_heads: int, spec: AttentionSpec) -> torch.Tensor:
        """Attend in plain PyTorch. One softmax spans the common pages and the row's private pages."""
        cache, tables = self.cache, self.tables
        rows = len(query)
        mask = self._mask(spec)
        if key_heads not in self._indexes:
            self._indexes[key_heads] = (
                cache.index(key_heads, tables.private),
                cache.index(key_heads, tables.common[None]),
            )
        private_index, common_index = self._indexes[key_heads]
        keys, values = cache.read(spec.layer, private_index)
        if not len(tables.common):
            by_row = (query[:, :, None], keys.transpose(0, 1), values.transpose(0, 1))
            return attend_rows(*by_row, spec, mask[:, None])[:, :, 0]

        common_keys, common_values = (states[:, 0].float() for states in cache.read(spec.layer, common_index))
        # The queries become (key heads, rows, query heads per key head, head size).
        grouped = (query.float() * spec.scale).unflatten(1, (key_heads, -1)).transpose(0, 1).contiguous()
        common_scores = (grouped.flatten(1, 2) @ common_keys.mT).unflatten(1, (rows, -1))
        sinks = None if spec.sinks is None else spec.sinks.view(key_heads, 1, -1, 1)
        private_scores = grouped @ keys.float().mT
        weights = spec.weights(torch.cat([common_scores, private_scores], dim=-1), mask[:, None], sinks)
        common_weights, private_weights = weights.split([common_keys.shape[1], keys.shape[2]], dim=-1)
        output = private_weights @ values.float() + (common_weights.flatten(1, 2) @ common_values).unflatten(
            1, (rows, -1)
        )
        return output.transpose(0, 1).flatten(1, 2).to(query.dtype)

    def _mask(self, spec: AttentionSpec) -> torch.Tensor:
        """Return which keys each row may attend to, as (rows, keys), with the common pages' keys first."""
        if spec.reach not in self._masks:
            tables, page_size, device = self.tables, self.cache.page_size, self.ids.device
            common = (tables.common_start[:, :, None] + torch.arange(page_size, device=device)).flatten(1)
            private = tables.private_start[:, None] + torch.arange(tables.private.shape[1] * page_size, device=device)
            self._masks[spec.reach] = spec.mask(self.positions[:, None], torch.cat([common, private], dim=1))
        return self._masks[spec.reach]
