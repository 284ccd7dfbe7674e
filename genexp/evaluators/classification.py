"""Sequence classification, single- or multi-label. Ranks exchange counts, never logits."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from genexp.backends.protocol import Model
from genexp.core.errors import GenexpError
from genexp.core.requests import Encoded
from genexp.data.example import Example
from genexp.data.labels import LEFT_UNLABELLED, UNLABELLED, class_names, label_names, minus_one_is_a_class
from genexp.data.row import is_blank
from genexp.data.spec import label_columns
from genexp.evaluation.base import Evaluator, Metric, Table, Totals
from genexp.evaluation.capabilities import LeavesOutRows, ScoresSavedPredictions, UsualColumns
from genexp.evaluation.reductions import Count, Sum
from genexp.metrics import classes

if TYPE_CHECKING:
    from genexp.codecs.codec import Codec

log = logging.getLogger(__name__)


class _Truth(NamedTuple):
    labels: list[str]
    decisions: int
    """With several labels a row, how many classes get a yes or a no; otherwise 0."""


@dataclass(frozen=True, kw_only=True)
class Classification(UsualColumns, LeavesOutRows, ScoresSavedPredictions, Evaluator):
    needs = ("text|prompt", "label")
    model_kinds = ("classifier",)
    reduce = {"accuracy": Sum(), "pairs": Count(), "decisions": Sum()}
    metrics = {
        "accuracy": Metric(mean_of="accuracy"),
        **dict.fromkeys(("f1_micro", "f1_macro", "f1_weighted", "mcc"), Metric()),
    }

    def usual_columns(self, with_model: bool) -> Mapping[str, Sequence[str]]:
        if not with_model:
            return {"label": ("label", "labels"), "prediction": ("prediction",)}
        return label_columns(self.data)

    def left_out(self, examples: Sequence[Example], codec: Any) -> Mapping[int, str]:
        if codec is not None:
            return {each.index: LEFT_UNLABELLED for each in examples if codec.is_unlabelled(each)}
        names = {name for each in examples for name in label_names(each.label)}
        if minus_one_is_a_class(names) or any(label_names(each.prediction) == [UNLABELLED] for each in examples):
            return {}
        return {each.index: LEFT_UNLABELLED for each in examples if label_names(each.label) == [UNLABELLED]}

    def prepare(self, examples: Sequence[Example], codec: Any) -> Sequence[Example]:
        if codec is not None and codec.regression:
            raise GenexpError("this model predicts a score. Use `type: regression`, or list classes in `model.labels`.")
        if codec is not None:
            labels = [codec.true_classes(example) for example in examples]
            unseen = {name for names in labels for name in names} - set(codec.classes)
            if unseen:
                log.warning(
                    "%s: the model has no class for the labels %s, so their %d rows are always wrong. "
                    "To give it one, list all the classes in `model.labels`.",
                    self.data.source,
                    sorted(unseen),
                    sum(not unseen.isdisjoint(names) for names in labels),
                )
            decisions = len(codec.classes) + len(unseen) if codec.multi_label else 0
        else:
            labels = [_named(example.label, example) for example in examples]
            seen = {name for each in (*labels, *map(self.saved_prediction, examples)) for name in each}
            # A samples file knows the model's class count; other files reveal only the classes they use.
            multi_label = any(isinstance(example.label, list) for example in examples)
            decisions = max(len(seen), _classes_in_samples(examples[0])) if multi_label else 0
        return [
            replace(example, context=_Truth(each, decisions)) for example, each in zip(examples, labels, strict=True)
        ]

    def requests(self, example: Example, codec: "Codec") -> Sequence[Encoded]:
        return [codec.prompt(example)]

    def predict(self, model: Model, requests: Sequence[Encoded]) -> Sequence[list[str]]:
        return model.classify(requests)

    def saved_prediction(self, example: Example) -> list[str]:
        names = [] if is_blank(example.prediction) else _named(example.prediction, example)
        if len(names) != 1 and not isinstance(example.label, list):
            raise GenexpError(f"{example.origin}: expected one predicted label, got {example.prediction!r}")
        return names

    def score(self, example: Example, prediction: list[str]) -> Mapping[str, Any]:
        labels, decisions = example.context
        pairs: list[tuple[str | None, str | None]]
        if decisions:
            names = sorted({*labels, *prediction})
            pairs = [(name if name in labels else None, name if name in prediction else None) for name in names]
        else:
            pairs = list(zip(labels, prediction, strict=False))
        return {"accuracy": int(set(labels) == set(prediction)), "pairs": pairs, "decisions": decisions}

    def show(self, example: Example, prediction: list[str]) -> Mapping[str, Any]:
        labels, decisions = example.context
        if decisions or not labels:
            return {"prediction": prediction, "references": labels, "label": labels}
        return {"prediction": prediction[0], "references": labels, "label": labels[0]}

    def compute(self, totals: Totals) -> Mapping[str, float]:
        counts = list(classes.per_class(totals["pairs"]).values())
        if decisions := round(totals["decisions"]):
            mcc = classes.matthews_of_decisions(counts, decisions)
            return classes.f1_scores(counts, decisions // totals["n"]) | {"mcc": mcc}
        return classes.f1_scores(counts, len(counts)) | {"mcc": classes.matthews(counts)}

    def tables(self, totals: Totals) -> Mapping[str, Table]:
        counts = classes.per_class(totals["pairs"])
        report = [[name, each.precision, each.recall, each.f1, each.support] for name, each in counts.items()]
        tables = {"per_class": Table(["class", "precision", "recall", "f1", "support"], report)}
        if not totals["decisions"]:
            cells = [[label, prediction, count] for (label, prediction), count in totals["pairs"].items()]
            tables["confusion_matrix"] = Table(["label", "prediction", "count"], cells)
        return tables


def _classes_in_samples(example: Example) -> int:
    """Return the class count that a run's samples record, or 0. In any other file, `decisions` is the user's own."""
    is_sample = {"index", "prediction", "references", "decisions"} <= example.row.keys()
    return int(example.row["decisions"] or 0) if is_sample else 0


def _named(label: Any, example: Example) -> list[str]:
    """Where the data has names for its classes, a number stands for its name."""
    known = class_names(example.label)
    spelled = {name.casefold(): name for name in known} | {str(number): name for number, name in enumerate(known)}
    return [
        name if name in known and not class_names(label) else spelled.get(name.casefold(), name)
        for name in label_names(label)
    ]
