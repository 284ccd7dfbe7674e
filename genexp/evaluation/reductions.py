"""How a field of the per-example scores is combined over examples and ranks.

There is no Mean, because a mean of per-rank means depends on the sharding. Sum the field and divide by `n`.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

Indexed = Sequence[tuple[int, Any]]
"""Values with their examples' indices."""


class Reduction:
    def plain(self, value: Any) -> Any:
        """The value as it is stored in a samples file."""
        return value.tolist() if hasattr(value, "tolist") else value

    def partial(self, values: Indexed) -> Any:
        """One rank's share of the total. This is all that travels between ranks."""
        raise NotImplementedError

    def merge(self, partials: Sequence[Any]) -> Any:
        raise NotImplementedError

    def resampler(self, values: Sequence[Any]) -> Callable[[np.ndarray], Any]:
        """A function from how often each example was drawn to the total of that resample."""
        raise NotImplementedError


@dataclass(frozen=True)
class Sum(Reduction):
    """Adds numbers, or lists of numbers element by element. The sum is exact, so its order can't matter."""

    def partial(self, values: Indexed) -> Any:
        return _add([value for _, value in values], _exact_sum) if values else None

    def merge(self, partials: Sequence[Any]) -> Any:
        return _add([each for each in partials if each is not None], _rounded_sum)

    def resampler(self, values: Sequence[Any]) -> Callable[[np.ndarray], Any]:
        matrix = np.asarray(values, dtype=np.float64)
        return lambda draws: (draws @ matrix).tolist()


@dataclass(frozen=True)
class Count(Reduction):
    """Counts keys. A row gives one key or a list of keys; a key is a string, a number or a tuple of those."""

    def plain(self, value: Any) -> Any:
        value = super().plain(value)
        return [value] if isinstance(value, tuple) else value

    def partial(self, values: Indexed) -> Counter[Hashable]:
        return Counter(key for _, value in values for key in _keys(value))

    def merge(self, partials: Sequence[Any]) -> Counter[Hashable]:
        total: Counter[Hashable] = sum(partials, Counter())
        return Counter(dict(sorted(total.items(), key=repr)))  # so that ties don't depend on the sharding

    def resampler(self, values: Sequence[Any]) -> Callable[[np.ndarray], Any]:
        numbers: dict[Hashable, int] = {}
        pairs = [
            (row, numbers.setdefault(key, len(numbers))) for row, value in enumerate(values) for key in _keys(value)
        ]
        rows, keys = np.asarray(pairs, dtype=np.int64).reshape(-1, 2).T

        def total(draws: np.ndarray) -> Counter[Hashable]:
            counts = np.bincount(keys, draws[rows], len(numbers)).astype(np.int64).tolist()
            return Counter({key: count for key, count in zip(numbers, counts, strict=True) if count})

        return total


@dataclass(frozen=True)
class Gather(Reduction):
    """Lists every example's value, in example order."""

    def partial(self, values: Indexed) -> Indexed:
        return values

    def merge(self, partials: Sequence[Any]) -> list[Any]:
        return [value for _, value in sorted((pair for each in partials for pair in each), key=lambda pair: pair[0])]

    def resampler(self, values: Sequence[Any]) -> Callable[[np.ndarray], Any]:
        return lambda draws: [values[row] for row in np.repeat(np.arange(len(values)), draws).tolist()]


def _add(values: Sequence[Any], add: Callable[[Sequence[Any]], Any]) -> Any:
    if isinstance(values[0], list | tuple):
        return [add(column) for column in zip(*values, strict=True)]
    return add(values)


def _exact_sum(numbers: Sequence[Any]) -> int | float | Fraction:
    if all(isinstance(each, int) for each in numbers):
        return sum(numbers)
    if odd := [each for each in numbers if not math.isfinite(each)]:
        return float(sum(odd))  # a NaN or an infinity is reported, not dropped
    return sum(map(Fraction, numbers), Fraction())


def _rounded_sum(numbers: Sequence[Any]) -> int | float:
    total = _exact_sum(numbers)
    return total if isinstance(total, int) else float(total)


def _keys(value: Any) -> list[Hashable]:
    return [tuple(key) if isinstance(key, list) else key for key in (value if isinstance(value, list) else [value])]
