"""Generation with continuous batching: when a row finishes, a waiting prompt takes its place in the batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

import torch

from genexp.backends import processors
from genexp.backends.batching import CPU_PAGE_SIZE, Budget, cache_pages, pages_for
from genexp.backends.packed.cuda_graphs import Capture, GraphCache, GraphRejected, cuda_capture
from genexp.backends.packed.decode_step import DecodeStep
from genexp.backends.packed.kv_cache import PagedKVCache
from genexp.backends.packed.paged_attention import KERNEL_PAGE_SIZE, Kernel
from genexp.backends.packed.prefill import Prefill, in_parts, in_passes
from genexp.backends.packed.prefix_cache import BetweenTurns, PrefixCache
from genexp.backends.packed.scheduler import Row, Scheduler
from genexp.backends.sampling import DecodingStrategy, Draw
from genexp.backends.stopping import StopConditions
from genexp.core.prefixes import in_prefix_order, shared_lengths
from genexp.models.memory import free_bytes
from genexp.models.packed_forward import PackedModel, packed_attention

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_STEPS_PER_SYNC_ON_CUDA = 8
_STEPS_PER_REFILL_ON_CUDA = 32
# The steps between two syncs may all be wasted on finished rows, so they are at most this share of the steps so far.
_MAX_WASTED_SHARE = 0.2
# A dropped row is prefilled in parts of this many tokens, since a mask grows with a part's length times the row's.
_MAX_RECOMPUTED_TOKENS = 2048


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
    note: Callable[[str], None],
    between_turns: BetweenTurns | None = None,
) -> Iterator[tuple[int, list[int]]]:
    """Generate the draws whose indices are in `todo`, and yield (index, new tokens) as each one finishes.

    `weights_stay` says that the weights keep their addresses between forward passes, which CUDA graphs need. `note`
    is told how the decoding ran, for the log. Calls that are given the same `between_turns` share one KV cache.
    """
    with packed_attention(model, device) as packed_model:
        tuning = tuning_for(packed_model, weights_stay)
        if not weights_stay and not budget.fixed:
            # Every pass gathers the weights, which dwarfs all else. So no pass should have an empty place or be a
            # prefill alone. A reproducible run must form the same batches however its weights are held.
            tuning = tuning._replace(steps_per_sync=1, steps_per_refill=1, prefill_shares_pass=True)
        if strategy.runs_on_host:
            tuning = tuning._replace(steps_per_sync=1, capture=None)
        decoder = PackedDecoder(packed_model, budget, strategy, stopping, max_new_tokens, tuning, note)
        yield from decoder.run(draws, todo, between_turns)


class Tuning(NamedTuple):
    """The decoder's settings that depend on the device. The defaults suit a CPU."""

    page_size: int = CPU_PAGE_SIZE
    steps_per_sync: int = 1
    """The host waits for the device, and looks for finished rows, once in this many steps."""
    capture: Capture | None = None
    kernel: Kernel | None = None
    steps_per_refill: int | None = None
    """After this many steps, even a few free places are refilled. With None, they wait until there are many."""
    cheap_prefill: bool = False
    """Whether a prefilled token costs so much less than a decoded one that it pays to start rows and drop them."""
    prefill_shares_pass: bool = False
    """Whether the live rows decode a token in the pass that prefills new ones."""


def tuning_for(model: PackedModel, weights_stay: bool) -> Tuning:
    if model.device.type != "cuda":
        return Tuning()
    tuning = Tuning(
        page_size=KERNEL_PAGE_SIZE,
        steps_per_sync=_STEPS_PER_SYNC_ON_CUDA,
        capture=cuda_capture() if weights_stay else None,
        steps_per_refill=_STEPS_PER_REFILL_ON_CUDA,
        cheap_prefill=True,
        prefill_shares_pass=True,
    )
    if _why_no_kernel(model):
        return tuning._replace(page_size=CPU_PAGE_SIZE)
    return tuning._replace(kernel=Kernel())


def _why_no_kernel(model: PackedModel) -> str:
    from torch.nn.attention import varlen

    if model.dtype == torch.float32:
        return "the paged kernel needs half precision"
    if not {"block_table", "num_splits"} <= set(varlen.varlen_attn.__kwdefaults__ or ()):
        return "this torch has no paged kernel"
    return ""


