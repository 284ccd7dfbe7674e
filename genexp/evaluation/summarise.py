"""From scored samples to metrics, confidence intervals and tables. This needs neither ranks nor a model."""

import logging
import math
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from genexp.evaluation.base import Evaluator, Table, presentation_of
from genexp.evaluation.capabilities import AdaptsToSamples, OwnEstimate, OwnRowMeans, has
from genexp.evaluation.metric import Estimate, Metric, Samples
from genexp.evaluation.statistics import estimate, totals_of
from genexp.evaluation.subsets import GROUP, MACRO, UNSEEN, WHOLE, clusters_of, group_prefixes, subsets_of, with_subsets
from genexp.evaluation.unanswered import FAILED, UNANSWERED_ROWS, is_unanswered
from genexp.evaluation.variations import row_means, variations_of
from genexp.metrics.intervals import NoInterval
from genexp.metrics.variation import Variation

log = logging.getLogger(__name__)

_GROUPS_NOT_RESAMPLED = "a group has only one row or cluster, or a cluster spans groups"


@dataclass(frozen=True)
class Summary:
    metrics: dict[str, float] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)
    declared: dict[str, Metric] = field(default_factory=dict)
    variations: dict[str, Variation] = field(default_factory=dict)
    no_interval: dict[str, str] = field(default_factory=dict)
    """Why a metric that should have an interval has none."""


def summarise(evaluator: Evaluator, samples: Samples, grouped: bool = False) -> Summary:
    """Summarise all the samples, and under a prefix each subset of them.

    The prefixes are `by/<group>/`, `macro/` for the mean of the groups, and `unseen/` for rows not trained on.
    Rows with no answer count in `n` and in `failed`, and in nothing else.
    """
    answered = [sample for sample in samples if not is_unanswered(sample)]
    if len(answered) == len(samples):
        return _summarise_answered(evaluator, samples, grouped)
    summary = _summarise_answered(evaluator, answered, grouped) if answered else Summary()
    log.warning("The first of the requests that failed: %s", next(filter(is_unanswered, samples))["error"])
    return _with_unanswered(summary, evaluator, subsets_of(samples, grouped))


def _with_unanswered(summary: Summary, evaluator: Evaluator, subsets: dict[str, Samples]) -> Summary:
    """Return the summary with the rows that it left out counted. A score that no answered row bears on is NaN."""
    groups = {sample["group"] for sample in subsets[WHOLE]} if group_prefixes(subsets) else ()
    declared = dict(summary.declared)
    if not declared or has(evaluator, OwnEstimate):  # One of lm-eval's tasks may have lost all its rows.
        declared = dict(evaluator.metrics) | declared
    of_all_rows = {name: metric for name, metric in declared.items() if not name.startswith((GROUP, MACRO, UNSEEN))}
    lost_groups = [group for group in groups if f"{GROUP}{group}/n" not in summary.metrics]
    declared = declared | with_subsets(of_all_rows, lost_groups, unseen=False)
    metrics = dict.fromkeys(declared, math.nan) | summary.metrics

    # A judge counts its own failures under the same name. A user's metric that merely has the name is left alone.
    may_count = FAILED not in declared or FAILED in presentation_of(evaluator).no_score_when
    for prefix, samples in subsets.items():
        unanswered = sum(map(is_unanswered, samples))
        own_failures = summary.metrics.get(prefix + FAILED, 0) * (len(samples) - unanswered)
        if may_count:
            metrics[prefix + FAILED] = (unanswered + own_failures) / len(samples)
        metrics[prefix + "n"] = len(samples)
        if prefix == WHOLE:
            metrics[UNANSWERED_ROWS] = unanswered
    return replace(summary, metrics=metrics, declared=declared)


