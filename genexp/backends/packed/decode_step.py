"""The decoding step, which generates one token for every row of the batch.

It works in place on fixed buffers, comes in few shapes and never waits for the device, so that it can be replayed
as a CUDA graph.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from genexp.backends import processors
from genexp.backends.packed.cuda_graphs import GraphCache
from genexp.backends.packed.kv_cache import PagedKVCache, pages_for
from genexp.backends.packed.paged_attention import Decode, Kernel, PageTables
from genexp.backends.sampling import DecodingStrategy, Draw
from genexp.core import heartbeat
from genexp.models.packed_forward import PackedModel

_UNREACHABLE_POSITION = 1 << 40
# A page counts as common, and is read once for all rows, if at least one row in this many has it.
_COMMON_PAGE_RATIO = 8


@dataclass
class Row:
    """A sequence that is being generated."""

    position: int
    """The index of `draw` among all draws."""
    draw: Draw
    pages: np.ndarray
    key: int
    """The key of this row's random numbers, from `Sampler.key`."""
    processors: Any = None
    tokens: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.draw.prompt.ids) + len(self.tokens)


class _RowState(NamedTuple):
    """What the device knows of the rows. A field is a tensor with an entry per row, or one row's number."""

    last_token: Any
    position: Any
    generated: Any
    is_live: Any
    """1 for a real row, and 0 for a padding row, which never advances."""
    random_key: Any
    private_start: Any


class Shape(NamedTuple):
    """How much of the buffers a step uses. Every shape needs a CUDA graph of its own."""

    rows: int
    private_pages: int
    common_pages: int


