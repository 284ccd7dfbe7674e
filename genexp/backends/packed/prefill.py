"""A pass over many pieces of sequences, end to end."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from genexp.backends.packed.kv_cache import PagedKVCache, Piece, pages_for
from genexp.codecs.codec import pad
from genexp.models.attention import AttentionSpec, attend_rows

# Pieces attend together, padded, while none is shorter than this part of the longest.
_ALIKE = 0.7
# Cached keys are gathered for each row, so this many at a time.
_MOST_KEYS = {"cpu": 4096, "cuda": 131_072}


class Prefill:
    """Each layer stores all its keys before it attends, so a piece may continue another one of the same pass."""

    def __init__(self, pieces: Sequence[Piece], device: torch.device, cache: PagedKVCache | None = None) -> None:
        def joined(arrays: list[np.ndarray]) -> torch.Tensor:
            return torch.from_numpy(np.concatenate(arrays, axis=-1)).to(device, torch.long)

        self._cache = cache
        spans = [np.arange(each.start, each.start + len(each.ids)) for each in pieces]
        self.ids, self.positions = joined([each.ids for each in pieces]), joined(spans)
        self.copies = joined([each.copies for each in pieces])
        if cache:
            self._slots = joined([cache.slots(each.pages)[span] for each, span in zip(pieces, spans, strict=True)])
        starts = np.cumsum([0, *map(len, spans)])
        self._groups = [
            _Group([pieces[at] for at in members], starts[members], self.positions, cache)
            for members in _alike(pieces, _MOST_KEYS.get(device.type, _MOST_KEYS["cpu"]))
        ]

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: AttentionSpec) -> torch.Tensor:
        if self._cache:
            self._cache.write(rule.layer, self._slots, key, value)
            self._cache.copy(rule.layer, self.copies)
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for group in self._groups:
            output[group.places] = group.attend(query, key, value, rule)
        return output


class _Group:
    """Padding repeats a row's last token. Being later than every real token, it is never attended to."""

    def __init__(
        self, pieces: list[Piece], starts: np.ndarray, positions: torch.Tensor, cache: PagedKVCache | None
    ) -> None:
        lengths = np.array([len(each.ids) for each in pieces])[:, None]
        offsets, device = np.arange(lengths.max()), positions.device
        self._grid = torch.from_numpy(starts[:, None] + np.minimum(offsets, lengths - 1)).to(device)
        self._real = tuple(torch.from_numpy(each).to(device) for each in np.nonzero(offsets < lengths))
        self.places = self._grid[self._real]
        self._cache = cache if pieces[0].start else None
        if self._cache:
            width = pages_for(max(each.start + len(each.ids) for each in pieces), self._cache.page_size)
            self._table = pad([each.pages[:width] for each in pieces], 0).to(device)
            self._positions = positions[self._grid]
        self._masks: dict[object, torch.Tensor] = {}

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: AttentionSpec) -> torch.Tensor:
        if self._cache:
            read = self._cache.read(rule.layer, self._cache.index(key.shape[1], self._table))
            keys, values = (each.transpose(0, 1) for each in read)
            if rule.reach not in self._masks:
                cached = torch.arange(keys.shape[2], device=key.device)
                self._masks[rule.reach] = rule.sees(self._positions[:, :, None], cached)
        else:
            keys, values = self._rows(key), self._rows(value)
        return attend_rows(self._rows(query), keys, values, rule, self._masks.get(rule.reach)).transpose(1, 2)[
            self._real
        ]

    def _rows(self, packed: torch.Tensor) -> torch.Tensor:
        return packed.index_select(0, self._grid.flatten()).unflatten(0, self._grid.shape).transpose(1, 2)


def _alike(pieces: Sequence[Piece], most_keys: int) -> Iterator[list[int]]:
    for continuing in (False, True):
        members = [at for at, each in enumerate(pieces) if len(each.ids) and bool(each.start) == continuing]
        group: list[int] = []
        longest = 0
        for at in sorted(members, key=lambda at: -len(pieces[at].ids)):
            length = pieces[at].start + len(pieces[at].ids)
            too_short = group and len(pieces[at].ids) + 4 < _ALIKE * len(pieces[group[0]].ids)
            if too_short or (group and (len(group) + 1) * max(longest, length) > most_keys):
                yield group
                group, longest = [], 0
            group.append(at)
            longest = max(longest, length)
        if group:
            yield group
