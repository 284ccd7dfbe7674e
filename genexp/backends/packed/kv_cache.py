"""The paged KV cache. Sequences with a common prefix share the pages that hold it.

A page holds the keys and values of `page_size` tokens, and a slot is one token's place in the cache.
"""

from typing import NamedTuple

import numpy as np
import torch

from genexp.backends.batching import pages_for


class Piece(NamedTuple):
    """The end of a sequence, from position `start` on, whose keys and values are not cached yet."""

    ids: np.ndarray
    start: int = 0
    pages: np.ndarray = np.empty(0, np.int64)
    """The pages of the whole sequence, in order."""
    copies: np.ndarray = np.empty((2, 0), np.int64)
    """Source and destination slots for the end of the shared prefix, which is copied since it fills no whole page."""


class PagedKVCache:
    """Pages are reference-counted. Page 0 is never allocated: padding rows write to it, and it pads page tables."""

    def __init__(self, pages: int, page_size: int, for_kernel: bool = False) -> None:
        """`for_kernel` lays the cache out so that `as_pages` also works where values are smaller than keys."""
        self.pages, self.page_size, self._for_kernel = pages, page_size, for_kernel
        self.layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """Each layer's keys and values, of shape (heads, slots, head size). They are allocated at its first write."""
        self._free_pages = list(range(pages, 0, -1))
        self._ref_counts = np.zeros(pages + 1, np.int64)
        self._previous_pages = np.empty(0, np.int64)
        # For each token of the previous sequence, this is the slot into which the prefill computes it.
        self._source_slots = np.empty(0, np.int64)
        # A prefill may still copy from the sequences before the previous one, so their pages are kept until it ends.
        self._superseded: list[np.ndarray] = []

    @property
    def free(self) -> int:
        """The number of unused pages."""
        return len(self._free_pages)

    def add(self, ids: np.ndarray, shared: int, new_tokens: int = 0, keep_free: int = 0) -> Piece | None:
        """Allocate pages for a sequence and `new_tokens` more, and return what is left to compute.

        Return None if that would leave fewer than `keep_free` pages. The first `shared` tokens must equal those of
        the previous sequence. The caller has to `release` the piece's pages.
        """
        inherited = self._previous_pages[: shared // self.page_size]
        needed = pages_for(len(ids) + new_tokens, self.page_size) - len(inherited)
        if needed > self.free - keep_free:
            return None
        pages = np.concatenate([inherited, self._take(needed)])
        slots = self.slots(pages)[: len(ids)]
        partly_shared = slice(len(inherited) * self.page_size, shared)
        copies = np.stack([self._source_slots[partly_shared], slots[partly_shared]])
        self._superseded.append(self._previous_pages)
        self._previous_pages = pages
        self._source_slots = np.concatenate([self._source_slots[:shared], slots[shared:]])
        self._ref_counts[pages] += 2  # One reference is the caller's, and one is the cache's own.
        return Piece(ids[shared:], shared, pages, copies)

    def extended(self, pages: np.ndarray, count: int) -> np.ndarray:
        """Return a sequence's pages with `count` free ones added."""
        added = self._take(count)
        self._ref_counts[added] += 1
        return np.concatenate([pages, added])

    def grow(self, pages: int) -> None:
        """Make room for this many pages in all. What is cached stays in its slots."""
        if pages <= self.pages:
            return
        self._free_pages[:0] = range(pages, self.pages, -1)
        self._ref_counts = np.pad(self._ref_counts, (0, pages - self.pages))
        self.pages = pages
        for layer, (keys, values) in self.layers.items():  # Only one layer at a time is held twice.
            self.layers[layer] = self._allocate(keys.transpose(0, 1), values.transpose(0, 1))
            for larger, smaller in zip(self.layers[layer], (keys, values), strict=True):
                larger[:, : smaller.shape[1]] = smaller

    def continue_from(self, pages: np.ndarray, length: int) -> None:
        """Make the `length` tokens that are already computed in these pages the previous sequence."""
        self._superseded.append(self._previous_pages)
        self._previous_pages = pages[: pages_for(length, self.page_size)]
        self._source_slots = self.slots(self._previous_pages)[:length]
        self._ref_counts[self._previous_pages] += 1

    def finish_prefill(self) -> None:
        """Release the cache's own references to all but the last sequence.

        Call this once for every prefill. The pieces must be computed before any more pages are allocated.
        """
        self._source_slots = self.slots(self._previous_pages)[: len(self._source_slots)]
        while self._superseded:
            self.release(self._superseded.pop())

    def release(self, pages: np.ndarray) -> None:
        self._ref_counts[pages] -= 1
        self._free_pages += pages[self._ref_counts[pages] == 0].tolist()

    def slots(self, pages: np.ndarray) -> np.ndarray:
        """Return the slots of these pages, in order."""
        return (pages[:, None] * self.page_size + np.arange(self.page_size)).ravel()

    def write(self, layer: int, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        """Store keys and values of shape (tokens, heads, head size) in these slots."""
        if layer not in self.layers:
            self.layers[layer] = self._allocate(key, value)
        for stored, new in zip(self.layers[layer], (key, value), strict=True):
            stored[:, slots] = new.transpose(0, 1)

    def copy(self, layer: int, copies: torch.Tensor) -> None:
        """Copy keys and values from the slots `copies[0]` to the slots `copies[1]`."""
        if not copies.numel():
            return
        for stored in self.layers[layer]:
            stored[:, copies[1]] = stored[:, copies[0]]

    def wipe(self) -> None:
        """Zero all keys and values."""
        for keys, values in self.layers.values():
            keys.zero_()
            values.zero_()

    def as_pages(self, layer: int) -> list[torch.Tensor]:
        """Return views of [keys, values] for the paged kernel, both of shape (pages, page size, heads, key size).

        Values that are smaller than their keys, as DeepSeek's are, come with the end of the key in front of them.
        """
        keys, values = self.layers[layer]
        if values.shape != keys.shape:
            values = keys.as_strided(keys.shape, keys.stride(), storage_offset=values.shape[2])
        return [states.unflatten(1, (-1, self.page_size)).permute(1, 2, 0, 3) for states in (keys, values)]

    def index(self, heads: int, table: torch.Tensor) -> torch.Tensor:
        """Return the index with which `read` gathers a page table of shape (rows, pages). Layers can share it."""
        return torch.arange(heads, device=table.device)[:, None, None] * (self.pages + 1) + table

    def read(self, layer: int, index: torch.Tensor) -> list[torch.Tensor]:
        """Return [keys, values], both of shape (heads, rows, length, head size)."""
        gathered = []
        for stored in self.layers[layer]:
            head_size = stored.shape[2]
            pages = stored.view(-1, self.page_size, head_size).index_select(0, index.view(-1))
            gathered.append(pages.view(*index.shape[:2], -1, head_size))
        return gathered

    def _take(self, count: int) -> np.ndarray:
        return np.array([self._free_pages.pop() for _ in range(count)], np.int64)

    def _allocate(self, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # A masked slot is still multiplied by its zero weight, so uninitialised memory could give NaN.
        slot_count = (self.pages + 1) * self.page_size
        key_size, value_size = key.shape[2], value.shape[2]
        if self._for_kernel and value_size < key_size:
            side_by_side = key.new_zeros(key.shape[1], slot_count, key_size + value_size)
            return side_by_side[..., :key_size], side_by_side[..., key_size:]
        keys, values = (states.new_zeros(states.shape[1], slot_count, states.shape[2]) for states in (key, value))
        return keys, values
