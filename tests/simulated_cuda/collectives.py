"""gloo stands in for NCCL. With SIMULATED_CUDA_FAKE_RANKS=1 one process stands for all, and nothing is exchanged."""

import functools
import os
import warnings
from typing import Any

import torch
import torch.distributed as dist

from tests.simulated_cuda.device import device
from tests.simulated_cuda.shim import on_host
from tests.simulated_cuda.trees import mapped, tensors_in

_library = torch.library.Library("c10d", "IMPL")


def install() -> None:
    dist.init_process_group = dist.distributed_c10d.init_process_group = _init_process_group
    with warnings.catch_warnings(action="ignore"):  # that kernels are being replaced
        for qualified in torch._C._dispatch_get_all_op_names():
            space, _, name = qualified.partition("::")
            if space == "c10d" and torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CUDA"):
                _library.impl(name, functools.partial(_collective, name), "CUDA")


def _init_process_group(backend: str | None = None, *args: Any, _real: Any = dist.init_process_group, **kwargs: Any):
    kwargs.pop("device_id", None)
    if not os.environ.get("SIMULATED_CUDA_FAKE_RANKS"):
        return _real("gloo", *args, **kwargs)
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.ProcessGroup.set_timeout = lambda *_: None  # which the fake group refuses
    return _real("cpu:fake,cuda:fake", store=FakeStore(), rank=0, world_size=int(os.environ["WORLD_SIZE"]))


def _collective(name: str, *args: Any) -> Any:
    device.operators[name] += 1
    host = mapped(lambda each: on_host(each) if each.is_cuda else each, args)
    if device.dry and name == "_allgather_base_" and args[0].is_floating_point():
        # A dry run needs no weights, and copying them would fill the host's memory. One number a rank stands in.
        output, shard = host[:2]
        host = (output.flatten()[: output.numel() // shard.numel()], shard.flatten()[:1], *host[2:])
    originals = {id(view): each for view, each in zip(tensors_in(host), tensors_in(args), strict=True)}
    result = getattr(torch.ops.c10d, name).default(*host)
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    return mapped(lambda each: originals.get(id(each), each), result)
