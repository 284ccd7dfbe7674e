"""The cache of keys and values, in pages that sequences with a common start share."""

from typing import NamedTuple

import numpy as np
import torch


class Piece(NamedTuple):
    """The part of a sequence that has to be computed."""

    ids: np.ndarray
    start: int = 0
    pages: np.ndarray = np.empty(0, np.int64)
    """Those of the whole sequence, in order."""
    copies: np.ndarray = np.empty((2, 0), np.int64)
    """Slots to copy from and to: the shared tokens that don't fill a page."""


class PagedKVCache:
    """Page 0 is never given out. It takes the writes of padding rows, and fills short tables."""

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages, self.page_size = pages, page_size
        self.layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """Keys and values as (heads, slots, size). They are made when a layer first shows its shapes."""
        self._free = list(range(pages, 0, -1))
        self._users = np.zeros(pages + 1, np.int64)
        # The latest sequence: its pages, and the slot in which each of its tokens is computed.
        self._latest = self._origins = np.empty(0, np.int64)
        self._superseded: list[np.ndarray] = []

    @property
    def free(self) -> int:
        return len(self._free)

    def add(self, ids: np.ndarray, shared: int, room: int = 0) -> Piece | None:
        """Place a sequence whose first `shared` tokens are the latest one's, if it fits. The caller holds its pages."""
        inherited = self._latest[: shared // self.page_size]
        needed = pages_for(len(ids) + room, self.page_size) - len(inherited)
        if needed > self.free:
            return None
        pages = np.concatenate([inherited, np.array([self._free.pop() for _ in range(needed)], np.int64)])
        slots, partial = self.slots(pages)[: len(ids)], slice(len(inherited) * self.page_size, shared)
        copies = np.stack([self._origins[partial], slots[partial]])
        self._superseded.append(self._latest)
        self._latest, self._origins = pages, np.concatenate([self._origins[:shared], slots[shared:]])
        self._users[pages] += 2
        return Piece(ids[shared:], shared, pages, copies)

    def finish_prefill(self) -> None:
        """After a pass, when nothing more will be copied from any but the latest sequence."""
        self._origins = self.slots(self._latest)[: len(self._origins)]
        while self._superseded:
            self.release(self._superseded.pop())

    def release(self, pages: np.ndarray) -> None:
        self._users[pages] -= 1
        self._free += pages[self._users[pages] == 0].tolist()

    def slots(self, pages: np.ndarray) -> np.ndarray:
        return (pages[:, None] * self.page_size + np.arange(self.page_size)).ravel()

    def write(self, layer: int, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if layer not in self.layers:  # zeros, because a masked slot still gets multiplied by its zero weight
            size = (self.pages + 1) * self.page_size
            keys, values = (each.new_zeros(each.shape[1], size, each.shape[2]) for each in (key, value))
            self.layers[layer] = keys, values
        for held, new in zip(self.layers[layer], (key, value), strict=True):
            held[:, slots] = new.transpose(0, 1)

    def copy(self, layer: int, copies: torch.Tensor) -> None:
        for held in self.layers[layer] if copies.numel() else ():
            held[:, copies[1]] = held[:, copies[0]]

    def index(self, heads: int, table: torch.Tensor) -> torch.Tensor:
        """What `read` needs to gather a table of pages, of shape (rows, pages). Layers can share it."""
        return torch.arange(heads, device=table.device)[:, None, None] * (self.pages + 1) + table

    def read(self, layer: int, index: torch.Tensor) -> list[torch.Tensor]:
        """Keys and values as (heads, rows, length, size)."""
        return [
            held.view(-1, self.page_size * held.shape[2])
            .index_select(0, index.view(-1))
            .view(*index.shape[:2], -1, held.shape[2])
            for held in self.layers[layer]
        ]


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)
