"""Log-likelihoods on the packed path. A prefix that sequences share is computed once, also across groups."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from genexp.backends.batching import Budget, pages_for
from genexp.backends.likelihood import Group, GroupCollector, Scored, Targets, score_targets
from genexp.backends.packed.kv_cache import PagedKVCache, Piece
from genexp.backends.packed.prefill import Prefill
from genexp.core.prefixes import in_prefix_order, shared_lengths
from genexp.core.requests import IGNORED_LABEL, Encoded
from genexp.models.packed_forward import packed_attention

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PAGE_SIZE = 16
# A KV cache pays only if more than this fraction of all tokens lies in shared prefixes.
_MIN_SHARED_FRACTION = 0.04
# The cache has room for the tokens of this many forward passes.
_PASSES_IN_CACHE = 3
_NOT_IN_THIS_PASS = -1


def loglikelihoods(
    model: PreTrainedModel, device: torch.device, budget: Budget, groups: Sequence[Group], todo: Sequence[int]
) -> Scored:
    """Score the groups whose indices are in `todo`, and yield (index, likelihoods) as each group is finished."""
    collector = GroupCollector(groups, todo)
    # A sequence's last token is only predicted, so it is no input.
    order = in_prefix_order([sequence.ids[:-1] for sequence in collector.sequences])
    sequences = [collector.sequences[index] for index in order]
    inputs = [sequence.ids[:-1] for sequence in sequences]
    prefix_lengths = shared_lengths(inputs)
    cache = _cache_for(inputs, prefix_lengths, budget)

    with packed_attention(model, device) as packed_model:
        done = 0
        while done < len(sequences):
            max_pieces = budget.rows * collector.largest_group
            pieces, targets = _fill_pass(sequences, prefix_lengths, done, cache, budget.tokens, max_pieces)
            hidden = packed_model.hidden(Prefill(pieces, device, cache))
            scores = score_targets(partial(packed_model.logit_tiles, hidden), targets, budget)
            if cache:
                for piece in pieces:
                    cache.release(piece.pages)
                cache.finish_prefill()
            yield from collector.add(order[done : done + len(pieces)], scores)
            done += len(pieces)


def _cache_for(inputs: Sequence[np.ndarray], prefix_lengths: Sequence[int], budget: Budget) -> PagedKVCache | None:
    """Return a cache for these inputs, or None if they share too little for one to pay."""
    if sum(prefix_lengths) <= _MIN_SHARED_FRACTION * sum(map(len, inputs)):
        return None
    pages_for_all = sum(
        pages_for(len(ids) - shared, _PAGE_SIZE) + 1 for ids, shared in zip(inputs, prefix_lengths, strict=True)
    )
    pages = min(pages_for_all, _PASSES_IN_CACHE * pages_for(budget.tokens, _PAGE_SIZE))
    # The previous sequence is kept for the next one to start from, so two must always fit.
    return PagedKVCache(pages + 2 * pages_for(max(map(len, inputs)), _PAGE_SIZE), _PAGE_SIZE)


def _fill_pass(
    sequences: Sequence[Encoded],
    prefix_lengths: Sequence[int],
    first: int,
    cache: PagedKVCache | None,
    max_tokens: int,
    max_pieces: int,
) -> tuple[list[Piece], list[Targets]]:
    """Take sequences from index `first` on until a forward pass is full. Return what to compute and what to score."""
    pieces: list[Piece] = []
    targets: list[Targets] = []
    pass_length = 0
    # For each token of the previous sequence, this is the index of its hidden state in this pass.
    hidden_indices = np.full(prefix_lengths[first], _NOT_IN_THIS_PASS)
    for index in range(first, len(sequences)):
        sequence = sequences[index]
        ids = sequence.ids[:-1]
        predicting = np.flatnonzero(np.asarray(sequence.labels)[1:] != IGNORED_LABEL)
        shared = prefix_lengths[index] if cache else 0
        # An earlier pass leaves its keys and values but not its hidden states, so those that predict are recomputed.
        for position in predicting[predicting < shared]:
            if hidden_indices[position] == _NOT_IN_THIS_PASS:
                shared = int(position)
                break

        new_tokens = len(ids) - shared
        if pieces and new_tokens and (pass_length + new_tokens > max_tokens or len(pieces) >= max_pieces):
            break
        piece = cache.add(ids, shared) if cache else Piece(ids)
        if piece is None:
            break
        hidden_indices = np.concatenate([hidden_indices[:shared], np.arange(pass_length, pass_length + new_tokens)])
        pass_length += new_tokens
        pieces.append(piece)
        targets.append(Targets(hidden_indices[predicting], sequence.ids[predicting + 1]))
    return pieces, targets
