"""Sequences that start alike. In sorted order, each has most in common with the one just before it."""

from collections.abc import Sequence

import numpy as np

# Sharing less than this part of a sequence saves less than attending to cached keys costs.
_WORTH_SHARING = 1 / 24


def in_prefix_order(sequences: Sequence[np.ndarray]) -> list[int]:
    return sorted(range(len(sequences)), key=lambda at: sequences[at].astype(">u4").tobytes())


def shared_length(left: np.ndarray, right: np.ndarray) -> int:
    """How many of its leading tokens `right` should take over from `left`."""
    most = min(len(left), len(right))
    different = np.flatnonzero(left[:most] != right[:most])
    common = int(different[0]) if len(different) else most
    return common if common >= _WORTH_SHARING * len(right) else 0


def shared_lengths(ordered: Sequence[np.ndarray]) -> list[int]:
    return [shared_length(ordered[at - 1], each) if at else 0 for at, each in enumerate(ordered)]
