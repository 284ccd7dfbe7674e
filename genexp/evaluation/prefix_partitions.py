"""Splitting requests over ranks so that those with a common prefix, which is computed once, stay together."""

import bisect
from collections.abc import Sequence

import numpy as np

from genexp.core.prefixes import in_prefix_order, shared_length, shared_lengths
from genexp.evaluation.partitions import balanced

# A reproducible evaluation is this many batches, each within these sizes.
_BATCHES, _SMALLEST, _LARGEST = 16, 8, 256


class PrefixPartitioner:
    def __init__(self, parts: Sequence[Sequence[np.ndarray]], costs: Sequence[float]) -> None:
        """`parts` are each request's sequences, whose tokens its cost includes."""
        self._starts = [each[0] if each else np.empty(0, np.int32) for each in parts]
        within = [sum(shared_length(each[0], other) for other in each[1:]) for each in parts]
        self._costs = [max(1, cost - saved) for cost, saved in zip(costs, within, strict=True)]
        self._order = in_prefix_order(self._starts)
        self._places = np.argsort(self._order).tolist()

    def partition(self, world_size: int) -> list[list[int]]:
        """Runs of requests that start alike, unless spreading them evenly would finish sooner."""
        saved = shared_lengths([self._starts[at] for at in self._order])

        def runs(most: int) -> list[list[int]]:
            found: list[list[int]] = [[]]
            load = 0.0
            for at, shared in zip(self._order, saved, strict=True):
                load += max(1, self._costs[at] - shared)
                if load > most and found[-1]:
                    found.append([])
                    load = self._costs[at]
                found[-1].append(at)
            return found

        loads = range(int(sum(self._costs)) + 2)
        together = runs(bisect.bisect_left(loads, True, key=lambda most: len(runs(most)) <= world_size))
        together += [[] for _ in range(world_size - len(together))]
        chosen = min(balanced(self._costs, world_size), together, key=lambda shards: max(map(self.cost, shards)))
        return [sorted(shard) for shard in chosen]

    def fixed_batches(self) -> list[list[int]]:
        size = min(_LARGEST, max(_SMALLEST, -(-len(self._order) // _BATCHES)))
        return [self._order[start : start + size] for start in range(0, len(self._order), size)]

    def cost(self, members: Sequence[int]) -> float:
        ordered = sorted(members, key=self._places.__getitem__)
        saved = shared_lengths([self._starts[at] for at in ordered])
        return sum(max(1, self._costs[at] - shared) for at, shared in zip(ordered, saved, strict=True))
