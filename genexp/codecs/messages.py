"""Requests that stay as text and messages, for a back end that tokenises them itself, such as a server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from genexp.core.errors import GenexpError
from genexp.data.conversations import Message
from genexp.data.example import Example


@dataclass(frozen=True, kw_only=True)
class MessageRequest:
    """One prompt. It has either `messages` or `text`."""

    messages: tuple[Message, ...] | None = None
    """The conversation so far, in OpenAI's form, for a row with `messages` or `chat: true`."""
    text: str | None = None
    """The text to continue, for any other row."""
    tools: Sequence[Mapping[str, Any]] | None = None
    template_args: Mapping[str, Any] = field(default_factory=dict)
    images: tuple[Path, ...] = ()
    origin: str = ""
    """The file and row, for error messages."""


class MessageCodec:
    """A stand-in for a `Codec` in an evaluator's `requests`. It makes prompts, and refuses all that needs tokens."""

    def prompt(self, example: Example, room: int = 0) -> MessageRequest:
        text = example.prompt or example.text or ""
        return MessageRequest(
            messages=example.messages,
            text=None if example.messages else text,
            tools=example.tools,
            template_args=example.template_args,
            images=example.images,
            origin=example.origin,
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        # The caller puts the evaluator's name before this message.
        raise GenexpError("needs the model's tokens, and this `backend` takes messages. It can only generate.")
