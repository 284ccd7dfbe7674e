"""`Example`, the record that training and evaluators get for each row of data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from genexp.data.chat_keys import UnreadKey
from genexp.data.conversations import Message
from genexp.data.spec import DataSpec


class Turn(NamedTuple):
    """Which turn of which conversation an example is."""

    conversation: int
    """The row's position among those that were read, from 0."""
    number: int
    """The turn's position among the assistant's turns, from 1."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Example:
    """One row, rendered. Fields that the data spec doesn't set are None or empty."""

    index: int
    origin: str
    spec: DataSpec = field(repr=False)
    row: Mapping[str, Any] = field(repr=False)
    text: str | None = None
    text_pair: str | None = None
    prompt: str | None = None
    messages: tuple[Message, ...] | None = None
    """The conversation so far. Its final assistant turn is `answer`, whose text is in `references`."""
    answer: Message | None = None
    tools: tuple[dict[str, Any], ...] | None = None
    template_args: Mapping[str, Any] = field(default_factory=dict)
    references: tuple[str, ...] = ()
    image: Path | None = None
    more_images: tuple[Path, ...] = ()
    choices: tuple[str, ...] = ()
    chosen: "Example | None" = field(default=None, repr=False)
    """In a preference pair, this example with the better answer as its one reference."""
    rejected: "Example | None" = field(default=None, repr=False)
    label: Any = None
    prediction: Any = None
    questions: tuple[str, ...] = field(default=(), repr=False)
    """The row's question without shots or instruction, for finding duplicates: as rendered, and as raw cells."""
    unread_keys: tuple[UnreadKey, ...] = field(default=(), repr=False)
    """The keys in its turns, calls and tools that genexp itself has no use for."""
    remarks: tuple[str, ...] = field(default=(), repr=False)
    """Warnings about how the row was read. Each completes a sentence such as "12 rows ..."."""
    turn: Turn | None = None
    """Set where a conversation gives an example for each of the assistant's turns."""
    context: Any = field(default=None, repr=False)
    """Whatever the evaluator's `prepare` attached."""

    @property
    def images(self) -> tuple[Path, ...]:
        return (self.image, *self.more_images) if self.image else ()

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """The tool calls in the answer, each with its `name` and `arguments`."""
        return [call["function"] for call in (self.answer or {}).get("tool_calls", ())]
