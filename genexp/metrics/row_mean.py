"""A metric that is a weighted mean of one value per row, and how much it would vary over other draws of the rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

# Values on a scale of 0 to 1 count as alike if they are this close.
_ALIKE_WITHIN = 0.05
# Smaller strata say too little about their own spread, so they are taken together. That can only overstate it.
_FEWEST_CLUSTERS_IN_A_STRATUM = 8


@dataclass(frozen=True, eq=False)
class RowMean:
    """The arrays have one entry per row."""

    values: np.ndarray
    weights: np.ndarray
    """They add up to 1."""
    strata: np.ndarray
    """A stratum is a part of the data whose size and weight are fixed, such as one group of a macro average."""
    clusters: np.ndarray
    """Rows with the same number here are one draw, as the questions on one passage are."""

    @classmethod
    def of(cls, values: Sequence[float], clusters: Sequence[int]) -> "RowMean":
        """Return the plain mean. A cluster's number must be the same in any mean that this is combined with."""
        count = len(values)
        return cls(np.asarray(values, float), np.full(count, 1 / count), np.zeros(count, int), np.asarray(clusters))

    @classmethod
    def stratified(cls, parts: Sequence["RowMean"], weights: Sequence[float]) -> "RowMean":
        """Return the weighted mean of other means. Their rows fall in separate strata."""
        first_strata = np.cumsum([0, *(part.strata.max() + 1 for part in parts[:-1])])
        return cls(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.weights * weight for part, weight in zip(parts, weights, strict=True)]),
            np.concatenate([part.strata + first for part, first in zip(parts, first_strata, strict=True)]),
            np.concatenate([part.clusters for part in parts]),
        )

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "RowMean":
        return cls(**{field.name: np.asarray(saved[field.name]) for field in fields(cls)})

    def to_json(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name).tolist() for field in fields(self)}

    def with_values(self, values: np.ndarray) -> "RowMean":
        return replace(self, values=values)

    @property
    def value(self) -> float:
        return float(self.weights @ self.values)

    @property
    def is_binary(self) -> bool:
        return bool(np.isin(self.values, (0, 1)).all())

    @property
    def is_plain(self) -> bool:
        """Whether the rows are independent and weigh the same."""
        return self.cluster_count == len(self.values) and bool(np.allclose(self.weights, self.weights[0]))

    @property
    def cluster_count(self) -> int:
        return int(self._cluster_numbers.max()) + 1

    @cached_property
    def draws(self) -> float:
        """Kish's effective sample size: how many independent draws of equal weight these rows are worth."""
        return _effective_draws(self._cluster_numbers, self.weights)

    @cached_property
    def degrees_of_freedom(self) -> float:
        """Each stratum's own mean uses up one of its draws."""
        return max(1.0, self.draws * (1 - len(self._merged_strata) / self.cluster_count))

    @cached_property
    def variance(self) -> float:
        """The variance of the mean. For a plain mean its root is the usual standard error."""
        if self.cluster_count < 2:
            return math.nan
        residuals = np.zeros(len(self.values))
        for rows in self._merged_strata:
            values, weights = self.values[rows], self.weights[rows]
            draws = _effective_draws(self._cluster_numbers[rows], weights)
            if draws < _FEWEST_CLUSTERS_IN_A_STRATUM - 0.5 and len(rows) < len(self.values):
                # So few draws may agree by chance, so their distance from the other rows' mean stands in for a spread.
                other_rows = np.delete(np.arange(len(self.values)), rows)
                residuals[rows] = values - np.average(self.values[other_rows], weights=self.weights[other_rows])
            else:
                residuals[rows] = (values - np.average(values, weights=weights)) * np.sqrt(draws / (draws - 1))
        return float(np.square(np.bincount(self._cluster_numbers, self.weights * residuals)).sum())

    @property
    def skewness(self) -> float:
        """Of the mean, which is less skewed than the rows by the root of their number."""
        deviations = np.bincount(self._cluster_numbers, self.weights * (self.values - self.value))
        return float((deviations**3).sum() / (deviations**2).sum() ** 1.5)

    def agreement(self, span: float) -> float:
        """Return the share of the rows that are close to their stratum's median, on a scale that is `span` wide."""
        share = 0.0
        for rows in self._merged_strata:
            values = self.values[rows]
            median = np.quantile(values, 0.5, method="nearest")
            share += self.weights[rows][np.abs(values - median) <= _ALIKE_WITHIN * span].sum()
        return float(share)

    @cached_property
    def _cluster_numbers(self) -> np.ndarray:
        return np.unique(self.clusters, return_inverse=True)[1]

    @cached_property
    def _merged_strata(self) -> list[np.ndarray]:
        """The positions of each large stratum's rows, and those of all the small strata together."""
        large: list[np.ndarray] = []
        small: list[np.ndarray] = []
        for stratum in np.unique(self.strata):
            (rows,) = np.nonzero(self.strata == stratum)
            is_large = len(np.unique(self.clusters[rows])) >= _FEWEST_CLUSTERS_IN_A_STRATUM
            (large if is_large else small).append(rows)
        return [*large, np.concatenate(small)] if small else large


def _effective_draws(cluster_numbers: np.ndarray, weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / np.square(np.bincount(cluster_numbers, weights)).sum())
