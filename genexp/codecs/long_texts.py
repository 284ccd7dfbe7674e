"""Tokenising a very long text in pieces, because a tokenizer takes some 200 bytes for each character it is given."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PIECE = 1 << 18
_MARGIN = 1 << 11
_TOKENS_TO_AGREE = 16


def tokenize_in_pieces(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int] | None:
    """The tokens of the whole text. None if two pieces disagree where they overlap, so that it can't be split."""
    ids: list[int] = []
    tail: list[tuple[int, int]] = []
    for start in range(0, len(text), PIECE):
        left = max(0, start - _MARGIN)
        piece = tokenizer(
            text[left : start + PIECE + _MARGIN], add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens = [
            (left + begin, id_) for id_, (begin, _) in zip(piece["input_ids"], piece["offset_mapping"], strict=True)
        ]
        if [each for each in tokens if each[0] < start][-_TOKENS_TO_AGREE:] != tail:
            return None
        last = start + PIECE >= len(text)
        own = [each for each in tokens if each[0] >= start and (last or each[0] < start + PIECE)]
        ids += [id_ for _, id_ in own]
        tail = own[-_TOKENS_TO_AGREE:]
    return ids
