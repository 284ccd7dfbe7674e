"""Deciding when a generation has ended, and cutting its tokens down to the answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from genexp.codecs.codec import Codec
from genexp.core.requests import Answer, Encoded, Generate

if TYPE_CHECKING:
    from transformers import GenerationConfig

# A marker that opens reasoning, such as <think>, fits in this many tokens even if a token is a single byte.
_MAX_MARKER_TOKENS = 48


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
        self.ids = {token_id for token_id in ids if token_id is not None}
        # So many last tokens span any stop string, as a token holds at least one byte.
        # Two more keep a leading space or a split character intact.
        self._tail_tokens = max((len(stop.encode()) for stop in options.stop_strings), default=0) + 2
        self.has_stop_strings = bool(options.stop_strings)
        self._stop_endings = {stop.rstrip(" ")[-1:] for stop in options.stop_strings}
        self._may_end_stop: dict[int, bool] = {}

    def has_stop_string(self, tokens: Sequence[int], prompt: Encoded) -> bool:
        """Whether the newest tokens complete a stop string in the answer. One in the reasoning doesn't count."""
        tail = list(tokens[-self._tail_tokens :])
        # Decoding every row's tail at every step would keep a GPU waiting, and few tails can hold a stop string.
        if not self.has_stop_strings or not any(map(self._may_end_stop_string, tail)):
            return False
        if not self._contains_stop_string(self._codec.decode(tail)):
            return False
        # With tools, a call may follow the line break that would stop the text. So `answer` cuts that text instead.
        return prompt.tools is None and self._contains_stop_string(self._read(tokens, prompt, is_whole=False).text)

    def is_over(self, tokens: Sequence[int], prompt: Encoded) -> bool:
        ended = tokens[-1] in self.ids or len(tokens) >= self._options.max_new_tokens
        return ended or self.has_stop_string(tokens, prompt)

    def answer(self, tokens: Sequence[int], prompt: Encoded) -> tuple[Answer, bool]:
        """Return the answer up to its end token or stop string, and whether the length limit cut it off instead."""
        end = next((position for position, token in enumerate(tokens) if token in self.ids), len(tokens))
        whole = self._read(tokens[:end], prompt, is_whole=end < self._options.max_new_tokens)
        text = self._options.cut_at_stop(whole.text)
        return whole._replace(text=text), end >= self._options.max_new_tokens and text == whole.text

    def _read(self, tokens: Sequence[int], prompt: Encoded, is_whole: bool) -> Answer:
        """Decode the tokens. A chat model's are split into reasoning, text and tool calls."""
        if not self._chat:
            return Answer(self._codec.decode(tokens))
        decode = self._codec.tokenizer.decode
        in_reasoning = self._codec.chat.reasoning.is_open(decode(prompt.ids[-_MAX_MARKER_TOKENS:].tolist()))
        return self._codec.answers.read(decode(list(tokens)), in_reasoning, prompt.tools, is_whole)

    def _may_end_stop_string(self, token: int) -> bool:
        """Whether the token holds the last character of a stop string, or some bytes of an unknown character.

        Spaces don't count as a last character, since a token that is decoded alone can lose them.
        """
        if token not in self._may_end_stop:
            text = self._codec.decode([token])
            is_partial = not text or "\N{REPLACEMENT CHARACTER}" in text
            self._may_end_stop[token] = is_partial or any(ending in text for ending in self._stop_endings)
        return self._may_end_stop[token]

    def _contains_stop_string(self, text: str) -> bool:
        return any(stop in text for stop in self._options.stop_strings)
