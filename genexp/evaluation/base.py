"""The evaluator interface. An evaluator declares how to shard and reduce, and never calls a collective."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from genexp.backends.protocol import Model
from genexp.core.errors import GenexpError, SettingError
from genexp.core.requests import Answer, Encoded, Generate, Generation, Kind
from genexp.core.settings import Settings
from genexp.data.example import Example
from genexp.data.loading import first_row, with_default_columns
from genexp.data.spec import DataSpec
from genexp.evaluation.reductions import Reduction
from genexp.evaluation.saved_answers import expected_calls, saved_generation
from genexp.evaluation.shards import balanced

if TYPE_CHECKING:
    import numpy as np

    from genexp.codecs.codec import Codec

Sample = dict[str, Any]
"""An example with its prediction and scores, as in a samples file."""
Samples = Sequence[Mapping[str, Any]]
Totals = Mapping[str, Any]
"""The reduced fields, and `n`, the number of examples."""


@dataclass(frozen=True)
class Metric:
    better: Literal["higher", "lower"] | None = "higher"
    """None for a count or a diagnostic, which can't select a checkpoint."""
    mean_of: str | None = None
    """The summed field whose mean this is. Such a metric needs no `compute`, and gets a standard error."""
    interval: bool = True
    """False for a metric that resampling would shift, such as a count of distinct words."""


class Estimate(NamedTuple):
    values: dict[str, float]
    """The metrics, and the standard errors of those that have one."""
    resampled: dict[str, "np.ndarray"]
    """Each metric on every resample of the rows."""


class Table(NamedTuple):
    """An artifact of an evaluation, such as a confusion matrix."""

    columns: list[str]
    rows: list[list[Any]]


@dataclass(frozen=True, kw_only=True)
class Predicts(Settings):
    """An evaluator's part in the predict step."""

    batch_size: int | Literal["auto"] = "auto"

    def requests(self, example: Example, codec: "Codec") -> Sequence[Any]:
        """Tokenise an example, once per run. Each request is a unit of sharding."""
        raise NotImplementedError

    def cost(self, request: Any) -> float:
        return sum(len(each.ids) for each in encoded_parts(request)) + 1

    def predict(self, model: Model, requests: Sequence[Any]) -> Sequence[Any]:
        """One output per request."""
        raise NotImplementedError

    def join(self, outputs: Sequence[Any]) -> Any:
        """An example's prediction from the outputs of its requests."""
        (output,) = outputs
        return output

    def saved_prediction(self, example: Example) -> Any:
        """The prediction that `mode=score` finds in the data."""
        raise GenexpError(f"{type(self).__name__} needs a model, so it can't run with mode=score")

    def shard(self, costs: Sequence[float], world_size: int) -> Sequence[Sequence[int]]:
        return balanced(costs, world_size)


@dataclass(frozen=True, kw_only=True)
class Scores(Settings):
    """An evaluator's part in the score step."""

    @property
    def reduce(self) -> Mapping[str, Reduction]:
        """How each field of `score` is combined."""
        raise NotImplementedError

    def score(self, example: Example, prediction: Any) -> Mapping[str, Any]:
        """The fields that `reduce` names. They go into the samples file, with any others given here."""
        raise NotImplementedError

    def show(self, example: Example, prediction: Any) -> Mapping[str, Any]:
        """Columns of the samples file that are not scores."""
        return {}

    def scoring_threads(self) -> int:
        """More than one helps where `score` waits for a server."""
        return 1


@dataclass(frozen=True, kw_only=True)
class Summarises(Scores):
    """An evaluator's part in the summarise step."""

    bootstrap: int = 500

    @property
    def metrics(self) -> Mapping[str, Metric]:
        raise NotImplementedError

    def compute(self, totals: Totals) -> Mapping[str, float]:
        """The metrics that are not a field's mean. A pure function."""
        return {}

    def for_samples(self, samples: Samples) -> "Summarises":
        """What summarises these samples, for an evaluator whose metrics show only once there are some."""
        return self

    def own_estimate(self, samples: Samples) -> Estimate | None:
        """For an evaluator whose metrics `reduce` and `compute` can't express."""
        return None

    def tables(self, totals: Totals) -> Mapping[str, Table]:
        return {}


