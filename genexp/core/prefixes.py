"""Finding the prefixes that token sequences share, so that the KV cache of a prefix is computed only once."""

from collections.abc import Sequence

import numpy as np

# A prefix below this fraction of its sequence saves less time than attending to its cached keys costs.
_MIN_SHARED_FRACTION = 1 / 24


def in_prefix_order(sequences: Sequence[np.ndarray]) -> list[int]:
    """Return the sequences' positions in lexicographic order, which puts those with a common prefix side by side."""
    return sorted(range(len(sequences)), key=lambda position: sort_key(sequences[position]))


def sort_key(ids: np.ndarray) -> bytes:
    """Return the token ids as big-endian bytes, which sort as the ids do."""
    return ids.astype(">u4").tobytes()


def shared_length(left: np.ndarray, right: np.ndarray) -> int:
    """Return the length of the common prefix, or 0 if it is too small a part of `right` to be worth reusing."""
    shorter_length = min(len(left), len(right))
    mismatches = np.flatnonzero(left[:shorter_length] != right[:shorter_length])
    prefix_length = int(mismatches[0]) if len(mismatches) else shorter_length
    return prefix_length if prefix_length >= _MIN_SHARED_FRACTION * len(right) else 0


def shared_lengths(ordered: Sequence[np.ndarray]) -> list[int]:
    """Return how many tokens each sequence can reuse from the one before it."""
    lengths = [0] * len(ordered)
    for position in range(1, len(ordered)):
        lengths[position] = shared_length(ordered[position - 1], ordered[position])
    return lengths
