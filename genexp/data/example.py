"""An example: one row, rendered."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from genexp.data.spec import DataSpec

Message = dict[str, Any]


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
    """The conversation so far. Its final assistant turn is in `references`."""
    references: tuple[str, ...] = ()
    image: Path | None = None
    choices: tuple[str, ...] = ()
    label: Any = None
    prediction: Any = None
    context: Any = field(default=None, repr=False)
    """Whatever the evaluator's `prepare` attached."""
