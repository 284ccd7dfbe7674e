"""Multiple choice by log-likelihood, as lm-eval scores it."""

import copy
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from genexp.backends.protocol import Model
from genexp.core.errors import GenexpError
from genexp.core.requests import Encoded
from genexp.data.choices import chosen, chosen_in_column, correct_choices
from genexp.data.example import Example
from genexp.evaluation.base import Evaluator
from genexp.evaluation.capabilities import AdaptsToSamples, ScoresSavedPredictions, UsualColumns
from genexp.evaluation.metric import Metric, Samples, Totals
from genexp.evaluation.presentation import Presentation
from genexp.evaluation.reductions import Sum
from genexp.metrics.choices import are_loglikelihoods

if TYPE_CHECKING:
    from genexp.codecs.codec import Codec

log = logging.getLogger(__name__)

_RIGHT_CHOICE_FIELDS = {"answer_nll": Sum(), "answer_bytes": Sum()}


@dataclass(frozen=True, kw_only=True)
class MultipleChoice(UsualColumns, ScoresSavedPredictions, AdaptsToSamples, Evaluator):
    needs = ("prompt|messages|image", "choices", "label")
    reduce = {"accuracy": Sum(), "accuracy_norm": Sum()}
    metrics = {name: Metric(mean_of=name) for name in reduce}
    presentation = Presentation(view="choices")

    def __post_init__(self) -> None:
        super().__post_init__()
        # A subclass may score or compute in its own way, so it inherits only the accuracies.
        if type(self) is MultipleChoice:
            vars(self)["reduce"] = self.reduce | _RIGHT_CHOICE_FIELDS
            vars(self)["metrics"] = self.metrics | {"bits_per_byte": Metric("lower")}

    def usual_columns(self, with_model: bool) -> Mapping[str, Sequence[str]]:
        saved = {} if with_model else {"prediction": ("loglikelihoods", "prediction")}
        return {"choices": ("choices",), "label": ("label",), **saved}

    def prepare(self, examples: Sequence[Example], codec: "Codec | None") -> Sequence[Example]:
        for example in examples:
            if len(example.choices) < 2 or not all(example.choices):
                raise GenexpError(
                    f"{example.origin}: needs two or more choices, none empty, not {list(example.choices)}"
                )
        positions = correct_choices(examples)
        prepared = [replace(example, context=position) for example, position in zip(examples, positions, strict=True)]
        picks = chosen_in_column(examples) if codec is None else None
        if picks:
            pairs = zip(prepared, picks, strict=True)
            prepared = [replace(example, prediction=_scores_for(picked, example)) for example, picked in pairs]
        self._warn_if_labels_may_count_from_one(prepared)
        return prepared

    def _warn_if_labels_may_count_from_one(self, examples: Sequence[Example]) -> None:
        """Each example's `context` is the position of its correct choice."""
        are_positions_above_zero = all(
            example.context and str(example.label) == str(example.context) for example in examples
        )
        label_is_template = "{" in (self.data.label or "")
        if are_positions_above_zero and len(examples) > 2 and not label_is_template:
            advice = "If they count from 1, write {{ label | int - 1 }}."
            log.warning(
                "%s: labels count from 0, and none of these %d is 0. %s", self.data.source, len(examples), advice
            )

    def requests(self, example: Example, codec: "Codec") -> Sequence[list[Encoded]]:
        return [[codec.choice(example, choice) for choice in example.choices]]

    def predict(self, model: Model, requests: Sequence[list[Encoded]]) -> Sequence[list[float]]:
        return [[-choice.nll for choice in choices] for choices in model.loglikelihood(requests)]

    def saved_prediction(self, example: Example) -> list[float]:
        """Return a score per choice. The data has either the log-likelihoods, or a choice written like a label."""
        if not isinstance(example.prediction, list):
            return _scores_for(chosen(example, example.prediction), example)
        if len(example.prediction) != len(example.choices):
            raise GenexpError(f"{example.origin}: {len(example.prediction)} scores for {len(example.choices)} choices")
        return [float(score) for score in example.prediction]

    def score(self, example: Example, prediction: list[float]) -> Mapping[str, Any]:
        if any(map(math.isnan, prediction)):
            return dict.fromkeys(self.reduce, math.nan)
        per_character = [score / len(choice) for score, choice in zip(prediction, example.choices, strict=True)]
        fields: dict[str, Any] = {
            "accuracy": int(_best(prediction) == example.context),
            "accuracy_norm": int(_best(per_character) == example.context),
        }
        if self._reports_bits_per_byte:
            fields["answer_nll"] = -prediction[example.context] if are_loglikelihoods(prediction) else None
            fields["answer_bytes"] = len(example.choices[example.context].encode())
        return fields

    def show(self, example: Example, prediction: list[float]) -> Mapping[str, Any]:
        return {
            "prediction": example.choices[_best(prediction)],
            "references": [example.choices[example.context]],
            "choices": list(example.choices),
            "label": example.context,
            "loglikelihoods": prediction,
        }

    def for_samples(self, samples: Samples) -> "MultipleChoice":
        """There is no `bits_per_byte` unless every sample has the right choice's log-likelihood."""
        if not self._reports_bits_per_byte or all(sample.get("answer_nll") is not None for sample in samples):
            return self
        accuracies_only = copy.copy(self)
        del vars(accuracies_only)["reduce"], vars(accuracies_only)["metrics"]  # The class's own then apply.
        return accuracies_only

    def compute(self, totals: Totals) -> Mapping[str, float]:
        if not self._reports_bits_per_byte:
            return {}
        return {"bits_per_byte": totals["answer_nll"] / totals["answer_bytes"] / math.log(2)}

    @property
    def _reports_bits_per_byte(self) -> bool:
        return type(self) is MultipleChoice and "bits_per_byte" in self.metrics


def _scores_for(picked: int, example: Example) -> list[float]:
    """Return stand-in log-likelihoods under which the picked choice wins."""
    return [0.0 if position == picked else -1.0 for position in range(len(example.choices))]


def _best(scores: Sequence[float]) -> int:
    return max(range(len(scores)), key=scores.__getitem__)
