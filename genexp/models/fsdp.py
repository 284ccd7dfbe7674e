"""Sharding a model with FSDP2. CPU ranks and GPUs run the same code."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from genexp.codecs.vision import PlaceholderCodec
from genexp.core import ranks
from genexp.core.errors import GenexpError, SettingError, unknown
from genexp.models.blueprint import Blueprint
from genexp.models.gathering import is_sharded
from genexp.models.options import FsdpSettings

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_VISION_TOWER = re.compile(r"(^|\.)(vision_model|vision_tower|visual|vision_encoder|image_encoder)(\.|$)")


def is_in_vision_tower(module_name: str) -> bool:
    return bool(_VISION_TOWER.search(module_name))


def shard_model(
    model: PreTrainedModel,
    blueprint: Blueprint,
    settings: FsdpSettings,
    device: torch.device,
    mixed_dtype: torch.dtype | None,
    fill: Callable[[nn.Module], None],
) -> None:
    """Shard the model in place. Each block becomes an FSDP unit, and the remaining weights form the root unit.

    `fill` is called on a unit just before it is sharded, to load its weights.
    """
    reduce_dtype = torch.float32 if mixed_dtype else None
    options: dict[str, Any] = {
        "mesh": _mesh(settings, device),
        "mp_policy": MixedPrecisionPolicy(param_dtype=mixed_dtype, reduce_dtype=reduce_dtype),
        "offload_policy": CPUOffloadPolicy() if settings.cpu_offload else OffloadPolicy(),
    }
    # A rank whose batch has no image skips the vision tower, and would miss the all-gathers of any units inside it.
    # So the tower stays in the root unit, which every rank gathers.
    images_are_optional = isinstance(blueprint.codec, PlaceholderCodec)
    for block in fsdp_blocks(model, blueprint.settings.wrap, skip_vision_tower=images_are_optional):
        fill(block)
        if settings.efficient_loading:
            _receive_weights(block, device)
        fully_shard(block, reshard_after_forward=settings.strategy != "shard_grad_op", **options)
    fill(model)
    if settings.efficient_loading:
        _receive_weights(model, device)
    fully_shard(model, **options)
    if images_are_optional and hasattr(model, "set_reduce_scatter_unused_params"):
        model.set_reduce_scatter_unused_params(True)
    elif images_are_optional:
        model.register_forward_hook(_give_every_weight_a_gradient, prepend=True)
    if not is_sharded(model):
        raise GenexpError("FSDP was asked for, and some parameters were not sharded")


def _give_every_weight_a_gradient(root: nn.Module, _: object, output: Any) -> None:
    """Add to the output a zero that depends on every trained weight of the root unit. This is a forward hook.

    Before torch 2.13, all ranks must have gradients for the same weights, even a rank that skipped the vision tower.
    """
    if not (root.training and torch.is_grad_enabled()):
        return
    blocks = [module for module in root.modules() if module is not root and isinstance(module, FSDPModule)]
    block_weights = {weight for block in blocks for weight in block.parameters()}
    root_weights = [weight for weight in root.parameters() if weight.requires_grad and weight not in block_weights]
    zero = sum(weight.flatten()[0] * 0 for weight in root_weights)
    for name in {"loss", "logits"} & output.keys():
        output[name] = output[name] + zero


def _mesh(settings: FsdpSettings, device: torch.device) -> DeviceMesh:
    world = ranks.world_size()
    if settings.strategy != "hybrid_shard":
        return init_device_mesh(device.type, (world,))
    size = settings.shard_size or int(os.environ.get("LOCAL_WORLD_SIZE", world))
    if world % size or (size == 1 and world > 1):
        raise SettingError("fsdp.shard_size", f"is {size}. It must be 2 or more, and divide the {world} ranks.")
    return init_device_mesh(device.type, (world // size, size), mesh_dim_names=("replicate", "shard"))


def fsdp_blocks(model: nn.Module, wrap: tuple[str, ...], skip_vision_tower: bool) -> list[nn.Module]:
    """Return the layers that become FSDP units of their own, the most deeply nested first."""
    modules = dict(model.named_modules())
    candidates = _layers_of_classes(modules, wrap) if wrap else _repeated_layers(modules)
    uses_in_model = _count_uses(model)
    blocks = []
    for name in sorted(candidates, key=lambda name: -name.count(".")):
        if skip_vision_tower and is_in_vision_tower(name):
            continue
        # A weight can belong to only one unit, so a layer that shares one with the rest of the model stays in the root.
        uses_in_layer = _count_uses(modules[name])
        if uses_in_layer and all(uses_in_model[weight] == count for weight, count in uses_in_layer.items()):
            blocks.append(modules[name])
    return blocks


def _layers_of_classes(modules: dict[str, nn.Module], wrap: tuple[str, ...]) -> list[str]:
    """Return the names of the submodules whose class `model.wrap` lists."""
    classes = {type(module).__name__ for module in modules.values()}
    for class_name in wrap:
        if class_name not in classes:
            raise SettingError("model.wrap", unknown("layer class", class_name, classes))
    return [name for name, module in modules.items() if name and type(module).__name__ in wrap]


def _repeated_layers(modules: dict[str, nn.Module]) -> list[str]:
    """Return the names of the ModuleList items that the model declares as blocks, or else of the outermost items."""
    items = [name for name in modules if _is_in_module_list(name, modules)]
    block_classes: set[str] = set()
    for module in modules.values():
        block_classes.update(getattr(module, "_no_split_modules", None) or ())
    declared = [name for name in items if type(modules[name]).__name__ in block_classes]
    if declared:
        return declared
    return [name for name in items if not any(name.startswith(f"{outer}.") for outer in items)]


def _count_uses(module: nn.Module) -> Counter[nn.Parameter]:
    """Return under how many names each parameter appears in the module."""
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def _is_in_module_list(name: str, modules: dict[str, nn.Module]) -> bool:
    return bool(name) and isinstance(modules[name.rpartition(".")[0]], nn.ModuleList)


def _receive_weights(unit: nn.Module, device: torch.device) -> None:
    """Copy rank 0's weights for one unit to every rank, just before the unit is sharded."""
    received: dict[nn.Parameter, nn.Parameter] = {}
    for module in unit.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if isinstance(parameter, DTensor):  # It belongs to an inner unit, which is sharded already.
                continue
            if parameter not in received:
                received[parameter] = nn.Parameter(_from_first_rank(parameter, device), parameter.requires_grad)
            setattr(module, name, received[parameter])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, _from_first_rank(buffer, device))


def _from_first_rank(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return rank 0's tensor on every rank. The other ranks' tensors give only the shape."""
    dtype = ranks.from_first(tensor.dtype)  # `from_pretrained` keeps some weights in float32
    copy = tensor.detach().to(device) if ranks.rank() == 0 else torch.empty(tensor.shape, dtype=dtype, device=device)
    copy = copy.contiguous()
    dist.broadcast(copy, src=0)
    return copy
