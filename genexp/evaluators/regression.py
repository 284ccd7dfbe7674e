"""Correlation and mean squared error between the numbers that a regression model predicts and the true ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from genexp.backends.protocol import Model
from genexp.core.errors import GenexpError
from genexp.core.requests import Encoded
from genexp.data.example import Example
from genexp.data.labels import number_in
from genexp.data.spec import label_columns
from genexp.evaluation.base import Evaluator
from genexp.evaluation.capabilities import ScoresSavedPredictions, UsualColumns
from genexp.evaluation.metric import Metric, Totals
from genexp.evaluation.presentation import Presentation
from genexp.evaluation.reductions import Gather, Sum
from genexp.metrics.correlation import pearson, spearman

if TYPE_CHECKING:
    from genexp.codecs.codec import Codec


@dataclass(frozen=True, kw_only=True)
class Regression(UsualColumns, ScoresSavedPredictions, Evaluator):
    needs = ("text|prompt", "label")
    model_kinds = ("classifier",)
    reduce = {"squared_error": Sum(), "label": Gather(), "prediction": Gather()}
    metrics = {
        "pearson": Metric(scale=(-1, 1)),
        "spearman": Metric(scale=(-1, 1)),
        "mse": Metric("lower", mean_of="squared_error", scale=(0, math.inf)),
    }

    @property
    def presentation(self) -> Presentation:
        return Presentation(graded=True)

    def usual_columns(self, with_model: bool) -> Mapping[str, Sequence[str]]:
        return label_columns(self.data) if with_model else {"label": ("label",), "prediction": ("prediction",)}

    def prepare(self, examples: Sequence[Example], codec: Any) -> Sequence[Example]:
        if codec is not None and not codec.regression:
            raise GenexpError("this model predicts classes. For a regression head, set `model.regression: true`.")
        return [replace(example, context=number_in(example.label, "label", example.origin)) for example in examples]

    def requests(self, example: Example, codec: "Codec") -> Sequence[Encoded]:
        return [codec.prompt(example)]

    def predict(self, model: Model, requests: Sequence[Encoded]) -> Sequence[float]:
        return [score for (score,) in model.classify(requests)]

    def saved_prediction(self, example: Example) -> float:
        return number_in(example.prediction, "prediction", example.origin)

    def score(self, example: Example, prediction: float) -> Mapping[str, Any]:
        label = example.context
        return {"squared_error": (prediction - label) ** 2, "label": label, "prediction": prediction}

    def show(self, example: Example, prediction: float) -> Mapping[str, Any]:
        return {"references": [str(example.context)]}

    def compute(self, totals: Totals) -> Mapping[str, float]:
        predictions, labels = totals["prediction"], totals["label"]
        return {"pearson": pearson(predictions, labels), "spearman": spearman(predictions, labels)}
