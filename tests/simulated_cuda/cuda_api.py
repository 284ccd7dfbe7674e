"""`torch.cuda`, for a card like an H100."""

import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from tests.simulated_cuda import graphs, randomness, shim
from tests.simulated_cuda.device import device
from tests.simulated_cuda.shim import state


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **_):
        return super().__new__(cls, "cuda")

    def synchronize(self):
        device.sync("synchronize")

    def query(self):
        return True  # All work is done by the time an operator returns.


class Event(torch.Event):
    def __new__(cls, *_, **__):
        return super().__new__(cls, "cuda")

    def synchronize(self):
        device.sync("synchronize")

    def elapsed_time(self, end_event):
        raise NotImplementedError("a simulated device says nothing about speed")


def _count():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return state.devices if visible is None else min(state.devices, len(list(filter(None, visible.split(",")))))


def _index(of=None):
    return torch.cuda._get_device_index(of, optional=True)


def _select(index):
    """Returns the device that was current."""
    if index >= _count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    before, state.current = state.current, state.current if index < 0 else index
    return before


def _properties(device=None):
    return SimpleNamespace(
        name="Simulated GPU",
        uuid=f"simulated-{_index(device)}",
        total_memory=state.capacity,
        major=9,
        minor=0,
        multi_processor_count=132,
        clock_rate=1_980_000,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )


def _memory_stats(device=None):
    sizes = {"all": {"current": state.live, "peak": state.peak}}
    return dict.fromkeys(("allocated_bytes", "reserved_bytes", "active_bytes"), sizes)


def _set_sync_debug_mode(mode):
    device.sync_debug_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)


def _new_storage(cls, *args, **kwargs):
    if torch.device(kwargs.get("device") or "cpu").type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    return torch.empty(args or 0, dtype=torch.uint8, device=kwargs["device"]).untyped_storage()


def _resize_storage(storage, size, on_the_cpu=torch.UntypedStorage.resize_):
    (shim.resize_storage if storage.is_cuda else on_the_cpu)(storage, size)
    return storage


def _nothing(*_, **__):
    pass


def install() -> None:
    replacements = {
        "_initialized": True,
        "is_available": lambda: _count() > 0,
        "device_count": _count,
        "current_device": lambda: state.current,
        "_exchange_device": _select,
        "_maybe_exchange_device": _select,
        "set_device": lambda device: _select(_index(device)),
        "get_device_properties": _properties,
        "is_bf16_supported": lambda including_emulation=True: True,
        "default_generators": [randomness.generator] * 16,
        "mem_get_info": lambda device=None: (state.capacity - state.live, state.capacity),
        "memory_stats_as_nested_dict": _memory_stats,
        "reset_peak_memory_stats": lambda device=None: setattr(state, "peak", state.live),
        "empty_cache": _nothing,
        "synchronize": lambda *_, **__: device.sync("synchronize"),
        "get_sync_debug_mode": lambda: device.sync_debug_mode,
        "set_sync_debug_mode": _set_sync_debug_mode,
        "Stream": Stream,
        "Event": Event,
        "current_stream": Stream,
        "default_stream": Stream,
        "set_stream": _nothing,
        "stream": nullcontext,
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.graph,
        "graph_pool_handle": graphs.Pool,
        "is_current_stream_capturing": lambda: device.capture is not None,
    }
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.graphs):
        vars(module).update({name: value for name, value in replacements.items() if hasattr(module, name)})
    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = staticmethod(_new_storage), _resize_storage
    torch.autograd.set_multithreading_enabled(False)
    # bitsandbytes has CUDA kernels of its own, which can't run here. PEFT and TRL import it if they can find it.
    sys.modules["bitsandbytes"] = None
