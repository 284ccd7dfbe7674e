"""Keeping the KV cache from one generation to the next, so that a conversation's earlier turns are computed once.

A finished row keeps its pages only while no other row needs them.
"""

import bisect
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from genexp.backends.batching import pages_for
from genexp.backends.packed.kv_cache import PagedKVCache
from genexp.core.prefixes import shared_length, sort_key


class Prefix(NamedTuple):
    """Tokens whose keys and values are in these pages."""

    ids: np.ndarray
    pages: np.ndarray


class PrefixCache:
    """A KV cache and the finished rows that are still in it. It is valid only while the weights don't change."""

    def __init__(self, cache: PagedKVCache, affordable_pages: int) -> None:
        self.cache = cache
        self.affordable_pages = affordable_pages
        """How far the cache may grow. This is measured once, because the cache itself lowers the free memory."""
        self._oldest_first: OrderedDict[bytes, Prefix] = OrderedDict()
        self._sorted_keys: list[bytes] = []

    @property
    def is_empty(self) -> bool:
        return not self._oldest_first

    def keep(self, ids: np.ndarray, pages: np.ndarray) -> None:
        """Take over a finished row's reference to its pages, which hold the keys and values of `ids`."""
        key = sort_key(ids)
        if key in self._oldest_first:  # An equal row is kept already.
            self.cache.release(pages)
            return
        used = pages_for(len(ids), self.cache.page_size)
        self.cache.release(pages[used:])
        self._oldest_first[key] = Prefix(ids, pages[:used])
        bisect.insort(self._sorted_keys, key)

    def shared_with(self, ids: np.ndarray) -> Prefix | None:
        """Return the longest start of `ids` that a kept row has, and make that row the last to be evicted."""
        # In sorted order, that row is next to where `ids` would be.
        place = bisect.bisect(self._sorted_keys, sort_key(ids))
        neighbours = self._sorted_keys[max(0, place - 1) : place + 1]
        shared_by_key = {key: shared_length(self._oldest_first[key].ids, ids) for key in neighbours}
        if not any(shared_by_key.values()):
            return None
        key = max(shared_by_key, key=shared_by_key.__getitem__)
        self._oldest_first.move_to_end(key)
        return Prefix(ids[: shared_by_key[key]], self._oldest_first[key].pages)

    def evict_oldest(self) -> None:
        key, prefix = self._oldest_first.popitem(last=False)
        del self._sorted_keys[bisect.bisect_left(self._sorted_keys, key)]
        self.cache.release(prefix.pages)


class BetweenTurns:
    """Where one call of `generate` leaves its prefix cache for the next. Set it to None if a call fails."""

    def __init__(self) -> None:
        self.prefixes: PrefixCache | None = None
