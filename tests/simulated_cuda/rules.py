"""What CUDA refuses, and what makes the host wait for it. Operators go by name, and arguments as in their schema."""

from typing import Any

import torch

from tests.simulated_cuda.trees import tensors_in

_INDEXING = {"index", "_index_put_impl_"}
_MAY_BE_ON_THE_HOST = {*((name, "indices") for name in _INDEXING), ("copy_", "self"), ("copy_", "src")}
_READ_BACK = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"}
_READ_BACK |= {"_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"}


def common_device(name: str, arguments: dict[str, Any], written: list[str]) -> torch.device:
    """Raises if they are on several. A CPU tensor with no dimensions passes for a number."""
    places = {arguments["device"]} if arguments.get("device") else set()
    for argument, value in arguments.items():
        exempt = (name, argument) in _MAY_BE_ON_THE_HOST or argument == "scalars"
        for tensor in tensors_in(value):
            if tensor.is_cuda or not (exempt or (tensor.dim() == 0 and argument not in written)):
                places.add(tensor.device)
    if len(places) > 1 and name != "copy_":
        found = " and ".join(sorted(map(str, places)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {found} (in {name})")
    return places.pop()


def sync_cause(name: str, arguments: dict[str, Any], capturing: bool) -> str | None:
    if name in _READ_BACK or (name == "repeat_interleave" and arguments.get("output_size") is None):
        return name
    if name == "copy_" and arguments["self"].is_cuda != arguments["src"].is_cuda:
        to_device = arguments["self"].is_cuda
        host = arguments["src" if to_device else "self"]
        if host.numel() and not (arguments.get("non_blocking") and (not capturing or host.is_pinned())):
            return "copy to the device" if to_device else "copy to the host"
    if name in _INDEXING:
        indices, values = list(tensors_in(arguments["indices"])), arguments.get("values")
        masks = [each for each in indices if each.dtype in (torch.bool, torch.uint8)]
        is_number = values is not None and values.is_cpu
        if is_number and len(masks) == len(indices) == 1 and masks[0].is_cuda and not arguments.get("accumulate"):
            return None  # torch makes this a masked_fill_
        if masks:
            return "indexing with a mask"
        if is_number or any(each.is_cpu for each in indices):
            return "indexing with data from the host"
    return None
