"""Gathering a sharded model one layer at a time, while each rank runs forward passes at its own pace.

Every rank takes part in every all-gather, in the same order. So the ranks vote on a sweep: each names the layers that
it expects to run next, and all gather every layer that was named, in the model's order. A rank drops the layers that
it doesn't need. When it needs one that the sweep has left out or passed, it serves the rest of the sweep and votes
again. So a wrong expectation costs time, but ranks may run any number of passes through any layers without a hang.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from genexp.core import ranks
from genexp.core.errors import GenexpError
from genexp.models.memory import is_out_of_memory


@contextmanager
def gathering_in_lockstep(stacks: Sequence[Sequence[nn.Module]]) -> Iterator[None]:
    """Within this context, each layer is gathered for its forward pass. All ranks must enter and leave it together.

    A stack is a list of layers that usually run one after another, such as those of a decoder or a vision tower.
    """
    sweeps = _Sweeps(stacks)
    with ExitStack() as hooks:
        hooks.callback(sweeps.drop_prefetched)
        for layer in sweeps.layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: sweeps.gather(layer)))
            hooks.enter_context(layer.register_forward_hook(lambda layer, *_: reshard(layer), always_call=True))
        yield
        sweeps.serve_the_others()


def fsdp_units(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def reshard(model: nn.Module) -> None:
    """Free all gathered weights, so that this rank holds only its shards."""
    for unit in fsdp_units(model):
        unit.reshard()


class _Sweeps:
    """One rank's part in the sweeps. A layer goes by its position in `layers`.

    A layer leaves the sweep only once it has arrived. So a rank that ran out of memory while gathering can free some
    and carry on where it was, while the others wait in that all-gather.
    """

    def __init__(self, stacks: Sequence[Sequence[nn.Module]]) -> None:
        self.layers = list(dict.fromkeys(layer for stack in stacks for layer in stack))
        self._positions = {layer: position for position, layer in enumerate(self.layers)}
        self._units = [fsdp_units(layer) for layer in self.layers]
        # What follows a layer is at first the next in its stack, and later whatever followed it last time.
        self._successors: dict[int, int] = {}
        for stack in stacks:
            for layer, next_layer in pairwise(stack):
                self._successors[self._positions[layer]] = self._positions[next_layer]
        self._last_run: int | None = None
        self._sweep: deque[int] = deque()
        self._prefetches: list[Any] = []
        """The handles of the all-gathers that have begun for the sweep's first layer, one for each of its units."""

    def gather(self, layer: nn.Module) -> None:
        """Gather this layer, and begin to fetch the sweep's next one, which arrives while this one computes."""
        position = self._positions[layer]
        if self._last_run is not None:
            self._successors[self._last_run] = position
        self._last_run = position
        if position not in self._sweep:
            self._serve_sweep()
            self._vote(self._expected_from(position))
        while self._sweep[0] != position:
            self._serve_next()
        self._receive_next()
        self._prefetch()

    def serve_the_others(self) -> None:
        """Take part in the other ranks' sweeps until every rank has finished."""
        try:
            self._serve_sweep()
            while self._vote(set()):
                self._serve_sweep()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise GenexpError(
                f"out of memory while gathering a layer. Give the evaluator a small `batch_size`. ({error})"
            ) from error

    def drop_prefetched(self) -> None:
        """After an error, complete the all-gathers in flight. FSDP would otherwise use those weights much later."""
        for handle in self._prefetches:
            handle.wait()
        self._prefetches.clear()

    def _expected_from(self, position: int) -> set[int]:
        """Return this layer and those that should follow it, as far as they are in the model's order."""
        expected = {position}
        while self._successors.get(position, -1) > position:
            position = self._successors[position]
            expected.add(position)
        return expected

    def _vote(self, expected: set[int]) -> bool:
        """Agree on the next sweep. Return False if no rank needs one."""
        is_wanted = ranks.any_of(*(position in expected for position in range(len(self.layers))))
        self._sweep.extend(position for position, wanted in enumerate(is_wanted) if wanted)
        return bool(self._sweep)

    def _serve_sweep(self) -> None:
        while self._sweep:
            self._serve_next()

    def _serve_next(self) -> None:
        reshard(self._receive_next())

    def _receive_next(self) -> nn.Module:
        self._prefetch()
        for handle in self._prefetches:
            handle.wait()
        self._prefetches.clear()
        return self.layers[self._sweep.popleft()]

    def _prefetch(self) -> None:
        if self._sweep:
            for unit in self._units[self._sweep[0]][len(self._prefetches) :]:
                self._prefetches.append(unit.unshard(async_op=True))
