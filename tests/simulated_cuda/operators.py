"""Every operator on the CUDA dispatch key: checked, counted, and computed on the CPU over the same memory."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tests.simulated_cuda import attention, cuda_only, randomness, rules, shapes
from tests.simulated_cuda.device import device
from tests.simulated_cuda.shim import as_number, on_device, on_host, state
from tests.simulated_cuda.trees import mapped, tensors_in

_EMULATED = attention.KERNELS | cuda_only.KERNELS
# torch would take these apart, where CUDA has a kernel for the whole.
_WHOLE = ("copy_", "convolution", "convolution_backward", "_chunk_cat", "split_with_sizes_copy", "_grouped_mm")
# These touch no values, and their CPU kernels serve any device.
_BOOKKEEPING = ("resize_", "set_", "is_set_to", "unfold", "view_as_real", "view_as_complex")
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    _library.impl("_fused_sdp_choice", attention.choose_kernel, "CUDA")
    _library.impl("record_stream", lambda *_: None, "CUDA")
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, full_name = qualified.partition("::")
        name = full_name.partition(".")[0]
        wanted = name in _EMULATED or name in _WHOLE or name.startswith("_foreach_") or has_kernel(qualified, "CPU")
        if space == "aten" and wanted and not has_kernel(qualified, "CUDA"):
            _library.impl(full_name, functools.partial(_call, full_name), "CUDA")


def _call(full_name: str, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        return _operator(full_name)(*args, **kwargs)


@functools.cache
def _operator(full_name: str) -> Callable[..., Any]:
    name, _, overload = full_name.partition(".")
    op = getattr(getattr(torch.ops.aten, name), overload or "default")
    return functools.partial(op.redispatch, _CPU) if name in _BOOKKEEPING else _Operator(name, op)


class _Operator:
    def __init__(self, name: str, op: torch._ops.OpOverload) -> None:
        schema = op._schema.arguments
        self._name, self._names = name, [each.name for each in schema]
        self._written = [each.name for each in schema if each.alias_info and each.alias_info.is_write]
        self._tensors = {each.name for each in schema if isinstance(each.type, torch.TensorType)}
        self._compute = _EMULATED.get(name, op._op)
        if torch.Tag.nondeterministic_seeded in op.tags:
            self._compute = randomness.on_the_device(self._compute)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._names, args, strict=False)) | kwargs
        place = rules.common_device(self._name, given, self._written)
        if cause := rules.sync_cause(self._name, given, bool(device.capture)):
            device.sync(cause)
        device.operators[self._name] += 1

        plan = None
        if (device.dry or device.capture) and cause not in ("copy to the host", "_local_scalar_dense"):
            plan = shapes.plan_for(self._name, self._compute, given, self._written)
        computes = not (device.dry and plan) or plan.needs_values
        if plan and (device.capture or not computes):
            result = self._returned(given, plan.arguments, plan.result, place)
        else:
            host = self._on_host(given)
            result = self._returned(given, host, self._compute(**host), place)
        if device.capture:
            compute = functools.partial(self._compute, **self._on_host(given, frozen=self._name != "copy_"))
            device.capture.record(compute if computes else None, given, result)
        return result

    def _on_host(self, given: dict[str, Any], frozen: bool = False) -> dict[str, Any]:
        """A graph keeps a CPU tensor's value as it was at the capture."""
        host = mapped(lambda each: on_host(each) if each.is_cuda else each.clone() if frozen else each, given)
        for name in self._tensors.intersection(host):
            if isinstance(host[name], int | float | complex):
                host[name] = as_number(host[name])
        return host | {"device": "cpu"} if "device" in host else host

    def _returned(self, given: dict[str, Any], used: dict[str, Any], result: Any, place: torch.device) -> Any:
        """The result of a call on the stand-ins `used`, in terms of the tensors that were `given`."""
        originals = {}
        for name in self._written:
            for original, stand_in in zip(tensors_in(given.get(name)), tensors_in(used.get(name)), strict=True):
                originals[id(stand_in)] = original
                if original.shape != stand_in.shape:  # an `out` that was resized
                    original.resize_(stand_in.shape)
                    if not stand_in.is_meta:
                        on_host(original).copy_(stand_in.clone())
        current = state.current
        try:
            state.current = current if place.index is None else place.index
            return mapped(lambda each: originals[id(each)] if id(each) in originals else on_device(each), result)
        finally:
            state.current = current
