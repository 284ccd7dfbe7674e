"""CUDA graphs. A capture computes nothing, and a replay runs its operators again on the very same memory."""

from collections.abc import Callable
from typing import Any

import torch

from tests.simulated_cuda.device import device
from tests.simulated_cuda.shim import any_freed, on_host, state
from tests.simulated_cuda.trees import tensors_in


class Pool:
    """Holds on to as much memory as its hungriest graph needed for temporary results."""

    def __init__(self) -> None:
        self.size, self.held = 0, None


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self.reset()

    def reset(self) -> None:
        self._steps: list[tuple[Callable[[], Any], list[torch.Tensor]]] = []
        self._memory: dict[int, torch.Tensor] = {}
        self._pool: Pool | None = None

    def pool(self) -> Pool | None:
        return self._pool

    def capture_begin(self, pool: Pool | None = None, *_: object, **__: object) -> None:
        self._pool = pool or Pool()
        self._pool.held = None
        self._earlier_peak, state.peak = state.peak, state.live
        device.capture, state.capturing = self, True
        device.graph_captures += 1

    def record(self, compute: Callable[[], Any] | None, arguments: Any, result: Any) -> None:
        for each in tensors_in(arguments):
            if each.is_cuda:
                self._memory[each.untyped_storage().data_ptr()] = on_host(each)
        if compute:
            self._steps.append((compute, [on_host(each) if each.is_cuda else each for each in tensors_in(result)]))

    def capture_end(self) -> None:
        device.capture, state.capturing = None, False
        self._pool.size = max(self._pool.size, state.peak - state.live)
        state.peak = max(state.peak, self._earlier_peak)
        self._pool.held = torch.empty(self._pool.size, dtype=torch.uint8, device="cuda")

    def replay(self) -> None:
        if self._pool is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if any_freed(list(self._memory.values())):
            raise RuntimeError("This graph uses a tensor that has been freed. A real GPU would silently read garbage.")
        device.operators["graph replay"] += 1
        with torch.inference_mode(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            for compute, buffers in self._steps:
                for buffer, values in zip(buffers, tensors_in(compute()), strict=True):
                    if buffer.data_ptr() != values.data_ptr():
                        buffer.copy_(values)


class graph:
    def __init__(self, cuda_graph: CUDAGraph, pool: Pool | None = None, *_: object, **__: object) -> None:
        self._graph, self._pool = cuda_graph, pool

    def __enter__(self) -> None:
        torch.cuda.synchronize()
        self._graph.capture_begin(self._pool)

    def __exit__(self, failure: type | None, *_: object) -> None:
        self._graph.capture_end()
        if failure:
            self._graph.reset()
