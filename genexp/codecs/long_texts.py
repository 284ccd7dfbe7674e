"""Tokenising a very long text in pieces, because a tokenizer needs some 200 bytes of memory for each character."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PIECE = 1 << 18
"""The length of a piece, in characters."""
# A piece is tokenised with this many characters of its neighbours, so that the tokens at its edges come out right.
_MARGIN = 1 << 11
# Two pieces must agree on this many tokens before their boundary.
_TOKENS_TO_AGREE = 16


def tokenize_in_pieces(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int] | None:
    """Return the tokens of the whole text, or None if two pieces disagree where they overlap."""
    ids: list[int] = []
    previous_tail: list[tuple[int, int]] = []
    for start in range(0, len(text), PIECE):
        end = start + PIECE
        tokens = _tokens_with_offsets(tokenizer, text, max(0, start - _MARGIN), end + _MARGIN)
        in_left_margin = [(offset, token_id) for offset, token_id in tokens if offset < start]
        if in_left_margin[-_TOKENS_TO_AGREE:] != previous_tail:
            return None
        is_last = end >= len(text)
        in_piece = [(offset, token_id) for offset, token_id in tokens if offset >= start and (is_last or offset < end)]
        ids += [token_id for _, token_id in in_piece]
        previous_tail = in_piece[-_TOKENS_TO_AGREE:]
    return ids


def _tokens_with_offsets(tokenizer: PreTrainedTokenizerBase, text: str, start: int, end: int) -> list[tuple[int, int]]:
    """Return (offset in the whole text, token id) for each token of `text[start:end]`."""
    tokens = tokenizer(text[start:end], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    offsets = [start + token_start for token_start, _ in tokens["offset_mapping"]]
    return list(zip(offsets, tokens["input_ids"], strict=True))
