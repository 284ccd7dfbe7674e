"""Float32 matrix products through oneDNN, on CPUs where that measures faster than torch's default.

`GENEXP_ONEDNN=0` turns this off, and `1` turns it on without measuring. The operators are private to torch.
"""

import functools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from genexp.inference.memory import free_bytes

# Below these sizes the default is as fast, and needs no set-up.
_SMALLEST_WEIGHT = 100_000
_FEWEST_ROWS = 4
_MANY_ROWS = 128
# The rows and outputs of the two products that are measured. A CPU can gain on one and lose on the other.
_DECODING, _PREFILL = (16, 16384), (256, 2048)
# A warm product flatters oneDNN: where a long one gained a third, a model's passes gained nothing.
_REQUIRED_GAIN = {_DECODING: 1.2, _PREFILL: 1.7}


@contextmanager
def faster_products(model: nn.Module, device: torch.device) -> Iterator[bool]:
    """Within this, large linear layers use oneDNN. Packed weights are dropped at its end, so none goes stale."""
    layers = [
        module
        for module in model.modules()
        if type(module).forward in (nn.Linear.forward, Conv1D.forward)
        and "forward" not in vars(module)
        and _weight(module).dtype == torch.float32
        and _weight(module).numel() >= _SMALLEST_WEIGHT
    ]
    copies = sum(_weight(layer).nbytes for layer in layers)
    usable = device.type == "cpu" and layers and not torch.is_autocast_enabled("cpu")
    if not (usable and 2 * copies < free_bytes(device) and (_is_faster(_DECODING[0]) or _is_faster(_PREFILL[0]))):
        yield False
        return
    for layer in layers:
        vars(layer)["forward"] = _Product(layer)
    try:
        yield True
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def has_foreign_forward(layer: nn.Module) -> bool:
    return not isinstance(vars(layer).get("forward"), _Product | None)


def some_outputs(layer: Any, inputs: torch.Tensor, outputs: slice) -> torch.Tensor:
    """A part of a linear layer's outputs. Its weights are not packed, which would save little on so many rows."""
    product = _linear if "forward" in vars(layer) and _is_faster(_rows(inputs)) else nn.functional.linear
    return product(inputs, layer.weight[outputs], None if layer.bias is None else layer.bias[outputs])


class _Product:
    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._packed: torch.Tensor | None = None
        self._short_passes = 0

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        layer, rows = self._layer, _rows(inputs)
        self._short_passes += _FEWEST_ROWS <= rows < _MANY_ROWS
        # Packing takes longer than one short pass saves, and scoring often ends with just one.
        if not _is_faster(rows) or (rows < _MANY_ROWS and self._packed is None and self._short_passes == 1):
            return type(layer).forward(layer, inputs)
        if self._packed is None:
            self._packed = _pack(_weight(layer))
        return _linear(inputs, self._packed, layer.bias)


def _rows(inputs: torch.Tensor) -> int:
    return inputs.numel() // inputs.shape[-1]


def _weight(layer: Any) -> torch.Tensor:
    """As (outputs, inputs)."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _pack(weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256)


def _linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _is_faster(rows: int) -> bool:
    setting = os.environ.get("GENEXP_ONEDNN", "auto")
    if setting == "0" or rows < _FEWEST_ROWS or not torch.backends.mkldnn.is_available():
        return False
    shape = _PREFILL if rows >= _MANY_ROWS else _DECODING
    return setting == "1" or _measured_gain(shape, torch.get_num_threads()) >= _REQUIRED_GAIN[shape]


@functools.cache
def _measured_gain(shape: tuple[int, int], threads: int) -> float:
    inputs, weight = (torch.ones(size, 768) for size in shape)
    try:
        packed = _pack(weight)
        return _best_time(lambda: inputs @ weight.T) / _best_time(lambda: _linear(inputs, packed, None))
    except (RuntimeError, AttributeError):  # this build of torch lacks the operators
        return 0.0


def _best_time(run: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)
