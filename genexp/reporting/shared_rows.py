"""Evaluations as they would be on the rows that all of them answered, so that they can still be paired."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from genexp.evaluation.sample import Sample
from genexp.evaluation.subsets import clusters_of
from genexp.evaluation.summarise import summarise
from genexp.evaluation.unanswered import is_unanswered
from genexp.metrics.row_mean import RowMean
from genexp.metrics.variation import Variation
from genexp.reporting.saved_evaluation import SavedEvaluation

Side = Sequence[SavedEvaluation]


def on_shared_rows(a: Side, b: Side) -> tuple[Side, Side]:
    """Return both sides without any row that a server failed on in either. Under `cluster_by`, its cluster goes."""
    both = [*a, *b]
    if len({evaluation.unanswered for evaluation in both}) < 2:
        return a, b
    if len({evaluation.metrics()["n"] for evaluation in both}) > 1:  # They have other data, and can't be paired at all.
        return a, b
    failed = frozenset().union(*(evaluation.unanswered for evaluation in both))
    left_out = set(failed)
    for evaluation in both:
        clusters = clusters_of(evaluation.samples())
        failed_clusters = {clusters[index] for index in failed}
        left_out.update(index for index, cluster in enumerate(clusters) if cluster in failed_clusters)
    narrowed = [
        _Narrowed(whole.summary, whole.name, whole.step, whole.trust_code, frozenset(left_out)) for whole in both
    ]
    return narrowed[: len(a)], narrowed[len(a) :]


@dataclass(frozen=True)
class _Narrowed(SavedEvaluation):
    left_out: frozenset[int] = frozenset()

    @cached_property
    def unanswered(self) -> frozenset[int]:
        return self.left_out

    def metrics(self) -> dict[str, float]:
        """A score that can't be computed again is NaN, since its value over other rows would mislead."""
        metrics = self._whole.metrics()
        for name, declared in self.declared.items():
            if declared["better"] and name in metrics:
                metrics[name] = self.variations[name].value if name in self.variations else math.nan
        return metrics

    @cached_property
    def variations(self) -> dict[str, Variation]:
        samples = self.samples()
        kept = [sample for sample in samples if sample.index not in self.left_out]
        if not kept:
            return {}
        variations, others = {}, {}
        for name, variation in self._whole.variations.items():
            mean = variation.mean or (None if "/" in name else _mean_of_scores(variation.value, samples))
            if mean is None:
                others[name] = variation
            elif narrowed := _with_clusters(mean, clusters_of(kept)):
                variations[name] = Variation(
                    value=narrowed.value, draws=narrowed.cluster_count, scale=variation.scale, mean=narrowed
                )
        if others and (evaluator := self.rebuild_evaluator()):
            return summarise(evaluator, kept, self.is_grouped).variations | variations
        return variations

    @cached_property
    def _whole(self) -> SavedEvaluation:
        return SavedEvaluation(self.summary, self.name, self.step, self.trust_code)


def _mean_of_scores(value: float, samples: Sequence[Sample]) -> RowMean | None:
    """Return the column `score` if this value is its mean, as a judge's score or win rate is."""
    answered = [sample for sample in samples if not is_unanswered(sample)]
    scores = [sample.get("score") for sample in answered]
    numbers = [score for score in scores if isinstance(score, int | float)]
    if len(numbers) < len(scores) or not math.isclose(statistics.fmean(numbers), value):
        return None
    return RowMean.of(numbers, clusters_of(answered))


def _with_clusters(mean: RowMean, clusters: Sequence[int]) -> RowMean | None:
    """Return the mean of the rows in these clusters. Each stratum, such as a group, keeps its weight."""
    is_kept = np.isin(mean.clusters, clusters)
    if not is_kept.any():
        return None
    strata, weights = mean.strata[is_kept], mean.weights[is_kept]
    weights = weights * np.bincount(mean.strata, mean.weights)[strata] / np.bincount(strata, weights)[strata]
    return replace(
        mean,
        values=mean.values[is_kept],
        weights=weights / weights.sum(),
        strata=strata,
        clusters=mean.clusters[is_kept],
    )
