"""The decoding step, which generates one token for every row of the batch.

It works in place on fixed buffers, comes in few shapes and never waits for the device, so that it can be replayed
as a CUDA graph.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from genexp.backends import processors
from genexp.backends.batching import pages_for
from genexp.backends.packed.cuda_graphs import GraphCache
from genexp.backends.packed.kv_cache import PagedKVCache
from genexp.backends.packed.paged_attention import Decode, Kernel, PageTables
from genexp.backends.packed.prefill import Prefill, SharedPass
from genexp.backends.packed.scheduler import Row
from genexp.backends.sampling import DecodingStrategy
from genexp.core import heartbeat
from genexp.models.packed_forward import PackedModel

_UNREACHABLE_POSITION = 1 << 40
# A page counts as common, and is read once for all rows, if at least one row in this many has it.
_COMMON_PAGE_RATIO = 8
# A step of fewer rows takes no less time on a GPU.
_MIN_GRAPH_ROWS = 8
# A new graph costs several steps. A larger one stands in for it until it has been wanted for this many.
_STEPS_BEFORE_NEW_GRAPH = 64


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


class GraphShapes:
    """Picks a few shapes to stand for all that are needed."""

    def __init__(self, largest: Shape) -> None:
        self._largest = largest
        self._in_use: list[Shape] = []
        self._steps_wanted: Counter[Shape] = Counter()

    def covering(self, needed: Shape, steps: int) -> Shape:
        """Return the shape in which to run `steps` steps that need this much."""
        padded = needed._replace(rows=max(needed.rows, _MIN_GRAPH_ROWS))
        wanted = Shape(*map(min, map(_next_power_of_two, padded), self._largest))
        self._steps_wanted[wanted] += steps
        large_enough = [shape for shape in self._in_use if all(np.greater_equal(shape, wanted))]
        if large_enough and (wanted in large_enough or self._steps_wanted[wanted] <= _STEPS_BEFORE_NEW_GRAPH):
            return min(large_enough)
        self._in_use.append(wanted)
        return wanted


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
        prompt_length: int,
        max_new_tokens: int,
        always_pad: bool,
    ) -> None:
        """The buffers hold up to `rows` rows, with prompts of up to `prompt_length` tokens.

        With `always_pad`, steps have the shapes of graphs even where no graph runs, so that they round alike.
        """
        self._model, self._cache, self._strategy = model, cache, strategy
        self._graphs, self._kernel, self._always_pad = graphs, kernel, always_pad
        length = prompt_length + max_new_tokens
        pages_per_row = pages_for(length, cache.page_size)
        self._prompt_pages = pages_for(prompt_length, cache.page_size)
        common_pages = min(cache.pages, _COMMON_PAGE_RATIO * self._prompt_pages)  # Rows share only their prompts.
        self._max_shape = Shape(rows, pages_per_row, common_pages)
        self._graph_shapes = GraphShapes(self._max_shape)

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
        # These are the rows in the buffers, in the buffers' order, each with the pages that it had then.
        self._loaded: dict[Row, np.ndarray] = {}
        self._private_starts = np.zeros(0, np.int64)
        self._common_count = 0
        self._has_run = False

    def advance(self, rows: Sequence[Row], steps: int, prefill: Prefill | None = None) -> dict[Row, list[int]]:
        """Return each row's next `steps` tokens. The host waits for the device only at the end.

        A `prefill` shares the first step's forward pass.
        """
        if len(rows) != len(self._loaded) or any(self._loaded.get(row) is not row.pages for row in rows):
            self._load(rows)
        lengths = np.array([row.length for row in self._loaded]) + steps - 1
        widths = -(-(lengths - self._private_starts) // self._cache.page_size)
        # The kernel checks itself in the first step, which no graph can record.
        is_checking_kernel = self._kernel is not None and not self._has_run
        if (self._graphs.enabled or self._always_pad) and not is_checking_kernel:
            width = self._max_shape.private_pages if self._uses_only_kernel else int(widths[0])
            shape = self._graph_shapes.covering(Shape(len(rows), width, self._common_count), steps)
            row_widths, history_length = self._widest_possible(shape), self._history.shape[1]
        else:
            shape = Shape(len(rows), int(widths[0]), self._common_count)
            row_widths, history_length = widths.tolist(), int(lengths.max()) + 1

        work = functools.partial(self._step, shape, row_widths, history_length)
        chosen = []
        for index in range(steps):
            if prefill and index == 0:
                work(prefill)
            elif is_checking_kernel:
                work()
            else:
                self._graphs.run(shape, work, (self._row_state, self._history))
            chosen.append(self._last_tokens[: len(rows)].clone())
        self._has_run = True
        heartbeat.beat()
        new_tokens = dict(zip(self._loaded, torch.stack(chosen, dim=1).tolist(), strict=True))
        if is_checking_kernel and not self._uses_only_kernel:
            self.unload()  # The tables were made for the kernel, without common pages.
        return new_tokens

    def unload(self) -> None:
        """Forget what the buffers hold, so that the next step fills them anew."""
        self._loaded = {}

    @property
    def _uses_only_kernel(self) -> bool:
        """If so, nothing but the number of rows shapes a step."""
        return self._kernel is not None and not self._kernel.obstacle

    def _widest_possible(self, shape: Shape) -> list[int]:
        """Return how many private pages each row can have at most, in any step of this shape.

        The longest rows come first, and beyond its prompt a row's pages are its own. So the nth row can hold no more
        than an nth of the cache.
        """
        places = np.arange(1, shape.rows + 1)
        return np.minimum(shape.private_pages, self._prompt_pages + self._cache.pages // places).tolist()

    def _load(self, rows: Sequence[Row]) -> None:
        """Fill the buffers with these rows, those with the most private tokens first, and the rest with padding."""
        max_shape, page_size = self._max_shape, self._cache.page_size
        pages = np.zeros((max_shape.rows, max_shape.private_pages), np.int64)
        for index, row in enumerate(rows):
            pages[index, : len(row.pages)] = row.pages

        rows_per_page = np.bincount(pages.ravel())
        rows_per_page[0] = 0  # Page 0 is padding.
        is_common = rows_per_page >= max(2, math.ceil(len(rows) / _COMMON_PAGE_RATIO))
        is_common &= not self._uses_only_kernel  # The kernel reads all of a row's pages alike.
        common = np.flatnonzero(is_common)
        # Rows share only prefixes, so a row's common pages are its first ones.
        common_counts = is_common[pages[: len(rows)]].sum(axis=1)

        lengths = np.array([row.length for row in rows])
        order = np.argsort(common_counts * page_size - lengths, kind="stable")
        rows = [rows[index] for index in order]
        pages[: len(rows)], common_counts, lengths = pages[order], common_counts[order], lengths[order]

        private = pages.copy()
        common_start = np.full((max_shape.rows, max_shape.common_pages), _UNREACHABLE_POSITION)
        for index in np.flatnonzero(common_counts).tolist():
            count = common_counts[index]
            private[index] = 0
            private[index, : max_shape.private_pages - count] = pages[index, count:]
            common_start[index, np.searchsorted(common, pages[index, :count])] = np.arange(count) * page_size
        row_state = np.zeros(self._row_state.shape, np.int64)
        row_state[:, : len(rows)] = _RowState(
            last_token=[(row.tokens or row.draw.prompt.ids)[-1] for row in rows],
            position=lengths - 1,
            generated=[len(row.tokens) for row in rows],
            is_live=np.ones_like(lengths),
            random_key=[row.key for row in rows],
            private_start=common_counts * page_size,
        )
        for buffer, values in (
            (self._row_state, row_state),
            (self._tables.pages, pages),
            (self._tables.private, private),
            (self._tables.common, np.pad(common, (0, max_shape.common_pages - len(common)))),
            (self._tables.common_start, common_start),
        ):
            buffer.copy_(torch.from_numpy(values), non_blocking=True)
        if self._strategy.settings:
            self._load_history(rows)
        self._loaded = {row: row.pages for row in rows}
        self._private_starts = common_counts * page_size
        self._common_count = len(common)

    def _load_history(self, rows: Sequence[Row]) -> None:
        """Put the rows' tokens into the history. Those of rows that it already holds are only moved, on the device."""
        old_places = {row: place for place, row in enumerate(self._loaded)}
        sources = torch.tensor([old_places.get(row, 0) for row in rows])
        self._history[: len(rows)] = self._history[sources.to(self._model.device, non_blocking=True)]
        for place, row in enumerate(rows):
            if row not in old_places:
                ids = row.ids
                # Padding with a token that the row has leaves its repetition penalty as it is.
                self._history[place].fill_(int(ids[0]))
                self._history[place, : len(ids)].copy_(torch.from_numpy(ids), non_blocking=True)

    def _step(
        self, shape: Shape, widths: Sequence[int], history_length: int, prefill: Prefill | None = None
    ) -> torch.Tensor:
        """Generate one token for every row, in place, and return the hidden states by which a graph is checked."""
        rows = shape.rows
        state = _RowState(*self._row_state[:, :rows])
        tables = PageTables(
            pages=self._tables.pages[:rows],
            private=self._tables.private[:rows, : shape.private_pages],
            private_start=state.private_start,
            common=self._tables.common[: shape.common_pages],
            common_start=self._tables.common_start[:rows, : shape.common_pages],
            widths=widths,
        )
        decode = Decode(state.last_token, state.position, tables, self._cache, self._kernel)
        hidden = self._model.hidden(SharedPass(prefill, decode) if prefill else decode)[-rows:]
        logits = self._model.logits(hidden)
        history = self._history[:rows, :history_length]
        if self._strategy.settings:
            logits = self._apply_logits_processors(logits.float(), history, state)
        chosen = self._strategy.sampler.choose(logits, state.random_key, state.generated, self._graphs.enabled)
        state.last_token.copy_(chosen)
        state.position.add_(state.is_live)
        state.generated.add_(state.is_live)
        if self._strategy.settings:
            history.scatter_(1, state.position[:, None], state.last_token[:, None])
        return hidden

    def _apply_logits_processors(self, logits: torch.Tensor, history: torch.Tensor, state: _RowState) -> torch.Tensor:
        settings = self._strategy.settings
        if self._strategy.runs_on_host:
            for index, row in enumerate(self._loaded):
                logits[index] = row.processors(history[index, None, : row.length], logits[index, None])[0]
            return logits
        if "repetition_penalty" in settings:
            logits = processors.penalise_repeats(logits, history, settings["repetition_penalty"])
        if "no_repeat_ngram_size" in settings:
            logits = processors.ban_repeated_ngrams(logits, history, state.position, settings["no_repeat_ngram_size"])
        if "min_new_tokens" in settings:
            too_soon = state.generated[:, None] < settings["min_new_tokens"]
            logits[:, self._end_ids] = logits[:, self._end_ids].masked_fill(too_soon, -torch.inf)
        return logits


def _next_power_of_two(count: int) -> int:
    """Round `count` up to a power of two. Zero stays zero."""
    return count and 1 << (count - 1).bit_length()