class DecodeStep:
    def __init__(
        self,
        model: PackedModel,
        cache: PagedKVCache,
        strategy: DecodingStrategy,
        graphs: GraphCache,
        kernel: Kernel | None,
        *,
        rows: int,
        length: int,
        coarse: bool,
    ) -> None:
        """The buffers hold up to `rows` rows of up to `length` tokens.

        With `coarse`, shapes are rounded up to powers of two. That wastes more work, and needs fewer graphs.
        """
        self._model, self._cache, self._strategy = model, cache, strategy
        self._graphs, self._kernel = graphs, kernel
        self._shape_bits = 1 if coarse else 4
        pages_per_row = pages_for(length, cache.page_size)
        common_pages = min(cache.pages, _COMMON_PAGE_RATIO * pages_per_row)
        self._max_shape = Shape(rows, pages_per_row, common_pages)

        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.long, device=model.device)

        # The numbers of all rows lie in one tensor, so that one copy takes them to the device.
        self._row_state = zeros(len(_RowState._fields), rows)
        state = _RowState(*self._row_state)
        self._last_tokens = state.last_token
        self._tables = PageTables(
            pages=zeros(rows, pages_per_row),
            private=zeros(rows, pages_per_row),
            private_start=state.private_start,
            common=zeros(common_pages),
            common_start=zeros(rows, common_pages),
        )
        # Only logits processors need the tokens so far.
        self._history = zeros(rows, length + 1 if strategy.settings else 0)
        self._end_ids = torch.tensor(strategy.end_ids, dtype=torch.long, device=model.device)
        self._rows: list[Row] = []
        self._private_starts = np.zeros(0, np.int64)
        self._common_count = 0

    def load(self, rows: Sequence[Row]) -> None:
        """Fill the buffers with these rows, and the rest with padding. Call this whenever a row has come or gone."""
        self._rows = list(rows)
        max_shape = self._max_shape
        page_size = self._cache.page_size
        pages = np.zeros((max_shape.rows, max_shape.private_pages), np.int64)
        for index, row in enumerate(rows):
            pages[index, : len(row.pages)] = row.pages

        rows_per_page = np.bincount(pages.ravel())
        rows_per_page[0] = 0  # Page 0 is padding.
        is_common = rows_per_page >= max(2, math.ceil(len(rows) / _COMMON_PAGE_RATIO))
        common = np.flatnonzero(is_common)
        # Rows share only prefixes, so a row's common pages are its first ones.
        common_counts = is_common[pages].sum(axis=1)[: len(rows)]

        private = np.zeros_like(pages)
        common_start = np.full((max_shape.rows, max_shape.common_pages), _UNREACHABLE_POSITION)
        row_state = np.zeros(self._row_state.shape, np.int64)
        history = np.zeros(self._history.shape, np.int64)
        for index, (row, count) in enumerate(zip(rows, common_counts, strict=True)):
            prompt = row.draw.prompt.ids
            private[index, : max_shape.private_pages - count] = pages[index, count:]
            common_start[index, np.searchsorted(common, pages[index, :count])] = np.arange(count) * page_size
            row_state[:, index] = _RowState(
                last_token=(row.tokens or prompt)[-1],
                position=row.length - 1,
                generated=len(row.tokens),
                is_live=1,
                random_key=row.key,
                private_start=count * page_size,
            )
            if history.size:
                history[index] = prompt[
                    0
                ]  # Padding with a token that the row has leaves its repetition penalty as it is.
                history[index, : row.length] = [*prompt, *row.tokens]
        self._private_starts = common_counts * page_size
        self._common_count = len(common)

        for buffer, values in (
            (self._row_state, row_state),
            (self._history, history),
            (self._tables.pages, pages),
            (self._tables.private, private),
            (self._tables.common, np.pad(common, (0, max_shape.common_pages - len(common)))),
            (self._tables.common_start, common_start),
        ):
            buffer.copy_(torch.from_numpy(values))

    def advance(self, steps: int) -> list[list[int]]:
        """Return each row's next `steps` tokens. The host waits for the device only at the end."""
        longest = int((np.array([row.length for row in self._rows]) - self._private_starts).max()) + steps - 1
        exact = (len(self._rows), pages_for(longest, self._cache.page_size), self._common_count)
        shape = Shape(
            *(
                min(limit, _rounded_up(size, self._shape_bits))
                for size, limit in zip(exact, self._max_shape, strict=True)
            )
        )
        chosen = []
        for _ in range(steps):
            self._graphs.run(shape, lambda: self._step(shape), (self._row_state, self._history))
            chosen.append(self._last_tokens[: len(self._rows)].clone())
        heartbeat.beat()
        return torch.stack(chosen, dim=1).tolist()

    def _step(self, shape: Shape) -> torch.Tensor:
        """Generate one token for every row, in place, and return the hidden states by which a graph is checked."""
        rows = shape.rows
        state = _RowState(*self._row_state[:, :rows])
        tables = PageTables(
            pages=self._tables.pages[:rows],
            private=self._tables.private[:rows, : shape.private_pages],
            private_start=state.private_start,
            common=self._tables.common[: shape.common_pages],
            common_start=self._tables.common_start[:rows, : shape.common_pages],
        )
        hidden = self._model.hidden(Decode(state.last_token, state.position, tables, self._cache, self._kernel))
        logits = self._model.logits(hidden)
        if self._strategy.settings:
            logits = self._apply_logits_processors(logits.float(), self._history[:rows], state.generated)
        state.last_token.copy_(self._strategy.sampler.choose(logits, state.random_key, state.generated))
        state.position.add_(state.is_live)
        state.generated.add_(state.is_live)
        if self._strategy.settings:
            self._history[:rows].scatter_(1, state.position[:, None], state.last_token[:, None])
        return hidden

    def _apply_logits_processors(
        self, logits: torch.Tensor, history: torch.Tensor, generated_counts: torch.Tensor
    ) -> torch.Tensor:
        settings = self._strategy.settings
        if self._strategy.runs_on_host:
            for index, row in enumerate(self._rows):
                logits[index] = row.processors(history[index, None, : row.length], logits[index, None])[0]
            return logits
        if "repetition_penalty" in settings:
            logits = processors.penalise_repeats(logits, history, settings["repetition_penalty"])
        if "min_new_tokens" in settings:
            too_soon = generated_counts[:, None] < settings["min_new_tokens"]
            logits[:, self._end_ids] = logits[:, self._end_ids].masked_fill(too_soon, -torch.inf)
        return logits


def _rounded_up(count: int, bits: int) -> int:
    """Round `count` up to a number with at most this many significant bits."""
    unit = 1 << max(0, count.bit_length() - bits)
    return -(-count // unit) * unit
