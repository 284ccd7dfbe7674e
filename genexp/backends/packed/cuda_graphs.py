"""Replaying a decoding step as a CUDA graph, since launching its thousand kernels takes longer than running them."""

import logging
from collections.abc import Callable, Hashable, Sequence

import torch

from genexp.core.errors import describe
from genexp.models.memory import is_out_of_memory

log = logging.getLogger(__name__)

Work = Callable[[], torch.Tensor]
Capture = Callable[[Work], Work]
"""Records the work, and returns a function that replays it on the very same memory."""
_TOLERANCE = 0.03


def cuda_capture() -> Capture:
    """Return a function that records work as a CUDA graph."""
    pool = torch.cuda.graph_pool_handle()  # The graphs never run at once, so they can share their scratch memory.

    def capture(work: Work) -> Work:
        # A capture that fails midway can leave the random generator unusable, so a rehearsal first looks for
        # the usual cause, which is an operation that waits for the device.
        mode = torch.cuda.get_sync_debug_mode()
        try:
            torch.cuda.set_sync_debug_mode("error")
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            # NCCL's watchdog thread calls CUDA meanwhile, which the default mode would take for an error.
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                output = work()
        finally:
            torch.cuda.set_stream(stream)  # A failed capture leaves its own stream as the current one.

        def replay() -> torch.Tensor:
            graph.replay()
            return output

        return replay

    return capture


class GraphRejected(Exception):
    """A faulty graph has run, so nothing that the step writes can be trusted, least of all the KV cache."""


class GraphCache:
    """Keeps a graph for each shape. If any graph fails or differs from the eager step, all are turned off."""

    def __init__(self, capture: Capture | None) -> None:
        self._capture = capture
        self._replays: dict[Hashable, Work] = {}
        self.failed = False

    @property
    def enabled(self) -> bool:
        return self._capture is not None

    def run(self, shape: Hashable, work: Work, state: Sequence[torch.Tensor]) -> None:
        """Do `work`, by a graph if possible. It must update the tensors of `state` and return its hidden states.

        Raise `GraphRejected` if a new graph turns out to be faulty.
        """
        if shape in self._replays:
            self._replays[shape]()
        elif self._capture is None:
            work()
        else:
            self._run_and_record(self._capture, shape, work, state)

    def close(self) -> None:
        """Drop all graphs. They hold the addresses of weights, which may be freed or moved after this."""
        self._capture = None
        self._replays.clear()

    def _run_and_record(self, capture: Capture, shape: Hashable, work: Work, state: Sequence[torch.Tensor]) -> None:
        """Run the step eagerly, then record it and check one replay. `state` ends up advanced by one step."""
        before = [tensor.clone() for tensor in state]
        expected = work().float()
        after = [tensor.clone() for tensor in state]
        has_replayed = False
        try:
            _restore(state, before)
            replay = capture(work)
            _restore(state, before)
            has_replayed = True
            error = float((replay().float() - expected).norm() / expected.norm().clamp(min=1e-30))
            problem = None if error <= _TOLERANCE else f"A graph's result is off by {error:.1%}."
        except Exception as failure:
            problem = "Out of memory." if is_out_of_memory(failure) else describe(failure).splitlines()[0]
        _restore(state, after)
        if not problem:
            self._replays[shape] = replay
            return
        self.close()
        self.failed = True
        log.warning("Decoding goes on without CUDA graphs, and so more slowly. %s", problem)
        if has_replayed:
            raise GraphRejected


def _restore(state: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    for tensor, value in zip(state, values, strict=True):
        tensor.copy_(value)
