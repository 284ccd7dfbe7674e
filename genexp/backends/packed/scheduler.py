"""Deciding which rows are decoded, and which pages of the KV cache they hold. This runs on the host alone.

A row gets pages as it grows. When none is left, finished rows that were kept for a later turn give up theirs. After
that the youngest row is dropped: it keeps its tokens, gives up its pages, and is prefilled again when there is room.
The oldest row is never dropped, so decoding always moves on.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from genexp.backends.batching import pages_for
from genexp.backends.packed.kv_cache import PagedKVCache, Piece
from genexp.backends.packed.prefix_cache import PrefixCache
from genexp.backends.sampling import Draw
from genexp.core.errors import GenexpError
from genexp.core.prefixes import shared_length

_NO_TOKENS = np.empty(0, np.int64)
# Every row is promised room for at least this many more tokens before another row may start.
_MIN_HEADROOM = 16
# Where a prefill is cheap, the headroom is a row's tokens so far divided by this.
_HEADROOM_DIVISOR = 32


@dataclass(eq=False)
class Row:
    """A sequence that is being generated, or that waits for its turn."""

    position: int
    """The index of `draw` among all draws."""
    draw: Draw
    key: int
    """The key of this row's random numbers, from `Sampler.key`."""
    pages: np.ndarray = field(default_factory=lambda: _NO_TOKENS)
    processors: Any = None
    tokens: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.draw.prompt.ids) + len(self.tokens)

    @property
    def ids(self) -> np.ndarray:
        """The prompt and the answer so far."""
        return np.concatenate([self.draw.prompt.ids, np.array(self.tokens, np.int64)])

    @property
    def shareable(self) -> np.ndarray:
        """The tokens whose keys and values another row may use. The prompt's last one belongs to a decoding step."""
        return self.draw.prompt.ids[:-1]


