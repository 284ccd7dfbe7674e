"""Inputs for decoder-only models, where the prompt and the answer are one sequence."""

import functools
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch

from genexp.codecs.chat.sequences import ChatSequences
from genexp.codecs.codec import Codec, Inputs, first_set, pad
from genexp.core.errors import GenexpError
from genexp.core.requests import IGNORED_LABEL, Encoded, Kind
from genexp.data.conversations import Message
from genexp.data.example import Example

# lm-eval's choice for models that state no context length.
_DEFAULT_WINDOW = 2048
_ENDS_IN_A_SPACE = (
    "have a prompt that ends in a space, though this tokenizer puts a space at the start of the next word. "
    "Leave it out: `separator` supplies one"
)


class CausalCodec(Codec):
    kind: ClassVar[Kind] = "causal"

    def prompt(self, example: Example, room: int = 0) -> Encoded:
        limit = self.max_length(example) - room
        if limit < 2:
            raise GenexpError(f"`max_new_tokens` is {room}, which leaves no room for a prompt in {limit + room} tokens")
        if example.messages:
            return ChatSequences(self).prompt(example, limit)
        text = self._without_joining_space(example, self.prompt_text(example))
        ids = self.prompt_ids(example, text)
        cut = self.must_cut(example, len(ids), limit)
        if cut:
            ids = _keep_end(ids, limit, keep_first=self._starts_with_bos(ids))
        return self.encoded(example, ids, cut=cut, notes=self._notes(example))

    def pair(self, example: Example, target: str, *, training: bool = False) -> Encoded:
        return self.pairs(example, target, training=training)[-1]

    def pairs(self, example: Example, target: str, *, training: bool = False) -> list[Encoded]:
        if example.messages:
            limit = self._limit(example, training)
            return ChatSequences(self).answered(example, _answer(example, target), limit, training)
        prompt, answer = self._tokens(example, target, training=True)
        if not training:
            # lm-eval puts the boundary before a prompt's trailing white space. We do too, if no token changes by it.
            scored_prompt, scored_answer = self._tokens(example, target, training=False)
            if scored_prompt + scored_answer == prompt + answer:
                prompt, answer = scored_prompt, scored_answer
        elif self.eos_id is not None and answer[-1:] != [self.eos_id]:
            answer.append(self.eos_id)
        return [self._joined(example, prompt, answer, self._limit(example, training))]

    def choice(self, example: Example, text: str) -> Encoded:
        limit = self._limit(example, training=False)
        if example.messages:
            return ChatSequences(self).choice(example, text, limit)
        return self._joined(example, *self._tokens(example, text, training=False), limit)

    def _limit(self, example: Example, training: bool) -> int:
        limit = self.max_length(example)
        return limit if training else limit + 1  # The last token of a scored text is predicted, but never read.

    def _tokens(self, example: Example, target: str, training: bool) -> tuple[list[int], list[int]]:
        """Return (the prompt's token ids, the answer's token ids)."""
        prompt, answer = self.split_text(example, target, training)
        ids = self.prompt_ids(example, prompt)
        return ids, self.continuation(example, prompt, ids, answer)

    def _joined(self, example: Example, prompt: list[int], answer: list[int], limit: int) -> Encoded:
        """Return the prompt and the answer as one sequence of at most `limit` tokens, with labels on the answer."""
        ids = prompt + answer
        labels = [IGNORED_LABEL] * len(prompt) + answer
        cut = self.must_cut(example, len(ids), limit)
        if cut:
            # The prompt's start goes first. But an answer that would crowd out the whole prompt loses its end,
            # so that the prompt can keep up to half of the room.
            reserved = min(len(prompt), limit // 2) if len(answer) >= limit - 1 else 0
            end = len(prompt) + limit - reserved if reserved else len(ids)
            keep_first = self._starts_with_bos(ids)
            ids = _keep_end(ids[:end], limit, keep_first)
            labels = _keep_end(labels[:end], limit, keep_first)
            labels[0] = IGNORED_LABEL
        return self.encoded(example, ids, labels, cut=cut, notes=self._notes(example))

    def document(self, example: Example) -> list[int]:
        """A plain text's training tokens, which end with EOS."""
        return self.lead + self.tokenize(example.text or "") + ([] if self.eos_id is None else [self.eos_id])

    def windows(self, example: Example, window: int | None, stride: int | None) -> list[Encoded]:
        """Windows that score every token of the text once, each with all the context that fits."""
        window = window or example.spec.max_length or self.context_length or _DEFAULT_WINDOW
        stride = stride or window
        if self.positions and window > self.positions:
            raise GenexpError(f"`window` is {window}, and the model has {self.positions} positions")
        if stride > window:
            raise GenexpError(f"`stride` is {stride}, more than the window of {window}")
        ids = np.asarray([self.start_id, *self.tokenize(example.text or "")], dtype=np.int32)
        windows = []
        scored = 1  # The position of the first token that no window scores yet. The start token is never scored.
        while scored < len(ids):
            end = min(len(ids), scored + (window if scored == 1 else stride))
            start = max(0, end - window - 1)
            labels = ids[start:end].copy()
            labels[: scored - start] = IGNORED_LABEL
            windows.append(Encoded(ids=ids[start:end], labels=labels, index=example.index, origin=example.origin))
            scored = end
        return windows

    def prompt_inputs(self, batch: Sequence[Encoded]) -> Inputs:
        return self.padded_inputs([sequence.ids for sequence in batch], left=True)

    def training_inputs(self, batch: Sequence[Encoded]) -> Inputs:
        labels = pad([sequence.labels for sequence in batch], IGNORED_LABEL)
        return self.padded_inputs([sequence.ids for sequence in batch]) | {"labels": labels}

    def scoring_inputs(self, batch: Sequence[Encoded]) -> tuple[Inputs, torch.Tensor]:
        labels = pad([sequence.labels for sequence in batch], IGNORED_LABEL)
        return self.padded_inputs([sequence.ids[:-1] for sequence in batch]), labels[:, 1:]

    @functools.cached_property
    def lead(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text."""
        plain = self.tokenize("a")
        special = self.tokenize("a", special=True)
        return special[: special.index(plain[0])] if plain[0] in special else []

    @property
    def start_id(self) -> int:
        """The token that stands before a text with no context, so that its first token can be predicted."""
        return int(first_set(self.tokenizer.bos_token_id, self.eos_id, self.pad_id))

    def prompt_ids(self, example: Example, text: str) -> list[int]:
        ids = self.tokenize(text)
        # A chat template writes its own BOS.
        if example.messages is None and ids[: len(self.lead)] != self.lead:
            ids = self.lead + ids
        return ids or [self.start_id]

    def split_text(self, example: Example, target: str, training: bool) -> tuple[str, str]:
        """Return the texts of the prompt and of the answer, which includes the separator."""
        prompt = self.prompt_text(example)
        if example.messages:
            return prompt, self.chat.answer(example.messages, target, example.image is not None, example.origin)
        answer = (example.spec.separator if prompt else "") + target
        # As in lm-eval, white space that ends a scored prompt belongs to the answer's first token.
        kept = self._without_joining_space(example, prompt) if training else prompt.rstrip()
        return kept, prompt[len(kept) :] + answer

    def _without_joining_space(self, example: Example, prompt: str) -> str:
        """Drop a prompt's trailing spaces if they stand in for a separator, and the answer's first token holds them."""
        return prompt.rstrip(" ") if not example.spec.separator and self._tokens_hold_spaces else prompt

    def _notes(self, example: Example) -> tuple[str, ...]:
        return (_ENDS_IN_A_SPACE,) if (example.prompt or "").endswith(" ") and self._tokens_hold_spaces else ()

    @functools.cached_property
    def _tokens_hold_spaces(self) -> bool:
        """Whether a space belongs to the token of the next word, as in GPT-2's " the"."""
        spaced = self.tokenize("a ")
        return self.tokenize("a the")[: len(spaced)] != spaced

    def continuation(self, example: Example, prompt: str, prompt_ids: list[int], answer: str) -> list[int]:
        """Return the answer's tokens after the prompt. If one token would span both, the answer is tokenised alone."""
        whole = self.prompt_ids(example, prompt + answer)
        if len(whole) > len(prompt_ids) and whole[: len(prompt_ids)] == prompt_ids:
            return whole[len(prompt_ids) :]
        return self.tokenize(answer)

    def _starts_with_bos(self, ids: list[int]) -> bool:
        return bool(ids[0] == self.tokenizer.bos_token_id)


def _keep_end(values: list[int], limit: int, keep_first: bool) -> list[int]:
    """Return the last `limit` values. `keep_first` is for a leading BOS, which models rely on."""
    if len(values) <= limit:
        return values
    first = values[:1] if keep_first else []
    return first + values[len(values) - limit + len(first) :]


def _answer(example: Example, target: str) -> Message:
    """Return the turn to learn. For the row's own answer that is the whole turn, with its reasoning and its calls."""
    if example.answer and target in example.references:
        return example.answer
    return {"role": "assistant", "content": target}
