"""Attention for the newest token of every row, over the paged KV cache.

On CUDA a FlashAttention kernel does this. Elsewhere, and for what that kernel can't do, plain PyTorch does.
"""

import functools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from genexp.backends.batching import GPU_PAGE_SIZE
from genexp.backends.packed.kv_cache import PagedKVCache
from genexp.core.errors import describe
from genexp.models.attention import AttentionSpec, attend_rows
from genexp.models.memory import is_out_of_memory

log = logging.getLogger(__name__)

KERNEL_PAGE_SIZE = GPU_PAGE_SIZE
_KERNEL_TOLERANCE = 0.03
_MAX_KERNEL_HEAD_SIZE = 256
# Plain PyTorch copies keys and values out of their pages. It takes a few rows at a time to keep to this many bytes.
_MAX_GATHERED_BYTES = {"cpu": 32 << 20, "cuda": 128 << 20}


class PageTables(NamedTuple):
    """Which pages hold each row's keys and values. Pages that many rows share are listed once, and so read once."""

    pages: torch.Tensor
    """All of each row's pages, as (rows, pages)."""
    private: torch.Tensor
    """Each row's pages after its common ones, as (rows, pages)."""
    private_start: torch.Tensor
    """The position of the first token in each row's private pages."""
    common: torch.Tensor
    """The pages that many rows share, as a flat list."""
    common_start: torch.Tensor
    """Where each common page starts in each row, as (rows, common pages). It is unreachable if a row lacks it."""
    widths: Sequence[int] | None = None
    """For each row, a limit on the private pages that it and all later rows use. None means the whole table."""


class Kernel:
    """FlashAttention's paged kernel, on CUDA. Each layer's first result is checked against the portable code's."""

    def __init__(self) -> None:
        self.checked: set[int] = set()
        self.obstacle = ""
        """Why some layer doesn't use the kernel. It is empty as long as all do."""
        self._is_faulty = False

    def serves(self, key: torch.Tensor, value: torch.Tensor, spec: AttentionSpec, page_size: int) -> bool:
        """Whether the kernel can attend for this layer. If it can't, a warning says why."""
        if self._is_faulty:
            return False
        key_size, value_size = key.shape[2], value.shape[2]
        if spec.softcap:
            self.obstacle = "the paged kernel has no soft cap"
        elif spec.chunk and spec.chunk % page_size:
            self.obstacle = f"the paged kernel needs attention chunks that are a multiple of {page_size} tokens"
        elif key_size % 8 or value_size % 8 or not value_size <= key_size <= _MAX_KERNEL_HEAD_SIZE:
            self.obstacle = f"the paged kernel takes no heads with keys of size {key_size} and values of {value_size}"
        else:
            return True
        _warn_of_obstacle(self.obstacle)
        return False

    def __call__(self, query: torch.Tensor, spec: AttentionSpec, step: "Decode") -> torch.Tensor:
        from torch.nn.attention import varlen

        keys, values = step.cache.as_pages(spec.layer)
        table = step.kernel_table(spec.chunk)
        result = varlen.varlen_attn(
            query.contiguous(),
            keys,
            values,
            table.query_starts,
            table.key_starts,  # FlashAttention 2 wants these, though `seqused_k` decides
            1,  # the longest query
            table.pages.shape[1] * step.cache.page_size,  # the most keys that a row may have
            return_aux=None if spec.sinks is None else varlen.AuxRequest(lse=True),
            scale=spec.scale,
            window_size=(spec.window - 1, 0) if spec.window else (-1, -1),
            enable_gqa=True,
            seqused_k=table.lengths,
            block_table=table.pages,
            num_splits=1,  # With more splits, a row's result would depend on its batch
        )
        output = result if isinstance(result, torch.Tensor) else result[0]
        if spec.sinks is not None:
            # A sink only adds to the softmax's denominator, whose logarithm the kernel returns as (heads, rows).
            share_of_tokens = (result[1].T - spec.sinks.float()).sigmoid()
            output = (output * share_of_tokens[:, :, None]).to(query.dtype)
        value_size = step.cache.layers[spec.layer][1].shape[2]
        return output[..., -value_size:]

    def check(self, query: torch.Tensor, spec: AttentionSpec, step: "Decode", expected: torch.Tensor) -> torch.Tensor:
        """Return the kernel's result. If it fails or differs from `expected`, warn, turn it off and return that."""
        self.checked.add(spec.layer)
        try:
            output = self(query, spec, step)
            error = float((output.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30))
            if error <= _KERNEL_TOLERANCE:
                return output
            problem = f"Its result is off by {error:.1%}."
        except Exception as failure:
            if is_out_of_memory(failure):
                raise
            problem = describe(failure).splitlines()[0]
        self._is_faulty, self.obstacle = True, "the paged kernel failed its check"
        log.warning("The paged attention kernel is not used, so decoding is slower. %s", problem)
        return expected


@functools.cache
def _warn_of_obstacle(obstacle: str) -> None:
    log.warning("This model's attention runs in plain PyTorch, so decoding is slower: %s.", obstacle)


class _KernelTable(NamedTuple):
    """The kernel's view of the rows, all in int32."""

    pages: torch.Tensor
    lengths: torch.Tensor
    query_starts: torch.Tensor
    key_starts: torch.Tensor