class PackedDecoder:
    """Alternates prefills and decoding steps.

    A prefill leaves out the row's last token, so that every new token is chosen in a decoding step.
    """

    def __init__(
        self,
        model: PackedModel,
        budget: Budget,
        strategy: DecodingStrategy,
        stopping: StopConditions,
        max_new_tokens: int,
        tuning: Tuning,
        note: Callable[[str], None],
    ) -> None:
        self._model, self._budget, self._strategy = model, budget, strategy
        self._stopping, self._max_new_tokens = stopping, max_new_tokens
        self._tuning, self._note = tuning, note
        self._on_gpu = model.device.type == "cuda"

    def run(
        self, draws: Sequence[Draw], todo: Sequence[int], between_turns: BetweenTurns | None = None
    ) -> Iterator[tuple[int, list[int]]]:
        """Yield each draw's position and new tokens as it finishes."""
        tuning = self._tuning
        # In this order, prompts with a common prefix follow each other.
        positions = [todo[index] for index in in_prefix_order([draws[position].prompt.ids for position in todo])]
        rows = [Row(position, draws[position], self._strategy.sampler.key(draws[position])) for position in positions]
        max_rows = min(self._budget.rows, len(rows))
        prompt_length = max(row.length for row in rows)
        if between_turns is None:
            prefixes, cache = None, self._cache_for(rows, max_rows)
        else:
            prefixes = between_turns.prefixes = self._prefix_cache_for(rows, between_turns.prefixes)
            cache = prefixes.cache
        scheduler = Scheduler(
            rows,
            cache,
            max_rows=max_rows,
            max_new_tokens=self._max_new_tokens,
            cheap_prefill=tuning.cheap_prefill,
            prefixes=prefixes,
        )
        del rows  # A finished row is freed, with its logits processors.
        with closing(GraphCache(tuning.capture)) as graphs:
            step = DecodeStep(
                self._model,
                cache,
                self._strategy,
                graphs,
                tuning.kernel,
                rows=max_rows,
                prompt_length=prompt_length,
                max_new_tokens=self._max_new_tokens,
                always_pad=self._on_gpu and self._budget.fixed,
            )
            yield from self._decode(scheduler, step, cache)
            if self._on_gpu:
                self._note_gpu_paths(graphs)
        if scheduler.drops:
            self._note("some rows computed again")

    def _decode(self, scheduler: Scheduler, step: DecodeStep, cache: PagedKVCache) -> Iterator[tuple[int, list[int]]]:
        tuning = self._tuning
        steps_done = last_refill = 0
        while scheduler.waiting or scheduler.live:
            steps = self._steps_until_sync(scheduler, steps_done)
            scheduler.make_room(steps)
            prefill = None
            is_due = tuning.steps_per_refill and steps_done - last_refill >= tuning.steps_per_refill
            if scheduler.waiting and (is_due or scheduler.is_worth_refilling()):
                prefill, last_refill = self._refill(scheduler, cache), steps_done
            steps = min(steps, self._max_new_tokens - max(len(row.tokens) for row in scheduler.live))
            try:
                new_tokens = step.advance(scheduler.live, steps, prefill)
            except GraphRejected:
                # The graph may have written anything anywhere, even NaN, which no mask would hide.
                cache.wipe()
                step.unload()
                scheduler.drop_all()
                continue
            steps_done += steps
            for row, tokens in new_tokens.items():
                if self._extend(row, tokens):
                    scheduler.finish(row)
                    yield row.position, row.tokens

    def _steps_until_sync(self, scheduler: Scheduler, steps_done: int) -> int:
        """Return how many steps to run before looking for finished rows. Short answers are looked at more often."""
        span = steps_done
        if scheduler.waiting and scheduler.mean_answer:  # Every row that finishes unseen then keeps another waiting.
            span = min(span, scheduler.mean_answer // 2)
        return min(self._tuning.steps_per_sync, 1 + int(_MAX_WASTED_SHARE * span))

    def _cache_for(self, rows: Sequence[Row], max_rows: int) -> PagedKVCache:
        """Return a cache for the `max_rows` largest rows at their full length, or as large as the budget allows."""
        wanted = sum(sorted(self._unshared_pages(rows))[-max_rows:])
        pages = self._pages_to_hold(rows, wanted, affordable=self._budget.cache_bytes // self._page_bytes)
        return PagedKVCache(pages, self._tuning.page_size, for_kernel=self._tuning.kernel is not None)

    def _prefix_cache_for(self, rows: Sequence[Row], prefixes: PrefixCache | None) -> PrefixCache:
        """Return the last turn's prefix cache, or a new one, grown to hold all the rows as far as the budget allows."""
        if prefixes is None:
            empty = PagedKVCache(0, self._tuning.page_size, for_kernel=self._tuning.kernel is not None)
            prefixes = PrefixCache(empty, affordable_pages=self._budget.cache_bytes // self._page_bytes)
        # A row copies the last, partly filled page of its earlier turn, and so both are held for a while.
        wanted = sum(self._unshared_pages(rows)) + len(rows)
        prefixes.cache.grow(self._pages_to_hold(rows, wanted, prefixes.affordable_pages, held=prefixes.cache.pages))
        return prefixes

    def _unshared_pages(self, rows: Sequence[Row]) -> list[int]:
        """Return how many pages each row has at its full length, without those that the row before it has too."""
        page_size = self._tuning.page_size
        prefix_lengths = shared_lengths([row.shareable for row in rows])
        return [
            pages_for(row.length + self._max_new_tokens, page_size) - shared // page_size
            for row, shared in zip(rows, prefix_lengths, strict=True)
        ]

    def _pages_to_hold(self, rows: Sequence[Row], wanted: int, affordable: int, held: int = 0) -> int:
        """Return the size of a cache for `wanted` pages of these rows, of which `held` are allocated already."""
        page_size, prompt_length = self._tuning.page_size, max(row.length for row in rows)
        full_row = pages_for(prompt_length + self._max_new_tokens, page_size)
        follows_free_memory = self._on_gpu and not self._budget.fixed
        return cache_pages(
            wanted=wanted + full_row,  # The previous row is kept for the next to start from.
            affordable=affordable,
            short_row=pages_for(prompt_length + 1, page_size),
            full_row=full_row,
            on_gpu=self._on_gpu,
            free=held + free_bytes(self._model.device) // self._page_bytes if follows_free_memory else None,
        )

    @functools.cached_property
    def _page_bytes(self) -> int:
        return self._tuning.page_size * self._model.measure_cache()

    def _refill(self, scheduler: Scheduler, cache: PagedKVCache) -> Prefill | None:
        """Start as many waiting rows as fit. Return the last prefill if it is left to share the next step's pass."""
        pieces = []
        for row, piece in scheduler.admit():
            if row.tokens:
                pieces += in_parts(piece, min(self._budget.tokens, _MAX_RECOMPUTED_TOKENS))
            else:
                row.processors = self._processors(row.draw)
                pieces.append(piece)
        passes = in_passes(pieces, self._budget.tokens)
        for pieces_in_pass in passes:
            prefill = Prefill(pieces_in_pass, self._model.device, cache)
            if not len(prefill.ids):  # The rows are wholly cached, so only their partly filled pages have to be copied.
                for layer in cache.layers:
                    cache.copy(layer, prefill.copies)
            elif self._tuning.prefill_shares_pass and pieces_in_pass is passes[-1]:
                return prefill
            else:
                self._model.hidden(prefill)
        return None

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

    def _extend(self, row: Row, tokens: Sequence[int]) -> bool:
        """Add tokens to the row until its answer is over, and return whether it is."""
        for token in tokens:
            row.tokens.append(token)
            if self._stopping.is_over(row.tokens, row.draw.prompt):
                return True
        return False

    def _note_gpu_paths(self, graphs: GraphCache) -> None:
        """Say whether the paged kernel and CUDA graphs ran, and if not, why."""
        kernel = self._tuning.kernel
        obstacle = kernel.obstacle if kernel else _why_no_kernel(self._model)
        self._note(f"attention in plain PyTorch ({obstacle})" if obstacle else "paged kernel")
        if self._strategy.runs_on_host:
            on_host = ", ".join(sorted(self._strategy.settings.keys() - processors.BATCHED_SETTINGS))
            self._note(f"no CUDA graphs (the host applies {on_host} at every step)")
        elif graphs.failed:
            self._note("no CUDA graphs (one failed its check)")
        else:
            self._note("CUDA graphs" if graphs.enabled else "no CUDA graphs (the weights are sharded)")
