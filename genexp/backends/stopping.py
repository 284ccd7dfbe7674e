"""Knowing when a text has ended, and what of it is the answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from genexp.codecs.codec import Codec
from genexp.core.requests import Answer, Encoded, Generate

if TYPE_CHECKING:
    from transformers import GenerationConfig

# In tokens, even where each is one byte.
_LONGEST_MARK = 48


class StopConditions:
    """The end-of-sequence tokens and stop strings of one generation."""

    def __init__(self, codec: Codec, options: Generate, generation_config: GenerationConfig | None, chat: bool) -> None:
        self._codec, self._options = codec, options
        configured = getattr(generation_config, "eos_token_id", None)
        ids = [codec.eos_id, *(configured if isinstance(configured, list) else [configured])]
        # Special tokens vanish from decoded text, so a stop string that is one has to stop by id.
        specials = {token.content: id_ for id_, token in codec.tokenizer.added_tokens_decoder.items() if token.special}
        ids += [specials.get(stop) for stop in options.stop_strings]
        if chat:
            endings = codec.chat.endings
            ids += map(codec.tokenizer.get_added_vocab().get, (*endings.written, *endings.of_next_turn))
        self._chat = chat and codec.continues_prompt
        self.ids = {each for each in ids if each is not None}
        # A token holds at least one byte. Two more keep a leading space or a split character intact.
        self._tail = max((len(stop.encode()) for stop in options.stop_strings), default=0) + 2

    def has_stop_string(self, tokens: Sequence[int], prompt: Encoded) -> bool:
        """Only the answer counts, not the reasoning before it."""
        if not self._options.stop_strings or not self._holds_stop(self._codec.decode(tokens[-self._tail :])):
            return False
        # With tools, a call may follow the line break that would stop the text. That is cut at the end instead.
        return prompt.tools is None and self._holds_stop(self._read(tokens, prompt, is_whole=False).text)

    def is_over(self, tokens: Sequence[int], prompt: Encoded) -> bool:
        ended = tokens[-1] in self.ids or len(tokens) >= self._options.max_new_tokens
        return ended or self.has_stop_string(tokens, prompt)

    def answer(self, tokens: Sequence[int], prompt: Encoded) -> tuple[Answer, bool]:
        """What was written up to its end, and whether it ran into the length limit instead."""
        end = next((position for position, token in enumerate(tokens) if token in self.ids), len(tokens))
        whole = self._read(tokens[:end], prompt, is_whole=end < self._options.max_new_tokens)
        text = self._options.cut_at_stop(whole.text)
        return whole._replace(text=text), end >= self._options.max_new_tokens and text == whole.text

    def _read(self, tokens: Sequence[int], prompt: Encoded, is_whole: bool) -> Answer:
        if not self._chat:
            return Answer(self._codec.decode(tokens))
        decode = self._codec.tokenizer.decode
        in_reasoning = self._codec.chat.reasoning.is_open(decode(prompt.ids[-_LONGEST_MARK:].tolist()))
        return self._codec.answers.read(decode(list(tokens)), in_reasoning, prompt.tools, is_whole)

    def _holds_stop(self, text: str) -> bool:
        return any(stop in text for stop in self._options.stop_strings)