def _summarise_answered(evaluator: Evaluator, samples: Samples, grouped: bool) -> Summary:
    evaluator = summariser_of(evaluator, samples)
    subsets = subsets_of(samples, grouped)
    estimates = {prefix: _estimate_with_count(evaluator, rows) for prefix, rows in subsets.items()}
    if grouped:
        estimates[MACRO] = _macro_average(evaluator, subsets, estimates)

    # Where the evaluator has a metric with a name that would be derived here, the evaluator's metric is kept.
    metrics: dict[str, float] = {}
    resampled: dict[str, np.ndarray] = {}
    for prefix, subset in estimates.items():
        for name, value in subset.values.items():
            if prefix + name not in metrics:
                metrics[prefix + name] = value
                if name in subset.resampled:
                    resampled[prefix + name] = subset.resampled[name]

    variations = _variations(evaluator, subsets, metrics, resampled) if evaluator.bootstrap else {}
    no_interval = _add_intervals(metrics, variations)
    groups = {sample["group"] for sample in samples} if grouped else ()
    possible = with_subsets(evaluator.metrics, groups, UNSEEN in subsets)
    declared = {name: metric for name, metric in possible.items() if name in metrics}
    return Summary(metrics, dict(evaluator.tables(totals_of(evaluator, samples))), declared, variations, no_interval)


def summariser_of(evaluator: Evaluator, samples: Samples) -> Evaluator:
    """Return the evaluator as it summarises these samples, which may have revealed more of its metrics."""
    return cast(Evaluator, evaluator.for_samples(samples)) if has(evaluator, AdaptsToSamples) else evaluator


def _estimate_with_count(evaluator: Evaluator, rows: Samples) -> Estimate:
    values, resampled = estimate(evaluator, rows)
    if values.get("n", len(rows)) != len(rows):
        log.warning("%s's metric 'n' gives way to the number of rows. Give it another name.", type(evaluator).__name__)
    return Estimate(values | {"n": len(rows)}, resampled)


def _variations(
    evaluator: Evaluator, subsets: dict[str, Samples], metrics: dict[str, float], resampled: dict[str, np.ndarray]
) -> dict[str, Variation]:
    declared = dict(evaluator.metrics)
    for name in resampled.keys() - declared.keys():  # an own estimate may resample what it doesn't declare
        if not name.startswith(("by/", MACRO, UNSEEN)):
            declared[name] = Metric()
    if not has(evaluator, OwnRowMeans):
        return variations_of(declared, subsets, metrics, resampled, row_means(declared, subsets))

    means, draws = {}, {}
    for prefix, samples in subsets.items():
        for name, (mean, count) in evaluator.own_row_means(samples).items():
            draws[prefix + name] = count
            if mean is not None:
                means[prefix + name] = mean
    variations = variations_of(declared, subsets, metrics, resampled, means)
    return {name: replace(variation, draws=draws.get(name, variation.draws)) for name, variation in variations.items()}


def _add_intervals(metrics: dict[str, float], variations: dict[str, Variation]) -> dict[str, str]:
    """Add `<name>_ci_low` and `<name>_ci_high` to the metrics. Returns why that was impossible, for each such name."""
    reasons = {}
    for name, variation in variations.items():
        low_name, high_name = f"{name}_ci_low", f"{name}_ci_high"
        if low_name in metrics or high_name in metrics:
            continue
        try:
            metrics[low_name], metrics[high_name] = variation.interval()
        except NoInterval as reason:
            lacks_groups = name.startswith(MACRO) and variation.mean is None and variation.resamples is None
            reasons[name] = _GROUPS_NOT_RESAMPLED if lacks_groups else str(reason)
    return reasons


def _macro_average(evaluator: Evaluator, subsets: dict[str, Samples], estimates: dict[str, Estimate]) -> Estimate:
    """Return each metric's unweighted mean over the groups that have it, and that mean on every resample."""
    clusters = {prefix: set(clusters_of(subsets[prefix])) for prefix in group_prefixes(subsets)}
    groups_are_independent = sum(map(len, clusters.values())) == len(set().union(*clusters.values()))
    macro = Estimate({}, {})
    for name in evaluator.metrics:
        groups = {prefix: estimates[prefix] for prefix in clusters if name in estimates[prefix].values}
        if not groups:
            continue
        macro.values[name] = math.fsum(group.values[name] for group in groups.values()) / len(groups)
        if groups_are_independent and all(name in group.resampled for group in groups.values()):
            resamples = []
            for position, (prefix, group) in enumerate(groups.items()):
                # Resamples of a small group vary too little, by Bessel's factor.
                value, draws = group.values[name], max(2, len(clusters[prefix]))
                with np.errstate(invalid="ignore"):
                    widened = value + (group.resampled[name] - value) * math.sqrt(draws / (draws - 1))
                # Groups of equal size get the same random draws. Rotating each by another offset decorrelates them.
                resamples.append(np.roll(widened, position))
            macro.resampled[name] = np.mean(resamples, axis=0)
    return macro
