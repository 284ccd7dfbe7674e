"""The weights that an evaluation computes with: cast to one type, and with LoRA adapters merged in.

The trained weights are never written to. They are set aside, and put back afterwards.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from genexp.models.gathering import compute_device
from genexp.models.lockstep import reshard
from genexp.models.memory import free_bytes
from genexp.models.patched_forward import (
    replace_forward,
    without_autocast_wrapper,
)


class WorkingWeights:
    def __init__(self, model: nn.Module, dtype: torch.dtype | None, always_merge: bool) -> None:
        """LoRA is merged only if that takes under half of the free memory, unless `always_merge` is set."""
        reshard(model)
        self._model, self.dtype = model, dtype
        self._trained_storages = {_local(parameter).untyped_storage().data_ptr() for parameter in model.parameters()}
        layers = mergeable_lora_layers(model)
        extra_bytes = 0
        for layer in layers:
            weight = layer.base_layer.weight
            # A weight that is gathered or cast is a copy already, so merging into it needs no more memory.
            if not isinstance(weight, DTensor) and dtype in (None, weight.dtype):
                extra_bytes += weight.nbytes
        affordable = always_merge or not extra_bytes or extra_bytes < free_bytes(compute_device(model)) // 2
        self._layers_to_merge = set(layers) if affordable else set()

    @contextmanager
    def in_place(self, streamed: Sequence[nn.Module]) -> Iterator[None]:
        """Within this context, the model computes with the working weights.

        The `streamed` layers are gathered anew for every forward pass, so they are cast and merged each time.
        """
        streamed_modules = {module for layer in streamed for module in layer.modules()}
        with ExitStack() as undo, ExitStack() as undo_layer:

            def before_layer(layer: nn.Module, _: object) -> None:
                self._cast_and_merge(list(layer.modules()), undo_layer)

            def after_layer(*_: object) -> None:
                undo_layer.close()

            undo.enter_context(without_autocast_wrapper(self._model))
            self._cast_and_merge([module for module in self._model.modules() if module not in streamed_modules], undo)
            if self.dtype or self._layers_to_merge:
                for layer in streamed:
                    undo.enter_context(layer.register_forward_pre_hook(before_layer))
                    undo.enter_context(layer.register_forward_hook(after_layer, prepend=True, always_call=True))
            yield

    def _cast_and_merge(self, modules: Sequence[Any], undo: ExitStack) -> None:
        if self.dtype:
            self._cast(modules, undo)
        for module in modules:
            if module in self._layers_to_merge:
                self._merge(module, undo)

    def _cast(self, modules: Sequence[Any], undo: ExitStack) -> None:
        @functools.cache  # Tied weights stay tied.
        def cast(parameter: nn.Parameter) -> nn.Parameter:
            return nn.Parameter(parameter.data.to(self.dtype), requires_grad=False)

        for module in modules:
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter.is_floating_point() and parameter.dtype != self.dtype:
                    _swap_parameter(module, name, cast(parameter), undo)

    def _merge(self, layer: Any, undo: ExitStack) -> None:
        weight = layer.base_layer.weight
        if weight.untyped_storage().data_ptr() in self._trained_storages:
            _swap_parameter(layer.base_layer, "weight", nn.Parameter(_merged_weight(layer), requires_grad=False), undo)
        else:  # This is a gathered or cast copy, so it may be overwritten.
            weight.data.copy_(_merged_weight(layer))
        undo.enter_context(replace_forward(layer, layer.base_layer.forward))


def _swap_parameter(module: nn.Module, name: str, value: nn.Parameter, undo: ExitStack) -> None:
    # Changing a parameter's own `data` to another type would drop the hooks that DDP averages gradients by.
    undo.callback(setattr, module, name, getattr(module, name))
    setattr(module, name, value)


def _local(parameter: torch.Tensor) -> torch.Tensor:
    return parameter.to_local() if isinstance(parameter, DTensor) else parameter


def mergeable_lora_layers(model: nn.Module) -> list[Any]:
    """Return the plain LoRA layers whose base weight is not tied to another module's."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    layers: list[Any] = [module for module in model.modules() if _is_plain_lora(module)]
    return [layer for layer in layers if uses[layer.base_layer.weight] == 1]


def _is_plain_lora(module: Any) -> bool:
    """Whether this is a peft LoRA layer that only adds B @ A to the weight of a linear layer."""
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return False
    is_usual = not (module.merged or module.disable_adapters or module.lora_variant or any(module.lora_bias.values()))
    return (
        is_usual and type(module.base_layer).__name__ in ("Linear", "Conv1D") and not module.base_layer._forward_hooks
    )


def _merged_weight(layer: Any) -> torch.Tensor:
    """Return the base weight plus every active adapter's update, summed in float32."""
    weight = layer.base_layer.weight.data
    total = weight.to(torch.float32, copy=True)
    with torch.autocast(weight.device.type, enabled=False):
        for name in layer.active_adapters:
            if name not in layer.lora_A:
                continue
            up = layer.lora_B[name].weight.float()
            down = layer.lora_A[name].weight.float()
            factors = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
            total.addmm_(*factors, alpha=layer.scaling[name])
    return total.to(weight.dtype)
