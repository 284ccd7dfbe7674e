"""What a rank and its worker send each other.

An "episode" is one epoch of one of Inspect's samples, and becomes one row of the samples file.
"""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NamedTuple

from genexp.core.requests import Answer

Message = dict[str, Any]
UNDER_TEST = "self"
"""In `model_roles`, this stands for the model that is being evaluated."""


class Episode(NamedTuple):
    id: int | str
    epoch: int

    def __str__(self) -> str:
        return f"sample {self.id}" + (f", epoch {self.epoch}" if self.epoch > 1 else "")


class Source(NamedTuple):
    """All that loading a task takes. Every request has it, so that a new worker can take over from a lost one."""

    key: str
    """The worker keeps the loaded task under this."""
    task: str
    task_args: dict[str, Any]
    limit: int | None
    epochs: int | None
    model_roles: dict[str, Any]
    unsafe_code: bool
    folder: str
    import_path: list[str]


# Requests. The worker answers each with its result, or with a `GenexpError`.


class Describe(NamedTuple):
    source: Source


class RunEpisodes(NamedTuple):
    source: Source
    episodes: list[Episode]
    timeout: float
    checksum: str
    """Of the samples that the rank expects."""
    context_length: int | None


class Summarise(NamedTuple):
    source: Source
    rows: list[dict[str, Any]]
    """Each has the columns `id`, `epoch`, `scores` and `metadata`, and its `cluster`."""
    resamples: int


class WriteLog(NamedTuple):
    source: Source
    records: list[bytes]
    path: Path


# Results


class Question(NamedTuple):
    """One of the task's samples, before any solver has seen it."""

    id: int | str
    messages: list[Message]
    targets: list[str]
    choices: list[str]
    metadata: dict[str, Any]


MetricKind = Literal["mean", "spread", "other"]
"""A "spread", such as a standard error, describes another metric. It can't be selected, and has no interval."""


class Description(NamedTuple):
    name: str
    file: str | None
    questions: list[Question]
    checksum: str
    epochs: int
    concurrency: int
    """How many episodes Inspect runs at once."""
    decoding: dict[str, Any]
    """The task's own GenerateConfig, as far as it concerns decoding."""
    metrics: dict[str, MetricKind]
    """A name may be a pattern, with `*` for what only the scores tell."""


class Measured(NamedTuple):
    """One metric of some rows."""

    value: float
    kind: MetricKind
    by_sample: list[float] | None = None
    """Each sample's score over its epochs, if the metric is their mean and no sample lacks one."""
    resampled: list[float] | None = None


# While episodes run


class Started(NamedTuple):
    episode: Episode


class Turn(NamedTuple):
    """An episode asks the model."""

    episode: Episode
    number: int
    """How often the episode has asked before."""
    messages: list[Message]
    images: list[Path]
    tools: list[dict[str, Any]]
    decoding: dict[str, Any]


class Reply(NamedTuple):
    """The rank's answer to a `Turn`."""

    episode: Episode
    number: int
    answers: tuple[Answer, ...] = ()
    stop_reason: Literal["stop", "max_tokens", "model_length"] = "stop"
    input_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


class Outcome(NamedTuple):
    """An episode has ended. A later outcome of the same episode replaces this one."""

    episode: Episode
    columns: dict[str, Any]
    record: bytes | None = None
    """The episode as Inspect logs it."""


Signal = Literal["alive", "stuck", "finished"]


class Channel:
    """One end of the connection. Threads do the reading and writing, so that neither end can block the other."""

    def __init__(self, descriptor: int, on_message: Callable[[Any], None]) -> None:
        """`on_message` is called with each message, and with None once the other end is gone."""
        self._connection = Connection(descriptor)
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._read, args=(on_message,), name="genexp-inspect-reader", daemon=True).start()
        threading.Thread(target=self._write, name="genexp-inspect-writer", daemon=True).start()

    def send(self, message: Any) -> None:
        """A signal handler may call this too. None is the last message, and makes the other end close."""
        self._outbox.put(message)

    def _read(self, on_message: Callable[[Any], None]) -> None:
        try:
            with suppress(EOFError, OSError):
                while (message := self._connection.recv()) is not None:
                    on_message(message)
        finally:
            on_message(None)

    def _write(self) -> None:
        with suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self._connection.send(message)
            self._connection.send(None)
