"""Rendering conversations with a chat template, and finding the assistant's turns in the result."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from genexp.core.errors import GenexpError, describe
from genexp.data.example import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Span = tuple[int, int]

_PROBE = "genexp-probe"


class ChatTemplate:
    def __init__(self, owner: Any, tokenizer: PreTrainedTokenizerBase) -> None:
        """`owner` holds the template: the tokenizer, or a vision model's processor."""
        self._owner, self._tokenizer = owner, tokenizer

    def prompt(self, messages: Sequence[Message], with_image: bool, origin: str) -> str:
        return self._render(messages, with_image, origin, add_generation_prompt=True)

    def answer(self, messages: Sequence[Message], answer: str, with_image: bool, origin: str) -> str:
        """What follows the prompt when the assistant gives `answer`, through its end-of-turn token."""
        prompt = self.prompt(messages, with_image, origin)
        whole = self._render([*messages, {"role": "assistant", "content": answer}], with_image, origin)
        if not whole.startswith(prompt):  # the template opens a new turn differently from a finished one
            return answer + self.end_of_turn
        rest = whole[len(prompt) :]
        if self.end_of_turn and self.end_of_turn in rest:
            return rest[: rest.rindex(self.end_of_turn) + len(self.end_of_turn)]
        return rest

    def earlier_answers(self, messages: Sequence[Message], with_image: bool, origin: str) -> list[Span]:
        """Where the assistant's turns lie in `prompt(messages)`."""
        prompt = self.prompt(messages, with_image, origin)
        spans: list[Span] = []
        for position, message in enumerate(messages):
            if message["role"] != "assistant" or not position:
                continue
            before = self.prompt(messages[:position], with_image, origin)
            content = message["content"].strip()
            if prompt.startswith(before):
                start = len(before)
            else:
                question = messages[position - 1]["content"].strip()
                start = prompt.find(content, prompt.find(question, spans[-1][1] if spans else 0) + len(question))
            closing = self.end_of_turn or content
            end = prompt.find(closing, start)
            if min(start, end) < 0:
                raise GenexpError(
                    f"{origin}: the chat template rewrites assistant turn {position}, so it can't be found"
                )
            spans.append((start, end + len(closing)))
        return spans

    @functools.cached_property
    def end_of_turn(self) -> str:
        """The special token that the template puts after an assistant's turn, if any."""
        conversation = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PROBE}]
        after = self._render(conversation, False, "chat template").rpartition(_PROBE)[2].lstrip()
        return max(
            (token for token in self._tokenizer.get_added_vocab() if after.startswith(token)), key=len, default=""
        )

    def _render(self, messages: Sequence[Message], with_image: bool, origin: str, **options: bool) -> str:
        if not self._owner.chat_template:
            raise GenexpError("the data asks for chat, and the model has no chat template. Set `model.chat_template`.")
        turns = [dict(message) for message in messages]
        if self._owner is not self._tokenizer:
            for turn in turns:
                turn["content"] = [{"type": "text", "text": turn["content"]}]
            if with_image:
                next((turn for turn in turns if turn["role"] == "user"), turns[0])["content"].insert(
                    0, {"type": "image"}
                )
        try:
            return str(self._owner.apply_chat_template(turns, tokenize=False, **options))
        except Exception as error:
            raise GenexpError(f"{origin}: the chat template refused the conversation. {describe(error)}") from None
