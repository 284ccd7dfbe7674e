"""Agreement between two series of numbers."""

import math
from collections.abc import Sequence

import numpy as np


def pearson(left: Sequence[float] | np.ndarray, right: Sequence[float] | np.ndarray) -> float:
    """NaN if either series is constant."""
    if np.ptp(left) == 0 or np.ptp(right) == 0:
        return math.nan
    return float(np.corrcoef(left, right)[0, 1])


def spearman(left: Sequence[float], right: Sequence[float]) -> float:
    return pearson(_ranks(left), _ranks(right))


def _ranks(values: Sequence[float]) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, group_of_value, group_sizes = np.unique(values, return_inverse=True, return_counts=True)
    highest_ranks = group_sizes.cumsum()
    mean_ranks = highest_ranks - (group_sizes - 1) / 2
    return mean_ranks[group_of_value]
