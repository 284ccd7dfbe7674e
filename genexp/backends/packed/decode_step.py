"""The decoding step: a few fixed shapes over fixed buffers, with nothing read back from the device inside it."""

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

_NEVER = 1 << 40
# A page is read once for all rows if at least one row in this many has it.
_COMMON = 8


@dataclass
class Row:
    position: int
    """Among the draws."""
    draw: Draw
    pages: np.ndarray
    key: int
    processors: Any = None
    tokens: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.draw.prompt.ids) + len(self.tokens)


class Shape(NamedTuple):
    rows: int
    own_pages: int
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
        """`rows` and `length` are the most there will be. `coarse` shapes waste more work, and need fewer graphs."""
        self._model, self._cache, self._strategy, self._graphs, self._kernel = model, cache, strategy, graphs, kernel
        self._digits = 1 if coarse else 4
        self._most = Shape(rows, width := pages_for(length, cache.page_size), min(cache.pages, _COMMON * width))

        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.long, device=model.device)

        self._numbers = zeros(6, rows)
        self._ids, self._positions, self._written, self._live, self._keys, own_start = self._numbers
        common = self._most.common_pages
        self._tables = PageTables(zeros(rows, width), zeros(rows, width), own_start, zeros(common), zeros(rows, common))
        self._history = zeros(rows, length + 1 if strategy.settings else 0)
        self._end_ids = torch.tensor(strategy.end_ids, dtype=torch.long, device=model.device)
        self._rows: list[Row] = []
        self._own_starts, self._common = np.zeros(0, np.int64), 0

    def load(self, rows: Sequence[Row]) -> None:
        """Fill the buffers, whenever a row has come or gone. The rows after these are padding."""
        self._rows, most, size = list(rows), self._most, self._cache.page_size
        pages, own = np.zeros((2, most.rows, most.own_pages), np.int64)
        for at, row in enumerate(rows):
            pages[at, : len(row.pages)] = row.pages
        users = np.bincount(pages.ravel())
        users[0] = 0
        is_common = users >= max(2, -(-len(rows) // _COMMON))
        common, counts = np.flatnonzero(is_common), is_common[pages].sum(axis=1)  # they are a row's first pages
        common_start = np.full((most.rows, most.common_pages), _NEVER)
        numbers = np.zeros(self._numbers.shape, np.int64)
        history = np.zeros(self._history.shape, np.int64)
        for at, (row, count) in enumerate(zip(rows, counts, strict=False)):
            prompt = row.draw.prompt.ids
            own[at, : most.own_pages - count] = pages[at, count:]
            common_start[at, np.searchsorted(common, pages[at, :count])] = np.arange(count) * size
            numbers[:, at] = (row.tokens or prompt)[-1], row.length - 1, len(row.tokens), 1, row.key, count * size
            if history.size:
                history[at], history[at, : row.length] = prompt[0], [*prompt, *row.tokens]
        self._own_starts, self._common = counts[: len(rows)] * size, len(common)
        tables, common = self._tables, np.pad(common, (0, most.common_pages - len(common)))
        buffers = (self._numbers, self._history, tables.pages, tables.own, tables.common, tables.common_start)
        for buffer, values in zip(buffers, (numbers, history, pages, own, common, common_start), strict=True):
            buffer.copy_(torch.from_numpy(values))

    def advance(self, steps: int) -> list[list[int]]:
        """Each row's next tokens. Only at the end does the host wait for the device."""
        longest = int((np.array([row.length for row in self._rows]) - self._own_starts).max()) + steps - 1
        exact = (len(self._rows), pages_for(longest, self._cache.page_size), self._common)
        shape = Shape(
            *(min(most, _rounded_up(each, self._digits)) for each, most in zip(exact, self._most, strict=True))
        )
        chosen = []
        for _ in range(steps):
            self._graphs.run(shape, lambda: self._step(shape), (self._numbers, self._history))
            chosen.append(self._ids[: len(self._rows)].clone())
        heartbeat.beat()
        return torch.stack(chosen, dim=1).tolist()

    def _step(self, shape: Shape) -> torch.Tensor:
        rows, own, common = shape
        ids, positions, written, live, keys, own_start = self._numbers[:, :rows]
        held = self._tables
        tables = PageTables(
            held.pages[:rows], held.own[:rows, :own], own_start, held.common[:common], held.common_start[:rows, :common]
        )
        hidden = self._model.hidden(Decode(ids, positions, tables, self._cache, self._kernel))
        logits = self._model.logits(hidden)
        if self._strategy.settings:
            logits = self._processed(logits.float(), self._history[:rows], written)
        ids.copy_(self._strategy.sampler.choose(logits, keys, written))
        positions += live
        written += live
        if self._strategy.settings:
            self._history[:rows].scatter_(1, positions[:, None], ids[:, None])
        return hidden

    def _processed(self, logits: torch.Tensor, history: torch.Tensor, written: torch.Tensor) -> torch.Tensor:
        settings = self._strategy.settings
        if self._strategy.runs_on_host:
            for at, row in enumerate(self._rows):
                logits[at] = row.processors(history[at, None, : row.length], logits[at, None])[0]
            return logits
        if "repetition_penalty" in settings:
            logits = processors.penalise_repeats(logits, history, settings["repetition_penalty"])
        if "min_new_tokens" in settings:
            too_soon = written[:, None] < settings["min_new_tokens"]
            logits[:, self._end_ids] = logits[:, self._end_ids].masked_fill(too_soon, -torch.inf)
        return logits


def _rounded_up(count: int, digits: int) -> int:
    """To that many binary digits."""
    unit = 1 << max(0, count.bit_length() - digits)
    return -(-count // unit) * unit
