"""Ways to split work over ranks: pure functions from each unit's cost and the world size to positions per rank."""

import heapq
from collections.abc import Callable, Sequence

from genexp.core.errors import GenexpError

Shard = Callable[[Sequence[float], int], Sequence[Sequence[int]]]


def strided(costs: Sequence[float], world_size: int) -> list[list[int]]:
    """Deal the units out to the ranks in turn."""
    return [list(range(rank, len(costs), world_size)) for rank in range(world_size)]


def contiguous(costs: Sequence[float], world_size: int) -> list[list[int]]:
    """Give each rank one block of consecutive units."""
    bounds = [len(costs) * rank // world_size for rank in range(world_size + 1)]
    return [list(range(bounds[rank], bounds[rank + 1])) for rank in range(world_size)]


def balanced(costs: Sequence[float], world_size: int) -> list[list[int]]:
    """Give each unit, from the most costly down, to the rank with the least work so far."""
    shards: list[list[int]] = [[] for _ in range(world_size)]
    loads = [(0.0, 0, rank) for rank in range(world_size)]  # a heap of (total cost, number of units, rank)
    for position in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, count, rank = loads[0]
        shards[rank].append(position)
        heapq.heapreplace(loads, (load + costs[position], count + 1, rank))
    return [sorted(shard) for shard in shards]


def check_partition(shards: Sequence[Sequence[int]], units: int, world_size: int) -> None:
    if len(shards) != world_size or sorted(position for shard in shards for position in shard) != list(range(units)):
        raise GenexpError(f"`shard` must give each of the {units} units to exactly one of the {world_size} ranks")