class Scheduler:
    """Before each run of up to `_MIN_HEADROOM` steps, call `make_room` and then `admit`."""

    def __init__(
        self,
        rows: Iterable[Row],
        cache: PagedKVCache,
        *,
        max_rows: int,
        max_new_tokens: int,
        cheap_prefill: bool,
        prefixes: PrefixCache | None = None,
    ) -> None:
        """With `cheap_prefill` the cache is filled, at the price of dropping more rows later.

        With `prefixes`, a row starts from a finished row that is kept there, and is kept there when it finishes.
        `prefixes.cache` must be `cache`.
        """
        self.waiting = deque(rows)
        self.live: list[Row] = []
        self.drops = 0
        self._cache, self._max_rows, self._max_new_tokens = cache, max_rows, max_new_tokens
        self._cheap_prefill = cheap_prefill
        self._finished_rows = self._finished_tokens = 0
        # These are the shareable tokens of the cache's previous sequence, which the next one can start from.
        self._previous = _NO_TOKENS
        self._prefixes = prefixes
        if prefixes is not None:
            self._forget_previous()  # The cache still holds the previous sequence of the last `generate` call.
            # Looking a prefix up makes it the last to be evicted. So the first waiting row's is looked up last.
            for row in reversed(self.waiting):
                prefixes.shared_with(row.shareable)

    def make_room(self, steps: int) -> None:
        """Give every live row the pages for `steps` more tokens, dropping rows if need be."""
        self.live.sort(key=lambda row: -len(row.tokens))
        index, previous_is_live = 0, False
        while index < len(self.live):
            row = self.live[index]
            missing = self._missing_pages(row, len(row.tokens) + steps)
            if missing <= self._cache.free:
                if missing:
                    row.pages = self._cache.extended(row.pages, missing)
                index += 1
            elif self._evict_kept_row():
                continue
            elif not previous_is_live:  # The oldest row's prompt takes no extra pages, and outlasts the other rows.
                self._continue_from(self.live[0])
                self._cache.finish_prefill()
                previous_is_live = True
            elif len(self.live) > 1:
                self._drop_youngest()
            else:
                raise self._too_long(row)

    def admit(self) -> list[tuple[Row, Piece]]:
        """Start waiting rows as far as there is room. Return them, each with the piece that has to be prefilled."""
        computed = list(self.live)
        promised = sum(self._missing_pages(row, self._expected_tokens(row)) for row in computed)
        admitted: list[tuple[Row, Piece]] = []
        while self.waiting and len(self.live) < self._max_rows:
            row = self.waiting[0]
            # In the queue's order the previous row is the best one to start from, unless a drop came between them.
            if not admitted or row.tokens or admitted[-1][0].tokens:
                self._continue_closest(row, computed)
            self._continue_earlier_turn(row)
            shared = shared_length(self._previous, row.shareable)
            new_tokens = self._expected_tokens(row) - len(row.tokens)
            piece = self._cache.add(row.ids[:-1], shared, new_tokens, keep_free=promised)
            while piece is None and self._evict_kept_row():
                piece = self._cache.add(row.ids[:-1], shared, new_tokens, keep_free=promised)
            if piece is None and not self.live:
                piece = self._add_to_empty_cache(row)
            if piece is None:
                break
            row.pages, self._previous = piece.pages, row.shareable
            self.live.append(self.waiting.popleft())
            admitted.append((row, piece))
        self._cache.finish_prefill()
        return admitted

    def is_worth_refilling(self) -> bool:
        """Whether enough of the batch and of the cache is free. Small prefills are slow."""
        min_rows = max(1, self._max_rows // (16 if self._cheap_prefill else 4))
        has_free_rows = self._max_rows - len(self.live) >= min(len(self.waiting), min_rows)
        can_evict = self._prefixes is not None and not self._prefixes.is_empty
        has_free_pages = can_evict or self._cache.free >= self._cache.pages // 8
        return not self.live or (has_free_rows and has_free_pages)

    @property
    def mean_answer(self) -> int | None:
        """The mean number of tokens in the finished answers, or None if there are none."""
        return self._finished_tokens // self._finished_rows if self._finished_rows else None

    def finish(self, row: Row) -> None:
        self.live.remove(row)
        if self._prefixes is None:
            self._cache.release(row.pages)
        else:
            self._prefixes.keep(row.ids[:-1], row.pages)  # The newest token has no keys and values.
        self._finished_rows += 1
        self._finished_tokens += len(row.tokens)

    def drop_all(self) -> None:
        """Drop every row, so that nothing in the cache is used again."""
        self._forget_previous()
        while self._evict_kept_row():
            pass
        while self.live:
            self._drop_youngest()

    def _expected_tokens(self, row: Row) -> int:
        """Return the length of answer that this row should have room for before another row starts."""
        generated = len(row.tokens)
        if self._cheap_prefill:
            expected = generated + generated // _HEADROOM_DIVISOR
        elif self._finished_rows <= len(self.live):  # The first to finish are the shortest, and so no fair sample.
            expected = self._max_new_tokens
        else:
            expected = 2 * max(generated, self.mean_answer or 0)
        return min(self._max_new_tokens, max(expected, generated + _MIN_HEADROOM))

    def _missing_pages(self, row: Row, answer_tokens: int) -> int:
        """Return how many more pages the row needs for an answer of this length."""
        # The newest token has no keys and values yet.
        slots = len(row.draw.prompt.ids) + min(answer_tokens, self._max_new_tokens) - 1
        return max(0, pages_for(slots, self._cache.page_size) - len(row.pages))

    def _continue_closest(self, row: Row, computed: list[Row]) -> None:
        """If one of the `computed` rows shares more with `row` than the previous sequence does, put it in its place."""
        best, longest = None, shared_length(self._previous, row.shareable)
        for other in computed:
            shared = shared_length(other.shareable, row.shareable)
            if shared > longest:
                best, longest = other, shared
        if best:
            self._continue_from(best)

    def _continue_earlier_turn(self, row: Row) -> None:
        """If a finished row shares more with `row` than the previous sequence does, put it in its place."""
        prefix = self._prefixes.shared_with(row.shareable) if self._prefixes else None
        if prefix and len(prefix.ids) > shared_length(self._previous, row.shareable):
            self._cache.continue_from(prefix.pages, len(prefix.ids))
            self._previous = prefix.ids

    def _continue_from(self, row: Row) -> None:
        self._cache.continue_from(row.pages, len(row.shareable))
        self._previous = row.shareable

    def _add_to_empty_cache(self, row: Row) -> Piece:
        """Give the only row as much of the room that it expects as the cache has."""
        self._forget_previous()
        room = self._cache.pages * self._cache.page_size - (row.length - 1)
        piece = self._cache.add(row.ids[:-1], 0, min(room, self._expected_tokens(row) - len(row.tokens)))
        if piece is None or room < min(_MIN_HEADROOM, self._max_new_tokens - len(row.tokens)):
            raise self._too_long(row)
        return piece

    def _forget_previous(self) -> None:
        self._cache.continue_from(_NO_TOKENS, 0)
        self._cache.finish_prefill()
        self._previous = _NO_TOKENS

    def _evict_kept_row(self) -> bool:
        """Release the pages of one finished row. Return False if none is kept."""
        if self._prefixes is None or self._prefixes.is_empty:
            return False
        self._prefixes.evict_oldest()
        return True

    def _drop_youngest(self) -> None:
        row = self.live.pop()
        self._cache.release(row.pages)
        row.pages = _NO_TOKENS
        self.waiting.appendleft(row)
        self.drops += 1

    def _too_long(self, row: Row) -> GenexpError:
        return GenexpError(
            f"{row.draw.prompt.origin}: out of memory while evaluating. After {len(row.tokens)} new tokens, this row "
            "alone fills the KV cache. Lower `generate.max_new_tokens`, or use `fsdp.eval_weights=sharded`."
        )
