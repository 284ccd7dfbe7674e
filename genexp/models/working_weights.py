"""The weights that an evaluation computes with: in one type on every route, and with LoRA merged in.

The trained weights are never written to. They are set aside, and put back.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from genexp.models.gathering import compute_device, reshard
from genexp.models.memory import free_bytes
from genexp.models.patched_forward import (
    replace_forward,
    without_autocast_wrapper,
)


class WorkingWeights:
    def __init__(self, model: nn.Module, dtype: torch.dtype | None, always_merge: bool) -> None:
        reshard(model)
        self._model, self.dtype = model, dtype
        resting = [each.to_local() if isinstance(each, DTensor) else each for each in model.parameters()]
        self._trained = {each.untyped_storage().data_ptr() for each in resting}
        uses = Counter(each for _, each in model.named_parameters(remove_duplicate=False))
        layers: list[Any] = list(filter(_is_plain_lora, model.modules()))
        layers = [each for each in layers if uses[each.base_layer.weight] == 1]
        # A merged weight needs new memory only if it is neither gathered nor cast.
        weights = (each.base_layer.weight for each in layers)
        copied = sum(each.nbytes for each in weights if not isinstance(each, DTensor) and dtype in (None, each.dtype))
        affordable = always_merge or not copied or copied < free_bytes(compute_device(model)) // 2
        self._merged = set(layers) if affordable else set()

    @contextmanager
    def in_place(self, streamed: Sequence[nn.Module]) -> Iterator[None]:
        """The `streamed` layers have their weights only during their own forward pass."""
        later = {module for layer in streamed for module in layer.modules()}
        with ExitStack() as stack, ExitStack() as one_layer:
            stack.enter_context(without_autocast_wrapper(self._model))
            self._prepare([each for each in self._model.modules() if each not in later], stack)
            for layer in streamed if self.dtype or self._merged else ():
                before = layer.register_forward_pre_hook(lambda each, _: self._prepare(list(each.modules()), one_layer))
                after = layer.register_forward_hook(lambda *_: one_layer.close(), prepend=True, always_call=True)
                stack.enter_context(before)
                stack.enter_context(after)
            yield

    def _prepare(self, modules: Sequence[Any], undo: ExitStack) -> None:
        def swap(module: nn.Module, name: str, value: nn.Parameter) -> None:
            # Changing a parameter's own `data` to another type would drop the hooks that DDP averages gradients by.
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)

        cast = functools.cache(lambda parameter: nn.Parameter(parameter.data.to(self.dtype), requires_grad=False))
        for module in modules if self.dtype else ():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter.is_floating_point() and parameter.dtype != self.dtype:
                    swap(module, name, cast(parameter))
        for layer in (each for each in modules if each in self._merged):
            weight = layer.base_layer.weight
            if weight.untyped_storage().data_ptr() in self._trained:
                swap(layer.base_layer, "weight", nn.Parameter(_merged(layer), requires_grad=False))
            else:
                weight.data.copy_(_merged(layer))
            undo.enter_context(replace_forward(layer, layer.base_layer.forward))


def _is_plain_lora(module: Any) -> bool:
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return False
    is_usual = not (module.merged or module.disable_adapters or module.lora_variant or any(module.lora_bias.values()))
    return (
        is_usual and type(module.base_layer).__name__ in ("Linear", "Conv1D") and not module.base_layer._forward_hooks
    )


def _merged(layer: Any) -> torch.Tensor:
    weight = layer.base_layer.weight.data
    total = weight.to(torch.float32, copy=True)
    with torch.autocast(weight.device.type, enabled=False):
        for name in (each for each in layer.active_adapters if each in layer.lora_A):
            up, down = layer.lora_B[name].weight.float(), layer.lora_A[name].weight.float()
            total.addmm_(*((down.T, up.T) if layer.fan_in_fan_out else (up, down)), alpha=layer.scaling[name])
    return total.to(weight.dtype)
