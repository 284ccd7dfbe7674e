"""Comparing tool calls."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any


def same_calls(given: Iterable[Mapping[str, Any]], expected: Iterable[Mapping[str, Any]]) -> bool:
    """In any order, with the arguments as JSON values."""
    return Counter(map(_comparable, given)) == Counter(map(_comparable, expected))


def same_names(given: Iterable[Mapping[str, Any]], expected: Iterable[Mapping[str, Any]]) -> bool:
    return Counter(each["name"] for each in given) == Counter(each["name"] for each in expected)


def _comparable(value: Any) -> Hashable:
    """1 equals 1.0, as in JSON. Unlike in Python, it doesn't equal true."""
    if isinstance(value, Mapping):
        return frozenset((key, _comparable(each)) for key, each in value.items())
    if isinstance(value, list | tuple):
        return "list", *map(_comparable, value)
    return ("bool", value) if isinstance(value, bool) else value
