"""How a field of the per-example scores is combined. All rows meet on one rank first, in example order.

There is no Mean: Sum the field, and declare a Metric with `mean_of`.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from genexp import compat


class Reduction:
    def plain(self, value: Any) -> Any:
        """Return the value as it is stored in a samples file."""
        return value.tolist() if hasattr(value, "tolist") else value

    def total(self, values: Sequence[Any]) -> Any:
        raise NotImplementedError

    def __init_subclass__(cls) -> None:
        compat.adapt_two_step_reduction(cls)

    def resampler(self, values: Sequence[Any]) -> Callable[[np.ndarray], Any]:
        """Return a function for the bootstrap, which takes how often each example was drawn and returns their total."""
        raise NotImplementedError


@dataclass(frozen=True)
class Sum(Reduction):
    """Adds numbers, or lists of numbers element by element. The sum is exact, so its order can't matter."""

    def total(self, values: Sequence[Any]) -> Any:
        if isinstance(values[0], list | tuple):
            return [_exact_sum(column) for column in zip(*values, strict=True)]
        return _exact_sum(values)

    def resampler(self, values: Sequence[Any]) -> Callable[[np.ndarray], Any]:
        matrix = np.asarray(values, dtype=np.float64)
        return lambda draws: (draws @ matrix).tolist()


@dataclass(frozen=True)
class Count(Reduction):
    """Counts keys. A row gives one key or a list of keys; a key is a string, a number or a tuple of those."""

    def plain(self, value: Any) -> Any:
        value = super().plain(value)
        return [value] if isinstance(value, tuple) else value

    def total(self, values: Sequence[Any]) -> Counter[Hashable]:
        counts = Counter(key for value in values for key in _keys(value))
        return Counter(dict(sorted(counts.items(), key=repr)))  # so that ties don't depend on the rows' order

    def resampler(self, values: Sequence[Any]) -> Callable[[np.ndarray], Any]:
        # Every occurrence of a key is listed with its row and the key's id, so that NumPy can count a resample.
        key_ids: dict[Hashable, int] = {}
        occurrences = []
        for row, value in enumerate(values):
            for key in _keys(value):
                key_id = key_ids.setdefault(key, len(key_ids))
                occurrences.append((row, key_id))
        rows, ids = np.asarray(occurrences, dtype=np.int64).reshape(-1, 2).T

        def total(draws: np.ndarray) -> Counter[Hashable]:
            counts = np.bincount(ids, weights=draws[rows], minlength=len(key_ids)).astype(np.int64).tolist()
            return Counter({key: count for key, count in zip(key_ids, counts, strict=True) if count})

        return total


@dataclass(frozen=True)
class Gather(Reduction):
    """Lists every example's value, in example order."""

    def total(self, values: Sequence[Any]) -> list[Any]:
        return list(values)

    def resampler(self, values: Sequence[Any]) -> Callable[[np.ndarray], Any]:
        def total(draws: np.ndarray) -> list[Any]:
            drawn_rows = np.repeat(np.arange(len(values)), draws).tolist()
            return [values[row] for row in drawn_rows]

        return total


def _exact_sum(numbers: Sequence[float]) -> float:
    if all(isinstance(number, int) for number in numbers):
        return sum(numbers)
    non_finite = [number for number in numbers if not math.isfinite(number)]
    if non_finite:  # a NaN or an infinity is reported, not dropped
        return float(sum(non_finite))
    return math.fsum(numbers)


def _keys(value: Any) -> list[Hashable]:
    """Return the keys that one row counts. A tuple comes back from a samples file as a list, and is restored."""
    keys = value if isinstance(value, list) else [value]
    return [tuple(key) if isinstance(key, list) else key for key in keys]
