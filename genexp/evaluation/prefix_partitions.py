"""Splitting requests over ranks so that those with a common prefix, which is computed once, stay together."""

import bisect
import math
from collections.abc import Sequence

import numpy as np

from genexp.core.prefixes import in_prefix_order, shared_length, shared_lengths
from genexp.evaluation.partitions import balanced

# A reproducible evaluation aims at this many batches, as far as the limits on a batch's size allow.
_TARGET_BATCH_COUNT = 16
_MIN_BATCH_SIZE = 8
_MAX_BATCH_SIZE = 256


class PrefixPartitioner:
    """Requests are known by their positions, and are sorted by the tokens of their first sequence."""

    def __init__(self, sequences_by_request: Sequence[Sequence[np.ndarray]], costs: Sequence[float]) -> None:
        """`costs` are in tokens, and count every sequence of a request in full."""
        self._first_sequences: list[np.ndarray] = []
        self._costs: list[float] = []
        for sequences, cost in zip(sequences_by_request, costs, strict=True):
            first = sequences[0] if sequences else np.empty(0, np.int32)
            reused_tokens = sum(shared_length(first, sequence) for sequence in sequences[1:])
            self._first_sequences.append(first)
            self._costs.append(max(1, cost - reused_tokens))
        self._order = in_prefix_order(self._first_sequences)
        self._place_in_order = np.argsort(self._order).tolist()

    def partition(self, world_size: int) -> list[list[int]]:
        """Return each rank's requests. Those with a common prefix stay together, unless an even spread is faster."""
        reused_tokens = self._reused_tokens(self._order)

        def is_enough(max_load: int) -> bool:
            return len(self._cut_into_shards(max_load, reused_tokens)) <= world_size

        # A binary search finds the smallest load per rank with which the ranks can take all the requests.
        smallest_load = bisect.bisect_left(range(int(sum(self._costs)) + 2), True, key=is_enough)
        by_prefix = self._cut_into_shards(smallest_load, reused_tokens)
        by_prefix += [[] for _ in range(world_size - len(by_prefix))]
        by_cost = balanced(self._costs, world_size)
        fastest = min(by_cost, by_prefix, key=lambda shards: max(map(self.cost, shards)))
        return [sorted(shard) for shard in fastest]

    def fixed_batches(self) -> list[list[int]]:
        """Return batches that don't depend on the number of ranks."""
        size = math.ceil(len(self._order) / _TARGET_BATCH_COUNT)
        size = min(_MAX_BATCH_SIZE, max(_MIN_BATCH_SIZE, size))
        return [self._order[start : start + size] for start in range(0, len(self._order), size)]

    def cost(self, positions: Sequence[int]) -> float:
        """Return the cost of answering these requests on one rank, with shared prefixes counted once."""
        ordered = sorted(positions, key=self._place_in_order.__getitem__)
        reused_tokens = self._reused_tokens(ordered)
        return sum(
            max(1, self._costs[position] - reused) for position, reused in zip(ordered, reused_tokens, strict=True)
        )

    def _reused_tokens(self, ordered: Sequence[int]) -> list[int]:
        """Return how many tokens each of these requests can reuse from the one before it."""
        return shared_lengths([self._first_sequences[position] for position in ordered])

    def _cut_into_shards(self, max_load: int, reused_tokens: Sequence[int]) -> list[list[int]]:
        """Cut the sorted requests into consecutive shards, starting a new one whenever `max_load` would be passed."""
        shards: list[list[int]] = [[]]
        load = 0.0
        for position, reused in zip(self._order, reused_tokens, strict=True):
            load += max(1, self._costs[position] - reused)
            if load > max_load and shards[-1]:
                shards.append([])
                load = self._costs[position]  # the first request of a shard has no prefix to reuse
            shards[-1].append(position)
        return shards
