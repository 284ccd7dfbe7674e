"""Attention for the newest token of every row, over the paged cache."""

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
    """Where each row's keys lie. Pages that many rows share are listed once, so that they are read once."""

    pages: torch.Tensor
    """(rows, pages): all of them."""
    own: torch.Tensor
    """(rows, pages): those after the common ones."""
    own_start: torch.Tensor
    common: torch.Tensor
    """(pages,)"""
    common_start: torch.Tensor
    """(rows, pages): the position of each one's first token, or one that is never reached if the row lacks it."""


class Kernel:
    """FlashAttention's paged kernel, on CUDA. Each layer's first result is checked against the portable code's."""

    def __init__(self) -> None:
        self.usable = True
        self.checked: set[int] = set()

    def __call__(self, query: torch.Tensor, rule: AttentionSpec, step: "Decode") -> torch.Tensor:
        from torch.nn.attention.varlen import varlen_attn

        pages, size = step.tables.pages, step.cache.page_size
        keys, values = (each.unflatten(1, (-1, size)).permute(1, 2, 0, 3) for each in step.cache.layers[rule.layer])
        starts = torch.arange(len(query) + 1, device=query.device, dtype=torch.int32)
        output = varlen_attn(
            query.contiguous(),
            keys,
            values,
            starts,
            starts * (pages.shape[1] * size),  # FlashAttention 2 wants these, though `seqused_k` decides
            1,
            pages.shape[1] * size,
            scale=rule.scale,
            window_size=(rule.window - 1, 0) if rule.window else (-1, -1),
            enable_gqa=True,
            seqused_k=(step.positions + 1).int(),
            block_table=pages.int(),
            num_splits=1,  # or a row's result would depend on its batch
        )
        return output if isinstance(output, torch.Tensor) else output[0]

    def check(self, query: torch.Tensor, rule: AttentionSpec, step: "Decode", expected: torch.Tensor) -> None:
        self.checked.add(rule.layer)
        try:
            error = (self(query, rule, step).float() - expected.float()).norm() / expected.float().norm()
            problem = None if error <= _KERNEL_TOLERANCE else f"Its result is off by {error:.1%}."
        except Exception as failure:
            if is_out_of_memory(failure):
                raise
            problem = describe(failure).splitlines()[0]
        if problem:
            self.usable = False
            log.warning("The paged attention kernel is not used, so decoding is slower. %s", problem)


class Decode:
    """One pass. It reads nothing back from the device."""

    def __init__(
        self, ids: torch.Tensor, positions: torch.Tensor, tables: PageTables, cache: PagedKVCache, kernel: Kernel | None
    ) -> None:
        self.ids, self.positions, self.tables, self.cache, self._kernel = ids, positions, tables, cache, kernel
        size = cache.page_size
        self._slots = tables.pages.gather(1, positions[:, None] // size)[:, 0] * size + positions % size
        self._masks: dict[object, torch.Tensor] = {}
        self._indexes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: AttentionSpec) -> torch.Tensor:
        self.cache.write(rule.layer, self._slots, key, value)
        kernel = self._kernel
        if not (kernel and kernel.usable) or rule.softcap or rule.chunk or rule.sinks is not None:
            return self._attend_portably(query, key.shape[1], rule)
        if rule.layer in kernel.checked:
            return kernel(query, rule, self)
        expected = self._attend_portably(query, key.shape[1], rule)
        kernel.check(query, rule, self, expected)
        return expected

    def _attend_portably(self, query: torch.Tensor, heads: int, rule: AttentionSpec) -> torch.Tensor:
        cache, tables, rows, seen = self.cache, self.tables, len(query), self._seen(rule)
        if heads not in self._indexes:
            self._indexes[heads] = cache.index(heads, tables.own), cache.index(heads, tables.common[None])
        keys, values = cache.read(rule.layer, self._indexes[heads][0])
        if not len(tables.common):
            by_row = (query[:, :, None], keys.transpose(0, 1), values.transpose(0, 1))
            return attend_rows(*by_row, rule, seen[:, None])[:, :, 0]

        common_keys, common_values = (each[:, 0].float() for each in cache.read(rule.layer, self._indexes[heads][1]))
        grouped = (query.float() * rule.scale).unflatten(1, (heads, -1)).transpose(0, 1).contiguous()
        with_common = (grouped.flatten(1, 2) @ common_keys.mT).unflatten(1, (rows, -1))
        sinks = None if rule.sinks is None else rule.sinks.view(heads, 1, -1, 1)
        weights = rule.weights(torch.cat([with_common, grouped @ keys.float().mT], dim=-1), seen[:, None], sinks)
        of_common, of_own = weights.split([common_keys.shape[1], keys.shape[2]], dim=-1)
        output = of_own @ values.float() + (of_common.flatten(1, 2) @ common_values).unflatten(1, (rows, -1))
        return output.transpose(0, 1).flatten(1, 2).to(query.dtype)

    def _seen(self, rule: AttentionSpec) -> torch.Tensor:
        if rule.reach not in self._masks:
            tables, size, device = self.tables, self.cache.page_size, self.ids.device
            common = (tables.common_start[:, :, None] + torch.arange(size, device=device)).flatten(1)
            own = tables.own_start[:, None] + torch.arange(tables.own.shape[1] * size, device=device)
            self._masks[rule.reach] = rule.sees(self.positions[:, None], torch.cat([common, own], dim=1))
        return self._masks[rule.reach]
