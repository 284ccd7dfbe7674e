"""Accuracy, F1 and Matthews correlation of a sequence classifier, single- or multi-label."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from genexp.backends.protocol import Model
from genexp.core.errors import GenexpError
from genexp.core.requests import Encoded, PredictedClasses
from genexp.data.example import Example
from genexp.data.labels import LEFT_UNLABELLED, UNLABELLED, class_names, label_names, minus_one_is_a_class
from genexp.data.row import is_blank
from genexp.data.spec import label_columns
from genexp.evaluation.base import Evaluator, Table
from genexp.evaluation.capabilities import LeavesOutRows, ScoresSavedPredictions, UsualColumns
from genexp.evaluation.metric import Metric, Totals
from genexp.evaluation.presentation import Presentation
from genexp.evaluation.reductions import Count, Sum
from genexp.metrics import classes

if TYPE_CHECKING:
    from genexp.codecs.codec import Codec

log = logging.getLogger(__name__)

_MOST_CLASSES_SAVED = 10


class _Truth(NamedTuple):
    """An example's `context`."""

    labels: list[str]
    decisions: int
    """In multi-label classification, the number of classes, each of which gets a yes or a no. Otherwise 0."""


@dataclass(frozen=True, kw_only=True)
class Classification(UsualColumns, LeavesOutRows, ScoresSavedPredictions, Evaluator):
    needs = ("text|prompt", "label")
    model_kinds = ("classifier",)
    reduce = {"accuracy": Sum(), "pairs": Count(), "decisions": Sum()}
    metrics = {
        "accuracy": Metric(mean_of="accuracy"),
        **dict.fromkeys(("f1_micro", "f1_macro", "f1_weighted"), Metric()),
        "mcc": Metric(scale=(-1, 1)),
    }
    presentation = Presentation(view="choices")

    def usual_columns(self, with_model: bool) -> Mapping[str, Sequence[str]]:
        if not with_model:
            return {"label": ("label", "labels"), "prediction": ("prediction",)}
        return label_columns(self.data)

    def left_out(self, examples: Sequence[Example], codec: Any) -> Mapping[int, str]:
        if codec is not None:
            return {example.index: LEFT_UNLABELLED for example in examples if codec.is_unlabelled(example)}
        # The label -1 usually marks an unlabelled row, unless the labels or the predictions use it as a class.
        names = {name for example in examples for name in label_names(example.label)}
        if minus_one_is_a_class(names) or any(label_names(example.prediction) == [UNLABELLED] for example in examples):
            return {}
        return {example.index: LEFT_UNLABELLED for example in examples if label_names(example.label) == [UNLABELLED]}

    def prepare(self, examples: Sequence[Example], codec: Any) -> Sequence[Example]:
        if codec is not None and codec.regression:
            raise GenexpError("this model predicts a score. Use `type: regression`, or list classes in `model.labels`.")
        truths = self._truths_from_data(examples) if codec is None else self._truths_for_model(examples, codec)
        return [replace(example, context=truth) for example, truth in zip(examples, truths, strict=True)]

    def _truths_for_model(self, examples: Sequence[Example], codec: Any) -> list[_Truth]:
        labels_by_row = [codec.true_classes(example) for example in examples]
        unknown_labels = set().union(*labels_by_row) - set(codec.classes)
        if unknown_labels:
            log.warning(
                "%s: the model has no class for the labels %s, so their %d rows are always wrong. "
                "To give it one, list all the classes in `model.labels`.",
                self.data.source,
                sorted(unknown_labels),
                sum(not unknown_labels.isdisjoint(labels) for labels in labels_by_row),
            )
        decisions = len(codec.classes) + len(unknown_labels) if codec.multi_label else 0
        return [_Truth(labels, decisions) for labels in labels_by_row]

    def _truths_from_data(self, examples: Sequence[Example]) -> list[_Truth]:
        labels_by_row = [_as_class_names(example.label, example) for example in examples]
        predictions = [self.saved_prediction(example) for example in examples]
        decisions = 0
        is_multi_label = any(isinstance(example.label, list) for example in examples)
        if is_multi_label:
            # A samples file records the model's number of classes. Other files reveal only the classes that they use.
            used_classes = set().union(*labels_by_row, *predictions)
            decisions = max(len(used_classes), _classes_in_samples(examples[0]))
        return [_Truth(labels, decisions) for labels in labels_by_row]

    def requests(self, example: Example, codec: "Codec") -> Sequence[Encoded]:
        return [codec.prompt(example)]

    def predict(self, model: Model, requests: Sequence[Encoded]) -> Sequence[list[str]]:
        return model.classify(requests)

    def saved_prediction(self, example: Example) -> list[str]:
        names = [] if is_blank(example.prediction) else _as_class_names(example.prediction, example)
        if len(names) != 1 and not isinstance(example.label, list):
            raise GenexpError(f"{example.origin}: expected one predicted label, got {example.prediction!r}")
        if _is_sample(example) and (saved := example.row.get("class_probabilities")):
            return PredictedClasses.of(names, list(saved), list(saved.values()))
        return names

    def score(self, example: Example, prediction: list[str]) -> Mapping[str, Any]:
        labels, decisions = example.context
        # Each pair is (true class, predicted class). In multi-label, None marks the side that lacks the class.
        pairs: list[tuple[str | None, str | None]]
        if decisions:
            names = sorted({*labels, *prediction})
            pairs = [(name if name in labels else None, name if name in prediction else None) for name in names]
        else:
            pairs = list(zip(labels, prediction, strict=False))
        return {"accuracy": int(set(labels) == set(prediction)), "pairs": pairs, "decisions": decisions}

    def show(self, example: Example, prediction: list[str]) -> Mapping[str, Any]:
        labels, decisions = example.context
        columns: dict[str, Any]
        if decisions or not labels:
            columns = {"prediction": list(prediction), "references": labels, "label": labels}
        else:
            columns = {"prediction": prediction[0], "references": labels, "label": labels[0]}
        if isinstance(prediction, PredictedClasses):
            columns["class_probabilities"] = _likeliest_classes(prediction, labels)
        return columns

    def compute(self, totals: Totals) -> Mapping[str, float]:
        counts = list(classes.per_class(totals["pairs"]).values())
        decisions = round(totals["decisions"])
        if decisions:  # multi-label
            mcc = classes.matthews_of_decisions(counts, decisions)
            return classes.f1_scores(counts, decisions // totals["n"]) | {"mcc": mcc}
        return classes.f1_scores(counts, len(counts)) | {"mcc": classes.matthews(counts)}

    def tables(self, totals: Totals) -> Mapping[str, Table]:
        counts = classes.per_class(totals["pairs"])
        report = [[name, count.precision, count.recall, count.f1, count.support] for name, count in counts.items()]
        tables = {"per_class": Table(["class", "precision", "recall", "f1", "support"], report)}
        if not totals["decisions"]:
            cells = [[label, prediction, count] for (label, prediction), count in totals["pairs"].items()]
            tables["confusion_matrix"] = Table(["label", "prediction", "count"], cells)
        return tables


def _likeliest_classes(prediction: PredictedClasses, labels: Sequence[str]) -> dict[str, float]:
    """Return the probabilities of the likeliest classes, and of the chosen and the right ones, highest first."""
    # Further digits depend on the batch that the row was in.
    rounded = [round(float(probability), 3) for probability in prediction.probabilities]
    ranked = sorted(zip(prediction.all_classes, rounded, strict=True), key=lambda pair: -pair[1])
    likeliest = {}
    for place, (name, probability) in enumerate(ranked):
        is_likely = len(ranked) <= _MOST_CLASSES_SAVED or (place < _MOST_CLASSES_SAVED and probability > 0)
        if is_likely or name in prediction or name in labels:
            likeliest[name] = probability
    return likeliest


def _is_sample(example: Example) -> bool:
    return {"index", "prediction", "references", "decisions"} <= example.row.keys()


def _classes_in_samples(example: Example) -> int:
    """Return the class count that a run's samples record, or 0. In any other file, `decisions` is the user's own."""
    return int(example.row["decisions"] or 0) if _is_sample(example) else 0


def _as_class_names(label: Any, example: Example) -> list[str]:
    """Return the classes in a label or a prediction. If the data names its classes, they are spelled as it does."""
    known_names = class_names(example.label)
    name_by_spelling = {name.casefold(): name for name in known_names}
    name_by_spelling |= {str(number): name for number, name in enumerate(known_names)}
    names = []
    for name in label_names(label):
        # A dataset's class label is always a number to look up, even if some class has that number as its name.
        if name in known_names and not class_names(label):
            names.append(name)
        else:
            names.append(name_by_spelling.get(name.casefold(), name))
    return names
