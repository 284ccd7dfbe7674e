"""The evaluator interface. An evaluator declares how to shard and reduce, and never calls a collective.

The few evaluators that need more than this add a class from capabilities.py.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from genexp import compat
from genexp.backends.protocol import Model
from genexp.core.errors import SettingError
from genexp.core.requests import Answer, Encoded, Generate, Generation, Kind
from genexp.core.settings import MayChange, Settings
from genexp.data.example import Example
from genexp.data.spec import DataSpec
from genexp.evaluation.capabilities import ScoresSavedPredictions
from genexp.evaluation.metric import Estimate as Estimate
from genexp.evaluation.metric import Metric as Metric
from genexp.evaluation.metric import Samples as Samples
from genexp.evaluation.metric import Totals as Totals
from genexp.evaluation.partitions import balanced
from genexp.evaluation.presentation import Presentation
from genexp.evaluation.reductions import Reduction
from genexp.evaluation.saved_answers import expected_calls, saved_generation, seems_unfinished

if TYPE_CHECKING:
    from genexp.codecs.codec import Codec

__getattr__ = compat.renamed_in(__name__)


class Table(NamedTuple):
    """An artifact of an evaluation, such as a confusion matrix."""

    columns: list[str]
    rows: list[list[Any]]


@dataclass(frozen=True, kw_only=True)
class Evaluator(Settings, compat.ReleasedHooks):
    """A frozen dataclass whose fields are its config. docs/own-code.md has a complete example.

    The methods stand in the order in which they are called.
    """

    data: DataSpec
    every: MayChange[int | Literal["end"] | None] = None
    batch_size: MayChange[int | Literal["auto"]] = "auto"
    bootstrap: MayChange[int] = 500
    group_by: str | None = None
    cluster_by: str | None = None
    keep_columns: MayChange[tuple[str, ...]] = ()

    needs: ClassVar[tuple[str, ...]] = ()
    """Data fields that must be set; `a|b` asks for either."""
    model_kinds: ClassVar[tuple[Kind, ...]] = ("causal", "seq2seq", "vision")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "batch_size", "every")
        self.require_at_least(0, "bootstrap")
        if self.data.mix:
            raise SettingError("data.mix", "is for training. Give each set an evaluator of its own")
        if self.data.chosen and not any("chosen" in need for need in self.needs):
            raise SettingError(
                "data.chosen", "is for DPO, and this evaluator would ignore it. Give the better answer as `target`"
            )

    # What it declares. A subclass may give each of these as a plain class attribute.

    @property
    def reduce(self) -> Mapping[str, Reduction]:
        """How each field of `score` is combined over the examples."""
        raise NotImplementedError

    @property
    def metrics(self) -> Mapping[str, Metric]:
        raise NotImplementedError

    @property
    def presentation(self) -> Presentation:
        """Its warnings, and how its samples are shown."""
        return Presentation()

    # Once per run

    def prepare(self, examples: Sequence[Example], codec: "Codec | None") -> Sequence[Example]:
        """Check all the examples, or attach a `context` to each. There is no codec where nothing is tokenised."""
        return examples

    def requests(self, example: Example, codec: "Codec") -> Sequence[Any]:
        """Tokenise an example. Each request may go to another rank."""
        raise NotImplementedError

    def cost(self, request: Any) -> float:
        """About how much work a request is, in tokens."""
        return sum(len(part.ids) for part in encoded_parts(request)) + 1

    def shard(self, costs: Sequence[float], world_size: int) -> Sequence[Sequence[int]]:
        """Return, for each rank, the positions of the requests that it answers."""
        return balanced(costs, world_size)

    # At each evaluation

    def predict(self, model: Model, requests: Sequence[Any]) -> Sequence[Any]:
        """Return one output per request."""
        raise NotImplementedError

    def join(self, outputs: Sequence[Any]) -> Any:
        """Return an example's prediction, given the outputs of its requests."""
        (output,) = outputs
        return output

    def score(self, example: Example, prediction: Any) -> Mapping[str, Any]:
        """Return the fields that `reduce` names. They go into the samples file, with any others given here."""
        raise NotImplementedError

    def show(self, example: Example, prediction: Any) -> Mapping[str, Any]:
        """Return the columns of the samples file that are not scores."""
        return {}

    def compute(self, totals: Totals) -> Mapping[str, float]:
        """Return the metrics that are not a field's mean. It must be a pure function, since the bootstrap calls it."""
        return {}

    def tables(self, totals: Totals) -> Mapping[str, Table]:
        return {}


@dataclass(frozen=True, kw_only=True)
class GenerationEvaluator(ScoresSavedPredictions, Evaluator):
    """An evaluator whose prediction is a `Generation`. Subclasses declare `reduce`, `metrics` and `score`."""

    generate: Generate = field(default_factory=Generate)

    needs: ClassVar[tuple[str, ...]] = ("prompt|messages|image",)

    def requests(self, example: Example, codec: "Codec") -> Sequence[Encoded]:
        return [codec.prompt(example, room=self.generate.max_new_tokens)]

    def cost(self, request: Any) -> float:
        return super().cost(request) + self.generate.max_new_tokens

    def predict(self, model: Model, requests: Sequence[Encoded]) -> Sequence[Generation]:
        return model.generate(requests, self.generate)

    def saved_prediction(self, example: Example) -> Generation:
        return saved_generation(example, self.generate)

    def show(self, example: Example, prediction: Generation) -> Mapping[str, Any]:
        first = prediction.answers[0]
        optional_columns = {
            "predictions": list(prediction.texts) if len(prediction.texts) > 1 else None,
            "reasoning": first.reasoning,
            "predicted_calls": list(first.tool_calls),
            "malformed_call": first.malformed,
            "reference_calls": expected_calls(example),
            "answer_parts": _answer_parts(prediction),
            "truncated": prediction.truncated,
        }
        return {"prediction": first.text} | {name: value for name, value in optional_columns.items() if value}


def _answer_parts(generation: Generation) -> list[dict[str, Any]] | None:
    """Return all but the text of each answer, for `rescore`. Return None where the other columns tell it all."""
    answers = generation.answers
    if len(answers) == 1:
        is_needed = answers[0].unfinished != seems_unfinished(answers[0], generation.truncated)
    else:
        is_needed = any(answer != Answer(answer.text) for answer in answers)
    if not is_needed:
        return None
    return [{name: part for name, part in answer._asdict().items() if name != "text"} for answer in answers]


def encoded_parts(request: Any) -> list[Encoded]:
    """Return the token sequences in a request, which is one of those, or a list or tuple that holds some."""
    parts = request if isinstance(request, list | tuple) else [request]
    return [part for part in parts if isinstance(part, Encoded)]


def presentation_of(evaluator: Evaluator) -> Presentation:
    """Return the evaluator's `Presentation`, or the default if a plugin uses that attribute for something else."""
    declared = evaluator.presentation
    return declared if isinstance(declared, Presentation) else Presentation()
