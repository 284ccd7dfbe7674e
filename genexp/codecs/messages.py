"""Requests that stay as text and messages, for a back end that tokenises them itself, such as a server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from genexp.core.errors import GenexpError
from genexp.core.requests import Generate
from genexp.data.conversations import Message
from genexp.data.example import Example
from genexp.data.spec import DataSpec

if TYPE_CHECKING:
    from genexp.codecs.codec import Codec

# The caller puts the evaluator's name before this message.
_NO_TOKENS = "needs the model's tokens, and this back end takes messages. It can only generate."


@dataclass(frozen=True, kw_only=True)
class MessageRequest:
    """One prompt. It has either `messages` or `text`."""

    messages: tuple[Message, ...] | None = None
    """The conversation so far, in OpenAI's form, for a row with `messages` or `chat: true`."""
    text: str | None = None
    """The text to continue, for any other row."""
    tools: Sequence[Mapping[str, Any]] | None = None
    """Unless this is None, the answer is searched for tool calls."""
    template_args: Mapping[str, Any] = field(default_factory=dict)
    images: tuple[Path, ...] = ()
    origin: str = ""
    """The file and row, for error messages."""
    index: int = 0
    """The example's position in its data. Each example is sampled with random numbers of its own."""


class MessageCodec:
    """A stand-in for a `Codec` in an evaluator's `requests`. It makes prompts, and refuses all that needs tokens."""

    known_counts: Mapping[str, float] = {"too_long": 0}
    """The metrics that every evaluation starts with."""

    def prompt(self, example: Example, room: int = 0) -> MessageRequest:
        text = example.prompt or example.text or ""
        has_calls = example.tool_calls or any("tool_calls" in message for message in example.messages or ())
        return MessageRequest(
            messages=example.messages,
            text=None if example.messages else text,
            tools=example.tools or (() if has_calls else None),
            template_args=example.template_args,
            images=example.images,
            origin=example.origin,
            index=example.index,
        )

    def checked_data(self, spec: DataSpec) -> DataSpec:
        """Return the spec to read the rows with, or raise if the back end can't follow one of its keys."""
        return spec

    def check(self, request: MessageRequest, options: Generate) -> None:
        """Raise if the back end can't carry this request. Every rank must make the same calls."""

    def for_likelihoods(self) -> "Codec":
        """Return a codec that tokenises as the back end does, or raise if that can't give log-likelihoods."""
        raise GenexpError(_NO_TOKENS)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise GenexpError(_NO_TOKENS)
