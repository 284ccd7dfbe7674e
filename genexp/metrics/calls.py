"""Comparing tool calls."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any


def same_calls(predicted: Iterable[Mapping[str, Any]], expected: Iterable[Mapping[str, Any]]) -> bool:
    """Whether both have the same calls in any order. Arguments are compared as JSON values."""
    return Counter(map(_comparable, predicted)) == Counter(map(_comparable, expected))


def same_names(predicted: Iterable[Mapping[str, Any]], expected: Iterable[Mapping[str, Any]]) -> bool:
    return Counter(call["name"] for call in predicted) == Counter(call["name"] for call in expected)


def _comparable(value: Any) -> Hashable:
    """Return a hashable form of a JSON value, in which 1 equals 1.0 but, unlike in Python, doesn't equal true."""
    if isinstance(value, Mapping):
        return frozenset((key, _comparable(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return "list", *map(_comparable, value)
    return ("bool", value) if isinstance(value, bool) else value
