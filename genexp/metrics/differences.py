"""Is the difference between two scores on the same rows real? docs/sweeps.md has the measured error rates.

SciPy is imported where it is used, so that the command line starts without it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from genexp.metrics.intervals import (
    NO_SPREAD,
    NOT_FINITE,
    ONE_DRAW,
    Z_95,
    Interval,
    NoInterval,
    Scale,
    share_equal_to,
    t_95,
)
from genexp.metrics.row_mean import RowMean

SIGNIFICANCE = 0.05
POWER = 0.8
"""A difference counts as detectable if a comparison would find it this often."""
_Z_POWER = NormalDist().inv_cdf(POWER)


@dataclass(frozen=True, kw_only=True)
class Difference:
    """B's score less A's, with its uncertainty."""

    centre: float
    """The middle of its interval. On few rows this lies a little nearer to 0 than the difference itself."""
    row_variance: float
    """From the choice of rows."""
    seed_variance: float = 0.0
    """From the choice of seeds."""
    degrees_of_freedom: float
    span: float | None
    """The width of the metric's scale, if it has one."""

    @property
    def standard_error(self) -> float:
        return math.sqrt(self.row_variance + self.seed_variance)

    @property
    def interval(self) -> Interval:
        reach, limit = t_95(self.degrees_of_freedom) * self.standard_error, self.span or math.inf
        return Interval(max(-limit, self.centre - reach), min(limit, self.centre + reach))

    @property
    def p_value(self) -> float:
        from scipy import special

        return float(2 * special.stdtr(self.degrees_of_freedom, -abs(self.centre) / self.standard_error))

    @property
    def is_significant(self) -> bool:
        return self.p_value < SIGNIFICANCE

    @property
    def smallest_detectable(self) -> float:
        return (t_95(self.degrees_of_freedom) + _Z_POWER) * self.standard_error

    def rows_needed(self, difference: float, rows: int) -> int | None:
        """Return how many rows like these `rows` would detect a difference, or None if the seeds' spread hides it."""
        variance_left = (difference / (Z_95 + _Z_POWER)) ** 2 - self.seed_variance
        return math.ceil(rows * self.row_variance / variance_left) if variance_left > 0 else None

    def with_seeds(self, variance: float, degrees_of_freedom: int) -> "Difference":
        """Add the variance that the seeds bring, which few seeds show only roughly.

        The two t quantiles are averaged by their variances, as Cochran and Cox proposed. Satterthwaite's formula calls
        too many winners where two seeds happen to agree.
        """
        from scipy import special

        weighted = self.row_variance * t_95(self.degrees_of_freedom) + variance * t_95(degrees_of_freedom)
        combined = float(special.stdtridf(0.975, weighted / (self.row_variance + variance)))
        return replace(self, seed_variance=variance, degrees_of_freedom=combined)


def difference_of_means(a: RowMean, b: RowMean, scale: Scale | None) -> Difference:
    changes = a.with_values(b.values - a.values)
    if changes.cluster_count < 2:
        raise NoInterval(ONE_DRAW)
    if not np.isfinite(changes.values).all():
        raise NoInterval(NOT_FINITE)
    span = scale and scale[1] - scale[0]
    agreement = 0.0
    if span is not None:
        # A change too small to matter is still a change. Only rows that changed by the very same amount agree.
        agreement = 1.0 if a.is_binary and b.is_binary else changes.agreement(span=0)
    return _allowing_for_unseen_rows(
        changes.value, changes.variance, changes.draws, changes.degrees_of_freedom, agreement, span
    )


def difference_of_resamples(value: float, resampled: np.ndarray, draws: int, scale: Scale | None) -> Difference:
    """`resampled` holds the difference on each resample of the rows, which both sides drew alike."""
    if draws < 2:
        raise NoInterval(ONE_DRAW)
    if not (math.isfinite(value) and np.isfinite(resampled).all()):
        raise NoInterval(NOT_FINITE)
    variance = float(resampled.var()) * draws / (draws - 1) if np.ptp(resampled) else 0.0
    span = scale and scale[1] - scale[0]
    # With even a handful of changed rows, a fifth of the resamples repeat the value.
    agreement = min(1.0, 5 * share_equal_to(value, resampled)) if span else 0.0
    return _allowing_for_unseen_rows(value, variance, draws, draws - 1, agreement, span)


def _allowing_for_unseen_rows(
    value: float, variance: float, draws: float, degrees_of_freedom: float, agreement: float, span: float | None
) -> Difference:
    """As in Bonett and Price's interval, imagine one more row that A wins and one that B wins, where rows agree."""
    imagined = 2 * agreement**2
    total = draws + imagined
    centre = value * draws / total
    squares = variance * draws**2 + draws * (value - centre) ** 2 + imagined * ((span or 0) ** 2 + centre**2)
    if squares <= (1e-9 * value) ** 2:
        raise NoInterval(NO_SPREAD)
    return Difference(centre=centre, row_variance=squares / total**2, degrees_of_freedom=degrees_of_freedom, span=span)


def pooled_variance(scores_by_setting: Sequence[Sequence[float]]) -> tuple[float, int]:
    """Return the variance of a score over seeds, pooled over the settings, and its degrees of freedom."""
    usable = [scores for scores in scores_by_setting if len(scores) and np.isfinite(scores).all()]
    degrees_of_freedom = sum(len(scores) - 1 for scores in usable)
    squares = sum(float(np.var(scores)) * len(scores) for scores in usable)
    return (squares / degrees_of_freedom if degrees_of_freedom else 0.0), degrees_of_freedom


def significant_together(p_values: Mapping[str, float]) -> set[str]:
    """Return the names that pass Holm's correction, under which any chance finding is as rare as for one test."""
    passed = set()
    for rank, name in enumerate(sorted(p_values, key=p_values.__getitem__)):
        if p_values[name] >= SIGNIFICANCE / (len(p_values) - rank):
            break
        passed.add(name)
    return passed


TYPICAL_SHARE_CHANGED = 0.2
"""Before anything has run, assume that two models differ in right or wrong on this share of the rows."""


def typical_difference(rows: int) -> Difference:
    """Return how uncertain a difference in accuracy on this many independent rows will be."""
    return Difference(centre=0, row_variance=TYPICAL_SHARE_CHANGED / rows, degrees_of_freedom=max(1, rows - 1), span=1)
