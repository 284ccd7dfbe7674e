"""The requests that a model is given and the outputs that it returns. Importing this loads no torch."""

import math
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
# Float32 scores that are multiplied or divided by more than this can overflow.
_LARGEST_FACTOR = 1e30


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class Encoded:
    """One tokenised model input."""

    ids: "np.ndarray"
    labels: "np.ndarray | None" = None
    """For a decoder-only model, `ids` with IGNORED_LABEL where there is no loss. For an encoder-decoder, the target."""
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
        self.require_at_least(0, "top_k", "min_new_tokens", "no_repeat_ngram_size")
        for name in ("temperature", "top_p", "repetition_penalty", "length_penalty"):
            value = getattr(self, name)
            if value is not None and not math.isfinite(value):
                raise SettingError(name, f"must be a finite number, not {value}")
        if self.repetition_penalty is not None and self.repetition_penalty <= 0:
            raise SettingError("repetition_penalty", f"must be above 0, not {self.repetition_penalty}. 1 is no penalty")
        if "" in self.stop_strings:
            raise SettingError("stop", "an empty stop string would stop every generation at once")
        if self.temperature <= 0:
            raise SettingError("temperature", "must be above 0. For greedy decoding, leave do_sample off")
        for name in ("temperature", "repetition_penalty"):
            value = getattr(self, name)
            if value is not None and not 1 / _LARGEST_FACTOR <= value <= _LARGEST_FACTOR:
                raise SettingError(name, f"{value} would make the logits overflow")
        # A beam's score is divided by its length to the power of this penalty.
        if abs(self.length_penalty or 0) * math.log(self.max_new_tokens) > math.log(_LARGEST_FACTOR):
            raise SettingError("length_penalty", f"{self.length_penalty} would make the beams' scores overflow")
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
        """Return the text before the earliest stop string."""
        stop_positions = [text.index(stop) for stop in self.stop_strings if stop in text]
        return text[: min(stop_positions, default=len(text))]


class PredictedClasses(list[str]):
    """The classes that a classifier chose. `probabilities` are those of `all_classes`, in their order."""

    all_classes: Sequence[str] = ()
    probabilities: "Sequence[float] | np.ndarray" = ()

    @classmethod
    def of(
        cls, chosen: Sequence[str], all_classes: Sequence[str], probabilities: "Sequence[float] | np.ndarray"
    ) -> Self:
        predicted = cls(chosen)
        predicted.all_classes, predicted.probabilities = all_classes, probabilities
        return predicted


class Answer(NamedTuple):
    """One generated sequence, split into its text, its reasoning and its tool calls."""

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

    It is the named tuple `(texts, truncated)`. Each sample's reasoning and tool calls are kept outside the tuple, in
    `answers`. Copies keep those, and `==` compares them unless the other side is a plain tuple.
    """

    _answers: tuple[Answer, ...] = ()

    @classmethod
    def of(cls, answers: Sequence[Answer], truncated: float = 0.0) -> Self:
        generation = cls(tuple(answer.text for answer in answers), truncated)
        generation._answers = tuple(answers)
        return generation

    def _replace(self, /, **changes: Any) -> Self:
        """Return a changed copy in which each sample keeps its reasoning and tool calls.

        If there are as many texts as before and some are new, each is taken for an edit of the one in its position.
        Otherwise texts were reordered, dropped or added, and each is matched to the answer that has the same text.
        """
        texts, truncated = _Texts(*self)._replace(**changes)
        replaced = type(self)(texts, truncated)
        if not self._answers:
            return replaced
        if len(texts) == len(self.texts) and sorted(texts) != sorted(self.texts):  # edited in place
            replaced._answers = tuple(old._replace(text=text) for old, text in zip(self._answers, texts, strict=True))
            return replaced
        replaced._answers = _answers_with_texts(self._answers, texts)
        return replaced

    __replace__ = _replace  # what `copy.replace` calls

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Generation):
            return (self.answers, self.truncated) == (other.answers, other.truncated)
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    # Equal generations have equal texts, and a tool call's arguments can't be hashed.
    __hash__ = _Texts.__hash__

    def __repr__(self) -> str:
        if self.answers == tuple(map(Answer, self.texts)):
            return super().__repr__()
        return f"{type(self).__name__}.of({self.answers!r}, truncated={self.truncated!r})"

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


class FailedGeneration(Generation):
    """Empty texts in place of the answers that a server didn't give."""

    error: str = ""

    @classmethod
    def because(cls, error: str, samples: int) -> Self:
        generation = cls(("",) * samples)
        generation.error = error
        return generation


def _answers_with_texts(answers: Sequence[Answer], texts: Sequence[str]) -> tuple[Answer, ...]:
    """Return, for each text, an answer that has it. Where several do, one that isn't used yet goes first."""
    unused = list(answers)
    matches = []
    for text in texts:
        candidates = [answer for answer in (*unused, *answers) if answer.text == text]
        match = candidates[0] if candidates else Answer(text)
        if match in unused:
            unused.remove(match)
        matches.append(match)
    return tuple(matches)


class Likelihood(NamedTuple):
    nll: float
    """The negative log-likelihood, summed over the scored tokens."""
    tokens: int
    correct: int
    """How many of the tokens were the model's first choice."""
