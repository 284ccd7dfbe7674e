"""Classification metrics from counts, with scikit-learn's definitions and `zero_division=0`."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

Pairs = Mapping[tuple[str | None, str | None], int]
"""Counts of (label, prediction). With several labels a row, None stands for a class that one side lacks."""


@dataclass
class ClassCounts:
    correct: int = 0
    predicted: int = 0
    support: int = 0

    @property
    def precision(self) -> float:
        return _ratio(self.correct, self.predicted)

    @property
    def recall(self) -> float:
        return _ratio(self.correct, self.support)

    @property
    def f1(self) -> float:
        return _ratio(2 * self.correct, self.predicted + self.support)


def per_class(pairs: Pairs) -> dict[str, ClassCounts]:
    classes: defaultdict[str, ClassCounts] = defaultdict(ClassCounts)
    for (label, prediction), count in pairs.items():
        if label is not None:
            classes[label].support += count
            classes[label].correct += count * (label == prediction)
        if prediction is not None:
            classes[prediction].predicted += count
    return dict(sorted(classes.items()))


def pooled(classes: Collection[ClassCounts]) -> ClassCounts:
    return ClassCounts(
        correct=sum(each.correct for each in classes),
        predicted=sum(each.predicted for each in classes),
        support=sum(each.support for each in classes),
    )


def f1_scores(classes: Collection[ClassCounts], class_count: int) -> dict[str, float]:
    total = pooled(classes)
    return {
        "f1_micro": total.f1,
        "f1_macro": _ratio(sum(each.f1 for each in classes), class_count),
        "f1_weighted": _ratio(sum(each.f1 * each.support for each in classes), total.support),
    }


def matthews(classes: Collection[ClassCounts]) -> float:
    total = pooled(classes)
    rows = total.support
    covariance = total.correct * rows - sum(each.predicted * each.support for each in classes)
    predicted_spread = rows**2 - sum(each.predicted**2 for each in classes)
    label_spread = rows**2 - sum(each.support**2 for each in classes)
    return _ratio(covariance, math.sqrt(predicted_spread * label_spread))


def matthews_of_decisions(classes: Collection[ClassCounts], decisions: int) -> float:
    """For several labels a row: the coefficient over every yes-or-no decision, one per row and class."""
    yes = pooled(classes)
    agreed_no = decisions - yes.predicted - yes.support + yes.correct
    return matthews([yes, ClassCounts(agreed_no, decisions - yes.predicted, decisions - yes.support)])


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
