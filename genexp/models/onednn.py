"""Float32 linear layers through oneDNN, on the CPUs where torch's default library, MKL, is about half as fast.

oneDNN reads the weights where they lie, so nothing is copied or kept. The kind of CPU decides, and never a timing,
so that one machine always rounds alike. This is the only module that calls torch's private oneDNN operator.
"""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from genexp.core.errors import GenexpError
from genexp.models.patched_forward import EquivalentForward, has_instance_forward, replace_forward

# A call to oneDNN has a fixed cost, which a weight with fewer entries than this doesn't earn back.
_MIN_WEIGHT_SIZE = 1 << 16
_CACHED_SHAPES = 64


@functools.cache
def suits_this_cpu() -> bool:
    """Whether this is an AMD CPU with AVX-512. MKL uses those instructions only on Intel's CPUs."""
    if sys.platform != "linux" or not torch.backends.mkldnn.is_available():
        return False
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def is_enabled() -> bool:
    switch = os.environ.get("GENEXP_ONEDNN") or "auto"
    if switch not in ("0", "1", "auto"):
        raise GenexpError(f"GENEXP_ONEDNN is {switch!r}. Set it to 0 to turn oneDNN off, or leave it unset.")
    return switch != "0" and suits_this_cpu()


def product(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Return `F.linear(inputs, weight, bias)`, always computed by oneDNN. It records no gradient."""
    # The operator follows the strides of the inputs and the weight, but silently misreads a strided bias.
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Return `F.linear(inputs, weight, bias)`, computed by oneDNN if that is enabled and can serve this call."""
    if _can_serve(inputs, weight) and is_enabled():
        return product(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


@contextmanager
def linear_layers(model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> Iterator[list[str]]:
    """Within this context, the model's plain linear layers use `linear`. Yield what the log's code path should add.

    `dtype` is the type that the weights will be cast to, if any. A layer looks its weight up at every call, so the
    weight may be gathered or merged later.
    """
    layers = []
    if device.type == "cpu" and is_enabled():
        layers = [module for module in model.modules() if _is_worth_switching(module, dtype)]
    with ExitStack() as undo:
        for layer in layers:
            undo.enter_context(replace_forward(layer, EquivalentForward(_forward, layer)))
        yield ["oneDNN"] if layers else []


def _is_worth_switching(module: Any, dtype: torch.dtype | None) -> bool:
    if type(module).forward not in (nn.Linear.forward, Conv1D.forward) or has_instance_forward(module):
        return False
    return (dtype or module.weight.dtype) == torch.float32 and module.weight.numel() >= _MIN_WEIGHT_SIZE


def _forward(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight  # GPT-2 stores its weights transposed.
    return linear(inputs, weight, layer.bias)


def _can_serve(inputs: torch.Tensor, weight: torch.Tensor) -> bool:
    """The operator knows nothing of gradients, autocast, or subclasses such as quantised and sharded tensors."""
    return (
        weight.device.type == "cpu"
        and inputs.dtype == weight.dtype == torch.float32
        and weight.numel() >= _MIN_WEIGHT_SIZE
        and type(inputs) is torch.Tensor
        and type(weight) in (torch.Tensor, nn.Parameter)
        and not torch.is_grad_enabled()
        and not torch.is_autocast_enabled("cpu")
    )


def _limit_kernel_caches() -> None:
    """Keep the compiled kernels of only a few shapes, unless the user has set these limits.

    torch and oneDNN each keep the kernels of 1,024 shapes, which take 500 MB. Packed rows seldom repeat a shape, and
    a kernel compiles in a millisecond.
    """
    for variable in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(_CACHED_SHAPES))


# Both limits are read once, at oneDNN's first use, which may be a training step before any evaluation.
if os.environ.get("GENEXP_ONEDNN") != "0" and suits_this_cpu():
    _limit_kernel_caches()
