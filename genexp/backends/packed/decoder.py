"""Continuous batching. What prompts share is computed and stored once, and a finished row's place is refilled."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

import torch

from genexp.backends import processors
from genexp.backends.batching import Budget
from genexp.backends.packed.cuda_graphs import Capture, GraphCache, cuda_capture
from genexp.backends.packed.decode_step import DecodeStep, Row
from genexp.backends.packed.kv_cache import PagedKVCache, Piece, pages_for
from genexp.backends.packed.paged_attention import KERNEL_PAGE_SIZE, Kernel
from genexp.backends.packed.prefill import Prefill
from genexp.backends.sampling import DecodingStrategy, Draw
from genexp.backends.stopping import StopConditions
from genexp.core.prefixes import in_prefix_order, shared_lengths
from genexp.models.packed_forward import PackedModel, packed_attention

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def generate(
    model: PreTrainedModel,
    device: torch.device,
    budget: Budget,
    draws: Sequence[Draw],
    todo: Sequence[int],
    *,
    strategy: DecodingStrategy,
    stopping: StopConditions,
    max_new_tokens: int,
    weights_stay: bool,
) -> Iterator[tuple[int, list[int]]]:
    """Generate the draws whose indices are in `todo`, and yield (index, new tokens) as each one finishes.

    `weights_stay` says that the weights keep their addresses between forward passes, which CUDA graphs need.
    """
    with packed_attention(model, device) as packed_model:
        tuning = tuning_for(packed_model, weights_stay)
        yield from PackedDecoder(packed_model, budget, strategy, stopping, max_new_tokens, tuning).run(draws, todo)


class Tuning(NamedTuple):
    """All that differs between devices."""

    page_size: int = 16
    steps_per_sync: int = 1
    """The host looks for finished rows this often."""
    capture: Capture | None = None
    kernel: Kernel | None = None


def tuning_for(model: PackedModel, weights_stay: bool) -> Tuning:
    if model.device.type != "cuda":
        return Tuning()
    from torch.nn.attention import varlen

    has_kernel = model.dtype != torch.float32 and {"block_table", "num_splits"} <= {
        *(varlen.varlen_attn.__kwdefaults__ or ())
    }
    capture = cuda_capture() if weights_stay else None
    return Tuning(KERNEL_PAGE_SIZE, 8, capture, Kernel()) if has_kernel else Tuning(16, 8, capture)


class _Waiting(NamedTuple):
    position: int
    draw: Draw
    shared: int


class PackedDecoder:
    """A prompt's last token is left to the decoding step, so that every token is chosen there."""

    def __init__(
        self,
        model: PackedModel,
        budget: Budget,
        strategy: DecodingStrategy,
        stopping: StopConditions,
        new_tokens: int,
        tuning: Tuning,
    ) -> None:
        self._model, self._budget, self._strategy = model, budget, strategy
        self._stopping, self._new_tokens = stopping, new_tokens
        self._tuning = tuning._replace(steps_per_sync=1, capture=None) if strategy.runs_on_host else tuning

    def run(self, draws: Sequence[Draw], todo: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
        """Yield each draw's position and new tokens as it finishes."""
        order = [todo[at] for at in in_prefix_order([draws[each].prompt.ids for each in todo])]
        shares = shared_lengths([draws[each].prompt.ids[:-1] for each in order])
        waiting = deque(_Waiting(each, draws[each], shared) for each, shared in zip(order, shares, strict=True))
        rows, tuning = min(self._budget.rows, len(waiting)), self._tuning
        length = max(len(each.draw.prompt.ids) for each in waiting) + self._new_tokens
        cache = self._cache_for(waiting, rows, length)
        with closing(GraphCache(tuning.capture)) as graphs:
            coarse = tuning.capture is not None
            step = DecodeStep(
                self._model, cache, self._strategy, graphs, tuning.kernel, rows=rows, length=length, coarse=coarse
            )
            live: list[Row] = []
            while waiting or live:
                # Refilling a few rows at a time would run prompts through small, slow passes.
                has_room = rows - len(live) >= min(len(waiting), max(1, rows // 4)) and cache.free >= cache.pages // 8
                if waiting and (has_room or not live):
                    live += self._admit(waiting, rows - len(live), cache)
                step.load(live)
                while not (finished := self._decode(step, live)):
                    pass
                for row in finished:
                    cache.release(row.pages)
                    yield row.position, row.tokens
                over = {row.position for row in finished}
                live = [row for row in live if row.position not in over]

    def _cache_for(self, waiting: Sequence[_Waiting], rows: int, length: int) -> PagedKVCache:
        size = self._tuning.page_size
        own = sorted(
            pages_for(len(each.draw.prompt.ids) + self._new_tokens, size) - each.shared // size for each in waiting
        )
        longest, affordable = pages_for(length, size), self._budget.cache_bytes // (size * self._model.measure_cache())
        # The latest sequence is kept for the next one to start from, so two must always fit.
        return PagedKVCache(max(2 * longest, min(sum(own[-rows:]) + longest, affordable)), size)

    def _admit(self, waiting: deque[_Waiting], most: int, cache: PagedKVCache) -> list[Row]:
        rows: list[Row] = []
        pieces: list[Piece] = []
        tokens = 0
        while waiting and len(rows) < most:
            position, draw, shared = waiting[0]
            if pieces and tokens + len(draw.prompt.ids) - 1 - shared > self._budget.tokens:
                self._prefill(pieces, cache)
                pieces, tokens = [], 0
            if not (piece := cache.add(draw.prompt.ids[:-1], shared, self._new_tokens)):
                break
            waiting.popleft()
            pieces.append(piece)
            tokens += len(piece.ids)
            rows.append(Row(position, draw, piece.pages, self._strategy.sampler.key(draw), self._processors(draw)))
        if pieces:
            self._prefill(pieces, cache)
        return rows

    def _prefill(self, pieces: Sequence[Piece], cache: PagedKVCache) -> None:
        step = Prefill(pieces, self._model.device, cache)
        if len(step.ids):
            self._model.hidden(step)
        else:
            for layer in cache.layers:
                cache.copy(layer, step.copies)
        cache.finish_prefill()

    def _processors(self, draw: Draw) -> object:
        _, settings, end_ids = self._strategy
        if not self._strategy.runs_on_host:
            return None
        return processors.for_one_row(settings, len(draw.prompt.ids), self._new_tokens, end_ids, self._model.device)

    def _decode(self, step: DecodeStep, live: Sequence[Row]) -> list[Row]:
        """Returns the rows that have ended."""
        steps = min(self._tuning.steps_per_sync, self._new_tokens - max(len(row.tokens) for row in live))
        finished = []
        for row, tokens in zip(live, step.advance(steps), strict=True):
            for token in tokens:
                row.tokens.append(token)
                if self._stopping.is_over(row.tokens, row.draw.prompt):
                    finished.append(row)
                    break
        return finished
