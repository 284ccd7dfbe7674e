"""Generation with continuous batching: when a row finishes, a waiting prompt takes its place in the batch."""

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

_STEPS_PER_SYNC_ON_CUDA = 8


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
    """The decoder's settings that depend on the device. The defaults suit a CPU."""

    page_size: int = 16
    steps_per_sync: int = 1
    """The host waits for the device, and looks for finished rows, once in this many steps."""
    capture: Capture | None = None
    kernel: Kernel | None = None


def tuning_for(model: PackedModel, weights_stay: bool) -> Tuning:
    if model.device.type != "cuda":
        return Tuning()
    from torch.nn.attention import varlen

    capture = cuda_capture() if weights_stay else None
    tuning = Tuning(steps_per_sync=_STEPS_PER_SYNC_ON_CUDA, capture=capture)
    # The paged kernel needs half precision and a recent torch.
    kernel_options = set(varlen.varlen_attn.__kwdefaults__ or ())
    if model.dtype != torch.float32 and {"block_table", "num_splits"} <= kernel_options:
        return tuning._replace(page_size=KERNEL_PAGE_SIZE, kernel=Kernel())
    return tuning


class _Waiting(NamedTuple):
    """A draw that has no place in the batch yet."""

    position: int
    draw: Draw
    shared: int
    """How many tokens the prompt shares with the one before it in the queue."""


class PackedDecoder:
    """Alternates prefills and decoding steps.

    A prefill leaves out the prompt's last token, so that every new token is chosen in a decoding step.
    """

    def __init__(
        self,
        model: PackedModel,
        budget: Budget,
        strategy: DecodingStrategy,
        stopping: StopConditions,
        max_new_tokens: int,
        tuning: Tuning,
    ) -> None:
        self._model, self._budget, self._strategy = model, budget, strategy
        self._stopping, self._max_new_tokens = stopping, max_new_tokens
        self._tuning = tuning._replace(steps_per_sync=1, capture=None) if strategy.runs_on_host else tuning

    def run(self, draws: Sequence[Draw], todo: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
        """Yield each draw's position and new tokens as it finishes."""
        waiting = _queue_in_prefix_order(draws, todo)
        tuning = self._tuning
        rows = min(self._budget.rows, len(waiting))
        length = max(len(request.draw.prompt.ids) for request in waiting) + self._max_new_tokens
        cache = self._cache_for(waiting, rows, length)
        with closing(GraphCache(tuning.capture)) as graphs:
            coarse = tuning.capture is not None
            step = DecodeStep(
                self._model, cache, self._strategy, graphs, tuning.kernel, rows=rows, length=length, coarse=coarse
            )
            live: list[Row] = []
            while waiting or live:
                if waiting and (not live or _is_worth_refilling(rows, len(live), len(waiting), cache)):
                    live += self._admit(waiting, rows - len(live), cache)
                step.load(live)
                finished: list[Row] = []
                while not finished:
                    finished = self._decode(step, live)
                for row in finished:
                    cache.release(row.pages)
                    yield row.position, row.tokens
                finished_positions = {row.position for row in finished}
                live = [row for row in live if row.position not in finished_positions]

    def _cache_for(self, waiting: Sequence[_Waiting], rows: int, length: int) -> PagedKVCache:
        """Return a cache for the `rows` largest requests at once, or as large as the budget allows."""
        page_size = self._tuning.page_size
        unshared_pages = sorted(
            pages_for(len(request.draw.prompt.ids) + self._max_new_tokens, page_size) - request.shared // page_size
            for request in waiting
        )
        longest = pages_for(length, page_size)
        wanted = sum(unshared_pages[-rows:]) + longest
        affordable = self._budget.cache_bytes // (page_size * self._model.measure_cache())
        # The previous sequence is kept for the next one to start from, so two must always fit.
        return PagedKVCache(max(2 * longest, min(wanted, affordable)), page_size)

    def _admit(self, waiting: deque[_Waiting], max_rows: int, cache: PagedKVCache) -> list[Row]:
        """Prefill up to `max_rows` waiting prompts, as far as the cache has room, and return them as rows."""
        rows: list[Row] = []
        pieces: list[Piece] = []
        tokens = 0
        while waiting and len(rows) < max_rows:
            position, draw, shared = waiting[0]
            if pieces and tokens + len(draw.prompt.ids) - 1 - shared > self._budget.tokens:
                self._prefill(pieces, cache)
                pieces, tokens = [], 0
            piece = cache.add(draw.prompt.ids[:-1], shared, self._max_new_tokens)
            if piece is None:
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
        else:  # The prompts are wholly cached, so only their partly filled pages have to be copied.
            for layer in cache.layers:
                cache.copy(layer, step.copies)
        cache.finish_prefill()

    def _processors(self, draw: Draw) -> object:
        """Return transformers' logits processors for this draw, or None if the batched ones are enough."""
        if not self._strategy.runs_on_host:
            return None
        return processors.for_one_row(
            self._strategy.settings,
            len(draw.prompt.ids),
            self._max_new_tokens,
            self._strategy.end_ids,
            self._model.device,
        )

    def _decode(self, step: DecodeStep, live: Sequence[Row]) -> list[Row]:
        """Add a few tokens to every live row, and return the rows that have finished."""
        steps = min(self._tuning.steps_per_sync, self._max_new_tokens - max(len(row.tokens) for row in live))
        finished = []
        for row, tokens in zip(live, step.advance(steps), strict=True):
            for token in tokens:
                row.tokens.append(token)
                if self._stopping.is_over(row.tokens, row.draw.prompt):
                    finished.append(row)
                    break
        return finished


def _queue_in_prefix_order(draws: Sequence[Draw], todo: Sequence[int]) -> deque[_Waiting]:
    """Queue the draws in `todo` so that prompts with a common prefix follow each other."""
    prompts = [draws[position].prompt.ids for position in todo]
    order = in_prefix_order(prompts)
    prefix_lengths = shared_lengths([prompts[index][:-1] for index in order])
    queue: deque[_Waiting] = deque()
    for index, shared in zip(order, prefix_lengths, strict=True):
        queue.append(_Waiting(todo[index], draws[todo[index]], shared))
    return queue


def _is_worth_refilling(max_rows: int, live_rows: int, waiting_rows: int, cache: PagedKVCache) -> bool:
    """Whether a quarter of the batch and an eighth of the cache are free. Small prefills are slow."""
    has_free_rows = max_rows - live_rows >= min(waiting_rows, max(1, max_rows // 4))
    return has_free_rows and cache.free >= cache.pages // 8
