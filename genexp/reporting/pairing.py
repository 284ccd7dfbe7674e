"""The difference between evaluations of the same rows, with its confidence interval and a verdict."""

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from typing import TypedDict

from genexp.core.errors import GenexpError
from genexp.evaluation.headlines import is_of_a_part
from genexp.metrics.differences import Difference, pooled_variance, significant_together
from genexp.metrics.intervals import NoInterval
from genexp.metrics.variation import NO_RESAMPLES, paired
from genexp.reporting.saved_evaluation import SavedEvaluation
from genexp.reporting.shared_rows import on_shared_rows

# A smaller difference between two scores is rounding.
_TIE_TOLERANCE = 1e-12


class ComparedMetric(TypedDict):
    """One metric in A and in B. The difference and its 95% confidence interval are of B minus A."""

    a: float
    b: float
    difference: float
    ci_low: float | None
    ci_high: float | None
    verdict: str
    why_no_interval: str | None
    smallest_detectable: float | None
    """The smallest true difference that this comparison would find four times in five."""


def paired_difference(
    a: Sequence[SavedEvaluation],
    b: Sequence[SavedEvaluation],
    metric: str,
    others: Sequence[Sequence[float]] = (),
) -> Difference:
    """Return B less A, where each side has an evaluation for each of its seeds. Raises `NoInterval` if it can't tell.

    The rows' variance is added to the seeds'. That is pooled over both sides and the scores of any `others`.
    """
    try:
        a, b = on_shared_rows(a, b)
        variations_a, variations_b = ([evaluation.variations[metric] for evaluation in side] for side in (a, b))
    except KeyError:
        raise NoInterval(NO_RESAMPLES) from None
    except GenexpError as error:  # its samples are damaged
        raise NoInterval(str(error)) from None
    difference = paired(variations_a, variations_b)
    scores = [[variation.value for variation in side] for side in (variations_a, variations_b)]
    variance, degrees_of_freedom = pooled_variance([*scores, *others])
    if not degrees_of_freedom:
        return difference
    return difference.with_seeds(variance * (1 / len(a) + 1 / len(b)), degrees_of_freedom)


def compare_metrics(
    a: Sequence[SavedEvaluation], b: Sequence[SavedEvaluation], others: Sequence[Sequence[SavedEvaluation]] = ()
) -> dict[str, ComparedMetric]:
    """Compare each metric that all have and that has a direction. `others` are further settings, with their seeds."""
    with suppress(GenexpError):  # Damaged samples are reported below, as the reason for no interval.
        a, b = on_shared_rows(a, b)
    values_a, values_b, *values_of_others = ([evaluation.metrics() for evaluation in side] for side in (a, b, *others))
    compared: dict[str, ComparedMetric] = {}
    p_values_of_parts = {}
    for name, declared in a[0].declared.items():
        if not declared["better"] or not all(name in values for values in (*values_a, *values_b)):
            continue
        score_a, score_b = (statistics.fmean(values[name] for values in side) for side in (values_a, values_b))
        other_scores = [[values[name] for values in side if name in values] for side in values_of_others]
        difference, why_not = None, None
        try:
            difference = paired_difference(a, b, name, other_scores)
        except NoInterval as reason:
            why_not = str(reason)
        low, high = difference.interval if difference else (None, None)
        compared[name] = {
            "a": score_a,
            "b": score_b,
            "difference": score_b - score_a,
            "ci_low": low,
            "ci_high": high,
            "verdict": _verdict(score_b - score_a, difference, declared["better"]),
            "why_no_interval": why_not,
            "smallest_detectable": difference.smallest_detectable if difference else None,
        }
        if difference and is_of_a_part(name, a[0].summary.presentations[a[0].name]):
            p_values_of_parts[name] = difference.p_value

    # Among many groups, one in twenty would look like a win by chance alone.
    for name in p_values_of_parts.keys() - significant_together(p_values_of_parts):
        if compared[name]["verdict"].endswith("is better"):
            compared[name]["verdict"] = "may be chance"
    return compared


def is_tie(change: float) -> bool:
    return abs(change) <= _TIE_TOLERANCE


def _verdict(change: float, difference: Difference | None, better: str) -> str:
    if math.isnan(change):
        return "not a number"
    if is_tie(change):
        return "tie"
    if difference is None:
        return "no interval"
    if not difference.is_significant:
        return "within noise"
    return "B is better" if (change > 0) == (better == "higher") else "A is better"
