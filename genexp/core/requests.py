"""What goes into a model handle and what comes out. Importing this loads no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from genexp.core.errors import SettingError
from genexp.core.settings import Settings

if TYPE_CHECKING:
    import numpy as np

Kind = Literal["causal", "seq2seq", "vision", "classifier"]
EvalWeights = Literal["auto", "gathered", "sharded"]

IGNORED_LABEL = -100


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class Encoded:
    """One tokenised model input."""

    ids: "np.ndarray"
    labels: "np.ndarray | None" = None
    """A decoder-only model's `ids` with IGNORED_LABEL where there is no loss; an encoder-decoder's target."""
    type_ids: "np.ndarray | None" = None
    image: Path | None = None
    more_images: tuple[Path, ...] = ()
    image_text: str | None = None
    """The text of the first `image_text_tokens` ids, for processors that expand an image placeholder."""
    image_text_tokens: int = 0
    index: int = 0
    origin: str = ""
    chat: bool = False
    cut: bool = False
    """Whether tokens were dropped to fit the model's context."""
    tools: Sequence[Mapping[str, Any]] | None = None
    """Unless this is None, the answer is searched for tool calls."""
    start: Mapping[str, int] | None = None
    """Arguments of `generate` that start a multilingual decoder in the target language."""
    notes: tuple[str, ...] = ()
    """What the user should know about how this was encoded."""

    @property
    def images(self) -> tuple[Path, ...]:
        return (self.image, *self.more_images) if self.image else ()


@dataclass(frozen=True, kw_only=True)
class Generate(Settings):
    """How to decode. Greedy unless asked otherwise, whatever the model's own generation config says."""

    max_new_tokens: int = 32
    stop: str | tuple[str, ...] = ()
    num_beams: int = 1
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    num_return_sequences: int = 1
    min_new_tokens: int | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    length_penalty: float | None = None
    early_stopping: bool | None = None

    def check(self) -> None:
        self.require_at_least(1, "max_new_tokens", "num_beams", "num_return_sequences")
        self.require_at_least(0, "top_k")
        if "" in self.stop_strings:
            raise SettingError("stop", "an empty stop string would stop every generation at once")
        if self.temperature <= 0:
            raise SettingError("temperature", "must be above 0. For greedy decoding, leave do_sample off")
        if not 0 < self.top_p <= 1:
            raise SettingError("top_p", "must be above 0 and at most 1")
        if self.do_sample and self.num_beams > 1:
            raise SettingError("num_beams", "choose either beams or do_sample")
        for name in ("temperature", "top_k", "top_p", "num_return_sequences"):
            if not self.do_sample and getattr(self, name) != getattr(Generate, name):
                raise SettingError(name, "has no effect without do_sample: true")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else self.stop

    def cut_at_stop(self, text: str) -> str:
        return text[: min((text.index(stop) for stop in self.stop_strings if stop in text), default=len(text))]


class Answer(NamedTuple):
    """One sample, taken apart."""

    text: str
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()
    """Each has a `name` and `arguments`."""
    malformed: bool = False
    """Whether a tool call was begun that can't be read."""
    unfinished: bool = False
    """Whether it ended inside its reasoning."""


class _Texts(NamedTuple):
    texts: tuple[str, ...]
    truncated: float = 0.0
    """The share of the samples that ran into `max_new_tokens`."""


class Generation(_Texts):
    """What a model wrote for one prompt: a text per sample, cut at the stop string.

    It builds and unpacks as two values. Reasoning and tool calls ride along.
    """

    _answers: tuple[Answer, ...] = ()

    @classmethod
    def of(cls, answers: Sequence[Answer], truncated: float = 0.0) -> Self:
        generation = cls(tuple(each.text for each in answers), truncated)
        generation._answers = tuple(answers)
        return generation

    @property
    def answers(self) -> tuple[Answer, ...]:
        return self._answers or tuple(map(Answer, self.texts))

    @property
    def text(self) -> str:
        return self.texts[0]

    @property
    def reasoning(self) -> str:
        return self.answers[0].reasoning

    @property
    def tool_calls(self) -> tuple[dict[str, Any], ...]:
        return self.answers[0].tool_calls


class Likelihood(NamedTuple):
    nll: float
    tokens: int
    correct: int
    """How many of the tokens were the model's first choice."""
