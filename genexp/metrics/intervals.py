"""95% confidence intervals of one score. docs/sweeps.md has their measured coverage.

A few rows that agree show no spread, though the next row may well differ. So a score that lies on a known scale gets
Wilson's interval, which allows for that. A score with no scale gets none if its rows all agree.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from genexp.metrics.row_mean import RowMean

Scale = tuple[float, float]
"""The lowest and the highest value that a metric can have."""
SHARE: Scale = (0.0, 1.0)

Z_95 = NormalDist().inv_cdf(0.975)

ONE_DRAW = "there is only one row or cluster"
NO_SPREAD = "the rows all agree, and the metric has no known scale"
NOT_FINITE = "it is not a finite number on every resample of the rows"


class Interval(NamedTuple):
    low: float
    high: float


class NoInterval(Exception):
    """No honest interval exists. The message says why."""


def t_95(degrees_of_freedom: float) -> float:
    """Return how many standard errors a 95% interval reaches to each side."""
    from scipy import special  # here, so that the command line starts without it

    return float(special.stdtrit(degrees_of_freedom, 0.975))


def interval_of_mean(mean: RowMean, scale: Scale | None) -> Interval:
    if mean.cluster_count < 2:
        raise NoInterval(ONE_DRAW)
    if not np.isfinite(mean.values).all():
        raise NoInterval(NOT_FINITE)
    if scale is None:
        return _skew_corrected_t(mean)
    if scale == SHARE and mean.is_binary and mean.is_plain and not mean.strata.any():
        return wilson(mean.value, mean.draws, Z_95)
    agreement = mean.agreement(scale[1] - scale[0])
    return _on_scale(mean.value, mean.variance, mean.draws, mean.degrees_of_freedom, agreement, scale)


def interval_of_resamples(value: float, resamples: np.ndarray, draws: int, scale: Scale | None) -> Interval:
    """For a metric that is no mean, such as F1 or BLEU. `resamples` are its values in a bootstrap of `draws` rows."""
    if draws < 2:
        raise NoInterval(ONE_DRAW)
    if not (math.isfinite(value) and np.isfinite(resamples).all()):
        raise NoInterval(NOT_FINITE)
    if scale is not None:
        variance = float(resamples.var()) * draws / (draws - 1)
        return _on_scale(value, variance, draws, draws - 1, share_equal_to(value, resamples), scale)
    if np.allclose(resamples, resamples[0], rtol=1e-9, atol=0):
        raise NoInterval(NO_SPREAD)
    # The percentile interval is too narrow on few rows. Hesterberg's correction widens it as t widens z.
    tail = NormalDist().cdf(-math.sqrt(draws / (draws - 1)) * t_95(draws - 1))
    low, high = np.quantile(resamples, [tail, 1 - tail])
    return Interval(float(low), float(high))


def share_equal_to(value: float, resamples: np.ndarray) -> float:
    """Return the share of the resamples that give exactly the score itself.

    It stands in for how much the rows agree: it is 1 if they all do, and near 0 if they vary continuously.
    """
    return float(np.isclose(resamples, value, rtol=1e-6, atol=1e-9).mean())


def wilson(share: float, trials: float, quantile: float) -> Interval:
    """Wilson's score interval. SciPy's takes only whole numbers of trials, and an effective number isn't one."""
    share, extra = min(1.0, max(0.0, share)), quantile**2 / trials
    centre = (share + extra / 2) / (1 + extra)
    reach = math.sqrt(extra * share * (1 - share) + extra**2 / 4) / (1 + extra)
    return Interval(0.0 if share == 0 else centre - reach, 1.0 if share == 1 else centre + reach)


def _on_scale(
    value: float, variance: float, draws: float, degrees_of_freedom: float, agreement: float, scale: Scale
) -> Interval:
    """Return Wilson's interval, for as many right-or-wrong trials as would vary as much as this score does.

    `agreement` is the share of the rows that have about the same value, from 0 to 1.
    """
    lowest, span = scale[0], scale[1] - scale[0]
    share = min(1.0, max(0.0, (value - lowest) / span))
    # Sums of squared deviations: of these rows, and of as many rows that are each 0 or 1 and have the same mean.
    observed, if_binary = variance / span**2 * draws * (draws - 1), draws * share * (1 - share)
    # Rows that agree may hide rare ones that don't. Two imagined rows at each end of the scale would add 1 to both
    # sums. That allowance fades quickly as the rows vary, since their own spread can then be trusted.
    unseen = agreement**2
    if observed + unseen == 0:
        raise NoInterval(NO_SPREAD)
    effective_trials = draws * (if_binary + unseen) / (observed + unseen)
    low, high = wilson(share, effective_trials, t_95(degrees_of_freedom))
    return Interval(lowest + span * low, lowest + span * high)


def _skew_corrected_t(mean: RowMean) -> Interval:
    """Student's interval, lengthened on the side of a long tail, such as squared errors have, by Hall's method."""
    if np.ptp(mean.values) == 0 or mean.variance == 0:
        raise NoInterval(NO_SPREAD)
    error, quantile, bend = math.sqrt(mean.variance), t_95(mean.degrees_of_freedom), mean.skewness / 3

    def skewed(symmetric: float) -> float:
        return float(np.cbrt(1 + 3 * bend * (symmetric - bend / 2)) - 1) / bend if abs(bend) > 1e-6 else symmetric

    # These are quantiles of (mean - truth) / error. So the upper one says how far below the mean the truth may lie.
    below, above = max(quantile, skewed(quantile)), max(quantile, -skewed(-quantile))
    return Interval(mean.value - below * error, mean.value + above * error)
