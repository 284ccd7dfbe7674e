"""How one score would vary over other draws of the rows. Its interval, and any comparison with it, come from this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from genexp.metrics.differences import Difference, difference_of_means, difference_of_resamples
from genexp.metrics.intervals import (
    ONE_DRAW,
    SHARE,
    Interval,
    NoInterval,
    Scale,
    interval_of_mean,
    interval_of_resamples,
)
from genexp.metrics.row_mean import RowMean

NO_RESAMPLES = "it could not be resampled"
OTHER_DRAWS = "the two sides were resampled differently, as with another `cluster_by`"


@dataclass(frozen=True, kw_only=True, eq=False)
class Variation:
    """A score that is a mean of the rows' values has `mean`. Any other has only its bootstrap `resamples`."""

    value: float
    draws: int
    """The number of rows, or of clusters."""
    scale: Scale | None = None
    mean: RowMean | None = None
    resamples: np.ndarray | None = None

    def interval(self) -> Interval:
        if self.mean is not None:
            low, high = interval_of_mean(self.mean, self.finite_scale)
        elif self.resamples is not None:
            low, high = interval_of_resamples(self.value, self.resamples, self.draws, self.finite_scale)
        else:
            raise NoInterval(ONE_DRAW if self.draws < 2 else NO_RESAMPLES)
        lowest, highest = self.scale or (-math.inf, math.inf)
        return Interval(max(float(lowest), low), min(float(highest), high))

    @property
    def finite_scale(self) -> Scale | None:
        """A scale with one end, such as a squared error's, only keeps the interval from passing that end."""
        return self.scale if self.scale and math.isfinite(self.scale[1] - self.scale[0]) else None


def inferred_scale(values: np.ndarray, higher_is_better: bool) -> Scale | None:
    """For a metric that declares no scale: values from 0 to 1 are shares, unless they may just be small errors."""
    if not ((values >= 0) & (values <= 1 + 1e-9)).all():
        return None
    return SHARE if higher_is_better or np.isin(values, (0, 1)).all() else None


def paired(a: Sequence[Variation], b: Sequence[Variation]) -> Difference:
    """Return B less A as far as the rows make it uncertain. A side with several seeds counts by their average."""
    both = [*a, *b]
    scale = both[0].finite_scale if all(variation.scale == both[0].scale for variation in both) else None
    means = [variation.mean for variation in both if variation.mean is not None]
    if len(means) == len(both) and len({len(mean.values) for mean in means}) == 1:
        layout = min(means, key=lambda mean: mean.cluster_count)  # if any side knows that rows are related, they are
        values_a = np.mean([mean.values for mean in means[: len(a)]], axis=0)
        values_b = np.mean([mean.values for mean in means[len(a) :]], axis=0)
        return difference_of_means(layout.with_values(values_a), layout.with_values(values_b), scale)

    series = [variation.resamples for variation in both if variation.resamples is not None]
    if len(series) < len(both):
        raise NoInterval(NO_RESAMPLES)
    if len({variation.draws for variation in both}) > 1:
        raise NoInterval(OTHER_DRAWS)
    count = min(map(len, series))
    resampled = np.array([resamples[:count] for resamples in series])
    values = [variation.value for variation in both]
    with np.errstate(invalid="ignore"):
        difference = float(np.mean(values[len(a) :]) - np.mean(values[: len(a)]))
        differences = resampled[len(a) :].mean(axis=0) - resampled[: len(a)].mean(axis=0)
    return difference_of_resamples(difference, differences, both[0].draws, scale)
