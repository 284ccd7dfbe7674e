"""Classification metrics from counts, with scikit-learn's definitions and `zero_division=0`."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

Pairs = Mapping[tuple[str | None, str | None], int]
"""Counts of (label, prediction). With several labels a row, None stands for a class that one side lacks."""


@dataclass
class ClassCounts:
    """The counts for one class. `support` is how many rows truly have it."""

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
            if label == prediction:
                classes[label].correct += count
        if prediction is not None:
            classes[prediction].predicted += count
    return dict(sorted(classes.items()))


def pooled(classes: Collection[ClassCounts]) -> ClassCounts:
    """Return the sum of the classes' counts."""
    return ClassCounts(
        correct=sum(counts.correct for counts in classes),
        predicted=sum(counts.predicted for counts in classes),
        support=sum(counts.support for counts in classes),
    )


def f1_scores(classes: Collection[ClassCounts], class_count: int) -> dict[str, float]:
    total = pooled(classes)
    return {
        "f1_micro": total.f1,
        "f1_macro": _ratio(sum(counts.f1 for counts in classes), class_count),
        "f1_weighted": _ratio(sum(counts.f1 * counts.support for counts in classes), total.support),
    }


def matthews(classes: Collection[ClassCounts]) -> float:
    """Return the Matthews correlation coefficient, for any number of classes."""
    total = pooled(classes)
    rows = total.support
    covariance = total.correct * rows - sum(counts.predicted * counts.support for counts in classes)
    predicted_spread = rows**2 - sum(counts.predicted**2 for counts in classes)
    label_spread = rows**2 - sum(counts.support**2 for counts in classes)
    return _ratio(covariance, math.sqrt(predicted_spread * label_spread))


def matthews_of_decisions(classes: Collection[ClassCounts], decisions: int) -> float:
    """For several labels a row: the coefficient over every yes-or-no decision, one per row and class."""
    yes = pooled(classes)
    agreed_no = decisions - yes.predicted - yes.support + yes.correct
    no = ClassCounts(correct=agreed_no, predicted=decisions - yes.predicted, support=decisions - yes.support)
    return matthews([yes, no])


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
