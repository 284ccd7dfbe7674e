"""The prefill: one forward pass over the uncached pieces of many sequences, packed end to end in one row."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from genexp.backends.batching import pages_for
from genexp.backends.packed.kv_cache import PagedKVCache, Piece
from genexp.codecs.codec import pad
from genexp.models.attention import AttentionSpec, Step, attend_rows

# Pieces attend together while none is shorter than this fraction of the longest, give or take a few tokens.
_LENGTH_SLACK = 4
_MIN_LENGTH_RATIO = 0.7
# Every row of a group gets a copy of its cached keys. This limits their number in one group.
_MAX_KEYS = {"cpu": 4096, "cuda": 131_072}


class Prefill:
    """An attention `Step` for a prefill.

    Every layer stores all its keys before it attends, so a piece may continue another piece of the same pass.
    """

    def __init__(self, pieces: Sequence[Piece], device: torch.device, cache: PagedKVCache | None = None) -> None:
        def concatenated(arrays: list[np.ndarray]) -> torch.Tensor:
            return torch.from_numpy(np.concatenate(arrays, axis=-1)).to(device, torch.long)

        self._cache = cache
        spans = [np.arange(piece.start, piece.start + len(piece.ids)) for piece in pieces]
        self.ids = concatenated([piece.ids for piece in pieces])
        self.positions = concatenated(spans)
        self.copies = concatenated([piece.copies for piece in pieces])
        if cache:
            self._slots = concatenated(
                [cache.slots(piece.pages)[span] for piece, span in zip(pieces, spans, strict=True)]
            )
        starts = np.cumsum([0, *map(len, spans)])
        self._groups = [
            _AttentionGroup([pieces[index] for index in members], starts[members], self.positions, cache)
            for members in _group_by_length(pieces, _MAX_KEYS.get(device.type, _MAX_KEYS["cpu"]))
        ]

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spec: AttentionSpec) -> torch.Tensor:
        if self._cache:
            self._cache.write(spec.layer, self._slots, key, value)
            self._cache.copy(spec.layer, self.copies)
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for group in self._groups:
            output[group.token_indices] = group.attend(query, key, value, spec)
        return output


class SharedPass:
    """A prefill and a decoding step in one forward pass. The step's tokens come last, and may continue the pieces."""

    def __init__(self, prefill: Prefill, decode: Step) -> None:
        self._prefill, self._decode = prefill, decode
        self.ids = torch.cat([prefill.ids, decode.ids])
        self.positions = torch.cat([prefill.positions, decode.positions])

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spec: AttentionSpec) -> torch.Tensor:
        cut = len(self._prefill.ids)
        prefilled = self._prefill.attend(query[:cut], key[:cut], value[:cut], spec)
        return torch.cat([prefilled, self._decode.attend(query[cut:], key[cut:], value[cut:], spec)])


def in_parts(piece: Piece, max_tokens: int) -> list[Piece]:
    """Cut a piece into parts of at most `max_tokens`, each of which continues the one before it."""
    parts = [piece._replace(ids=piece.ids[:max_tokens])]
    for offset in range(max_tokens, len(piece.ids), max_tokens):
        parts.append(Piece(piece.ids[offset : offset + max_tokens], piece.start + offset, piece.pages))
    return parts


def in_passes(pieces: Sequence[Piece], max_tokens: int) -> list[list[Piece]]:
    """Group pieces, in order, into forward passes of at most `max_tokens`. A longer piece has a pass of its own."""
    passes: list[list[Piece]] = []
    tokens = 0
    for piece in pieces:
        if not passes or tokens + len(piece.ids) > max_tokens:
            passes.append([])
            tokens = 0
        passes[-1].append(piece)
        tokens += len(piece.ids)
    return passes


class _AttentionGroup:
    """Pieces of similar length, which attend as one padded batch.

    Padding repeats a piece's last token. It comes after every real token, so the causal mask hides it.
    """

    def __init__(
        self, pieces: list[Piece], starts: np.ndarray, positions: torch.Tensor, cache: PagedKVCache | None
    ) -> None:
        lengths = np.array([len(piece.ids) for piece in pieces])[:, None]
        offsets = np.arange(lengths.max())
        device = positions.device
        self._padded_indices = torch.from_numpy(starts[:, None] + np.minimum(offsets, lengths - 1)).to(device)
        self._unpadded = tuple(torch.from_numpy(axis).to(device) for axis in np.nonzero(offsets < lengths))
        self.token_indices = self._padded_indices[self._unpadded]
        self._cache = cache if pieces[0].start else None
        if self._cache:
            width = pages_for(max(piece.start + len(piece.ids) for piece in pieces), self._cache.page_size)
            self._table = pad([piece.pages[:width] for piece in pieces], 0).to(device)
            self._positions = positions[self._padded_indices]
        self._masks: dict[object, torch.Tensor] = {}

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spec: AttentionSpec) -> torch.Tensor:
        if self._cache:
            read = self._cache.read(spec.layer, self._cache.index(key.shape[1], self._table))
            keys, values = (states.transpose(0, 1) for states in read)
            if spec.reach not in self._masks:
                cached = torch.arange(keys.shape[2], device=key.device)
                self._masks[spec.reach] = spec.mask(self._positions[:, :, None], cached)
        else:
            keys, values = self._padded_rows(key), self._padded_rows(value)
        output = attend_rows(self._padded_rows(query), keys, values, spec, self._masks.get(spec.reach))
        return output.transpose(1, 2)[self._unpadded]

    def _padded_rows(self, packed: torch.Tensor) -> torch.Tensor:
        """From (tokens, heads, head size) for the whole pass, return this group's (rows, heads, length, head size)."""
        return (
            packed.index_select(0, self._padded_indices.flatten())
            .unflatten(0, self._padded_indices.shape)
            .transpose(1, 2)
        )


def _group_by_length(pieces: Sequence[Piece], max_keys: int) -> Iterator[list[int]]:
    """Yield groups of indices into `pieces`. Those that continue a cached prefix never mix with those that don't."""
    for continuing in (False, True):
        members = [index for index, piece in enumerate(pieces) if len(piece.ids) and bool(piece.start) == continuing]
        group: list[int] = []
        longest = 0
        for index in sorted(members, key=lambda index: -len(pieces[index].ids)):
            length = pieces[index].start + len(pieces[index].ids)
            too_short = group and len(pieces[index].ids) + _LENGTH_SLACK < _MIN_LENGTH_RATIO * len(pieces[group[0]].ids)
            too_many_keys = group and (len(group) + 1) * max(longest, length) > max_keys
            if too_short or too_many_keys:
                yield group
                group, longest = [], 0
            group.append(index)
            longest = max(longest, length)
        if group:
            yield group