@dataclass(frozen=True, kw_only=True)
class Evaluator(Summarises, Predicts):
    """A frozen dataclass whose fields are its config. docs/evaluators.md has a complete example."""

    data: DataSpec
    every: int | Literal["end"] | None = None
    group_by: str | None = None
    keep_columns: tuple[str, ...] = ()

    needs: ClassVar[tuple[str, ...]] = ()
    """Data fields that must be set; `a|b` asks for either."""
    model_kinds: ClassVar[tuple[Kind, ...]] = ("causal", "seq2seq", "vision")
    one_example_per_image: ClassVar[bool] = False
    """Whether rows that share an image are one example, with all their references."""
    scores_depend_on_the_corpus: ClassVar[bool] = False
    """Whether `prepare` sees to that. A group is then prepared and scored by itself too."""
    brings_its_examples: ClassVar[bool] = False
    """Whether they come from `own_examples`, and not from `data`."""

    def own_examples(self, codec: "Codec") -> Sequence[Example]:
        raise NotImplementedError

    def expected_metric(self, name: str) -> Metric | None:
        """What a name in `select` stands for, as far as can be told without the data."""
        return self.metrics.get(name)

    def usual_columns(self, with_model: bool) -> Mapping[str, Sequence[str]]:
        """Columns to try for data fields that the config leaves unset."""
        return {} if with_model else {"prediction": ("prediction",), "target": ("references",)}

    def left_out(self, examples: Sequence[Example], codec: "Codec | None") -> Mapping[int, str]:
        """The indexes of examples that can't be scored, each with the reason, as in "12 rows <reason>"."""
        return {}

    def prepare(self, examples: Sequence[Example], codec: "Codec | None") -> Sequence[Example]:
        """Runs once, over all examples, before training: check them, or attach a `context` to each."""
        return examples

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "batch_size", "every")
        self.require_at_least(0, "bootstrap")
        if self.data.mix:
            raise SettingError("data.mix", "is for training. Give each set an evaluator of its own")


@dataclass(frozen=True, kw_only=True)
class GenerationEvaluator(Evaluator):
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
        columns = {
            "predictions": list(prediction.texts) * (len(prediction.texts) > 1),
            "reasoning": first.reasoning,
            "predicted_calls": list(first.tool_calls),
            "malformed_call": first.malformed,
            "reference_calls": expected_calls(example),
        }
        return {"prediction": first.text} | {name: value for name, value in columns.items() if value}


class RightOrWrong:
    """A `GenerationEvaluator` whose main metric calls each answer right or wrong, and which so has a `ceiling`."""

    def is_right(self, example: Example, answer: Answer, reference: str | None) -> bool:
        """Whether the main metric gives `answer` full marks. `reference` is the one that it was made from, if any."""
        raise NotImplementedError

    @property
    def has_ceiling(self) -> bool:
        """False for a plugin that extends a built-in and scores in its own way, or has its own metric of that name."""
        owner = next(cls for cls in type(self).__mro__ if "score" in vars(cls))
        return "is_right" in vars(owner) and "ceiling" not in self.metrics  # type: ignore[attr-defined]


def encoded_parts(request: Any) -> list[Encoded]:
    parts = request if isinstance(request, list | tuple) else [request]
    return [each for each in parts if isinstance(each, Encoded)]


def grouped_by(evaluator: Evaluator) -> str | None:
    """A plugin that had a field of this name before genexp did keeps its own meaning of it."""
    own = (cls for cls in type(evaluator).__mro__ if cls is not Evaluator)
    return None if any("group_by" in inspect.get_annotations(cls) for cls in own) else evaluator.group_by


def data_spec(evaluator: Evaluator, with_model: bool) -> DataSpec:
    """The evaluator's data with its usual columns filled in, once it has every field that the evaluator needs."""
    usual = dict(evaluator.usual_columns(with_model))
    if evaluator.data.messages:
        usual.pop("target", None)
    spec = with_default_columns(evaluator.data, usual)
    may_lack_references = not (with_model or evaluator.data.target or any("target" in each for each in evaluator.needs))
    if may_lack_references and spec.target and first_row(spec).values.get(spec.target) == []:
        spec = replace(spec, target=None)  # the samples of an evaluator that had none
    inputs = {"text", "prompt", "image"}
    needs = (
        evaluator.needs
        if with_model
        else (*(each for each in evaluator.needs if not inputs & set(each.split("|"))), "prediction")
    )
    for need in needs:
        names = need.split("|")
        if not any(getattr(spec, name) for name in names):
            raise SettingError("data", f"needs {' or '.join(f'`{name}`' for name in names)}")
    return spec