class Decode:
    """An attention `Step` for one new token per row. It never waits for the device, so a CUDA graph can record it."""

    def __init__(
        self, ids: torch.Tensor, positions: torch.Tensor, tables: PageTables, cache: PagedKVCache, kernel: Kernel | None
    ) -> None:
        self.ids, self.positions, self.tables, self.cache, self._kernel = ids, positions, tables, cache, kernel
        page_size = cache.page_size
        self._slots = tables.pages.gather(1, positions[:, None] // page_size)[:, 0] * page_size + positions % page_size
        # Layers share what these hold.
        self._masks: dict[object, torch.Tensor] = {}
        self._indexes: dict[object, torch.Tensor] = {}
        self._kernel_tables: dict[int | None, _KernelTable] = {}

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spec: AttentionSpec) -> torch.Tensor:
        self.cache.write(spec.layer, self._slots, key, value)
        kernel = self._kernel
        if kernel is None or not kernel.serves(key, value, spec, self.cache.page_size):
            return self._attend_portably(query, key.shape[1], spec)
        if spec.layer in kernel.checked:
            return kernel(query, spec, self)
        return kernel.check(query, spec, self, self._attend_portably(query, key.shape[1], spec))

    def kernel_table(self, chunk: int | None) -> _KernelTable:
        """Return the rows as the kernel takes them. In chunked attention, a row starts where its newest chunk does."""
        if chunk not in self._kernel_tables:
            pages, lengths, page_size = self.tables.pages, self.positions + 1, self.cache.page_size
            if chunk:
                first_page = self.positions // chunk * (chunk // page_size)
                columns = first_page[:, None] + torch.arange(chunk // page_size, device=pages.device)
                pages = pages.gather(1, columns.clamp(max=pages.shape[1] - 1))
                lengths = self.positions % chunk + 1
            starts = torch.arange(len(pages) + 1, device=pages.device, dtype=torch.int32)
            key_starts = starts * (pages.shape[1] * page_size)
            self._kernel_tables[chunk] = _KernelTable(pages.int(), lengths.int(), starts, key_starts)
        return self._kernel_tables[chunk]

    def _attend_portably(self, query: torch.Tensor, key_heads: int, spec: AttentionSpec) -> torch.Tensor:
        """Attend in plain PyTorch, a group of rows at a time."""
        common = None
        if len(self.tables.common):
            index = self._index("common", key_heads, self.tables.common[None])
            common = [states[:, 0].float() for states in self.cache.read(spec.layer, index)]
        outputs = [
            self._attend_group(query[rows], key_heads, spec, rows, width, common)
            for rows, width in self._groups(query.shape[1], spec.layer)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _groups(self, query_heads: int, layer: int) -> Iterator[tuple[slice, int]]:
        """Yield the rows that attend together, and how many private pages each of them reads."""
        cache, tables = self.cache, self.tables
        page_bytes = sum(states.nbytes for states in cache.layers[layer]) // (cache.pages + 1)
        score_bytes = query_heads * cache.page_size * torch.float32.itemsize
        max_bytes = _MAX_GATHERED_BYTES.get(self.ids.device.type, _MAX_GATHERED_BYTES["cpu"])
        start = 0
        while start < len(tables.private):
            width = tables.private.shape[1] if tables.widths is None else tables.widths[start]
            row_bytes = width * (page_bytes + score_bytes) + len(tables.common) * score_bytes
            stop = start + max(1, max_bytes // row_bytes)
            yield slice(start, stop), width
            start = stop

    def _attend_group(
        self,
        query: torch.Tensor,
        key_heads: int,
        spec: AttentionSpec,
        rows: slice,
        width: int,
        common: list[torch.Tensor] | None,
    ) -> torch.Tensor:
        """One softmax spans the keys and values in `common` and those in the row's first `width` private pages."""
        mask = self._mask(spec, rows, width)
        index = self._index((rows.start, rows.stop), key_heads, self.tables.private[rows, :width])
        keys, values = self.cache.read(spec.layer, index)
        if common is None:
            by_row = (query[:, :, None], keys.transpose(0, 1), values.transpose(0, 1))
            return attend_rows(*by_row, spec, mask[:, None])[:, :, 0]

        common_keys, common_values = common
        # The queries become (key heads, rows, query heads per key head, head size).
        grouped = (query.float() * spec.scale).unflatten(1, (key_heads, -1)).transpose(0, 1).contiguous()
        common_scores = (grouped.flatten(1, 2) @ common_keys.mT).unflatten(1, (len(query), -1))
        sinks = None if spec.sinks is None else spec.sinks.view(key_heads, 1, -1, 1)
        private_scores = grouped @ keys.float().mT
        weights = spec.weights(torch.cat([common_scores, private_scores], dim=-1), mask[:, None], sinks)
        common_weights, private_weights = weights.split([common_keys.shape[1], keys.shape[2]], dim=-1)
        from_common = (common_weights.flatten(1, 2) @ common_values).unflatten(1, (len(query), -1))
        output = private_weights @ values.float() + from_common
        return output.transpose(0, 1).flatten(1, 2).to(query.dtype)

    def _index(self, name: object, key_heads: int, table: torch.Tensor) -> torch.Tensor:
        if (name, key_heads) not in self._indexes:
            self._indexes[name, key_heads] = self.cache.index(key_heads, table)
        return self._indexes[name, key_heads]

    def _mask(self, spec: AttentionSpec, rows: slice, width: int) -> torch.Tensor:
        """Return which keys each of these rows may attend to, as (rows, keys), with the common pages' keys first."""
        name = (spec.reach, rows.start, rows.stop)
        if name not in self._masks:
            tables, page_size, device = self.tables, self.cache.page_size, self.ids.device
            common = (tables.common_start[rows, :, None] + torch.arange(page_size, device=device)).flatten(1)
            private = tables.private_start[rows, None] + torch.arange(width * page_size, device=device)
            self._masks[name] = spec.mask(self.positions[rows, None], torch.cat([common, private], dim=1))
        return self._masks[name]
