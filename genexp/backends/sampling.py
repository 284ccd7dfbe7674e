"""Choosing the next token, and knowing when a text has ended. Both decoding paths use these."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from genexp.codecs.codec import Codec
from genexp.core.requests import Answer, Encoded, Generate

if TYPE_CHECKING:
    from transformers import GenerationConfig


# In tokens, even where each is one byte.
_LONGEST_MARK = 48


class Draw(NamedTuple):
    """One sequence to generate: a prompt, and which of its samples this is."""

    prompt: Encoded
    sample: int


class Sampler:
    """Each draw has its own random stream, so a sample depends on neither its batch nor its rank."""

    def __init__(self, options: Generate, seed: int, device: torch.device) -> None:
        self._seed, self._device = seed, device
        self._enabled = options.do_sample
        self._warpers = LogitsProcessorList([TemperatureLogitsWarper(options.temperature)])
        if options.top_k:
            self._warpers.append(TopKLogitsWarper(options.top_k))
        if options.top_p < 1:
            self._warpers.append(TopPLogitsWarper(options.top_p))

    def stream(self, draw: Draw) -> torch.Generator | None:
        if not self._enabled:
            return None
        digest = hashlib.sha256(f"{self._seed} {draw.prompt.index} {draw.sample}".encode()).digest()
        return torch.Generator(self._device).manual_seed(int.from_bytes(digest[:7]))

    def scores(self, logits: torch.Tensor, streams: Sequence[torch.Generator | None]) -> torch.Tensor:
        """Scores whose largest is the next token. Adding Gumbel noise makes that a sample."""
        if not self._enabled:
            return logits
        noise = torch.empty(logits.shape, device=self._device)
        for row, stream in zip(noise, streams, strict=True):
            row.uniform_(torch.finfo(torch.float32).tiny, 1, generator=stream)
        return self._warpers(None, logits.float()) - noise.log_().neg_().log_()


class Ending:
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
        return prompt.tools is None and self._holds_stop(self._read(tokens, prompt).text)

    def is_over(self, tokens: Sequence[int], prompt: Encoded) -> bool:
        ended = tokens[-1] in self.ids or len(tokens) >= self._options.max_new_tokens
        return ended or self.has_stop_string(tokens, prompt)

    def answer(self, tokens: Sequence[int], prompt: Encoded) -> tuple[Answer, bool]:
        """What was written up to its end, and whether it ran into the length limit instead."""
        end = next((position for position, token in enumerate(tokens) if token in self.ids), len(tokens))
        whole = self._read(tokens[:end], prompt)
        text = self._options.cut_at_stop(whole.text)
        return whole._replace(text=text), end >= self._options.max_new_tokens and text == whole.text

    def _read(self, tokens: Sequence[int], prompt: Encoded) -> Answer:
        if not self._chat:
            return Answer(self._codec.decode(tokens))
        decode = self._codec.tokenizer.decode
        in_reasoning = self._codec.chat.reasoning.is_open(decode(prompt.ids[-_LONGEST_MARK:].tolist()))
        return self._codec.answers.read(decode(list(tokens)), in_reasoning, prompt.tools)

    def _holds_stop(self, text: str) -> bool:
        return any(stop in text for stop in self._options.stop_strings)
