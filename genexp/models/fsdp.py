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
    """`fill` gives a unit its weights, just before it is sharded."""
    options: dict[str, Any] = {
        "mesh": _mesh(settings, device),
        "mp_policy": MixedPrecisionPolicy(param_dtype=mixed_dtype, reduce_dtype=mixed_dtype and torch.float32),
        "offload_policy": CPUOffloadPolicy() if settings.cpu_offload else OffloadPolicy(),
    }
    # A rank whose batch has no image skips the vision tower. As part of the root unit, it is gathered all the same.
    images_are_optional = isinstance(blueprint.codec, PlaceholderCodec)
    for block in _blocks(model, blueprint.settings.wrap, skip_vision_tower=images_are_optional):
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
    """Before torch 2.13, ranks must agree on which of a unit's weights have one."""
    if root.training and torch.is_grad_enabled():
        units = [each for each in root.modules() if each is not root and isinstance(each, FSDPModule)]
        in_layers = {each for unit in units for each in unit.parameters()}
        nothing = sum(
            each.flatten()[0] * 0 for each in root.parameters() if each.requires_grad and each not in in_layers
        )
        for name in {"loss", "logits"} & output.keys():
            output[name] = output[name] + nothing


def _mesh(settings: FsdpSettings, device: torch.device) -> DeviceMesh:
    world = ranks.world_size()
    if settings.strategy != "hybrid_shard":
        return init_device_mesh(device.type, (world,))
    size = settings.shard_size or int(os.environ.get("LOCAL_WORLD_SIZE", world))
    if world % size or (size == 1 and world > 1):
        raise SettingError("fsdp.shard_size", f"is {size}. It must be 2 or more, and divide the {world} ranks.")
    return init_device_mesh(device.type, (world // size, size), mesh_dim_names=("replicate", "shard"))


def _blocks(model: nn.Module, wrap: tuple[str, ...], skip_vision_tower: bool) -> list[nn.Module]:
    """The layers that become units of their own, inner ones first. Everything else belongs to the root."""
    modules = dict(model.named_modules())
    classes = {type(module).__name__ for module in modules.values()}
    for name in wrap:
        if name not in classes:
            raise SettingError("model.wrap", unknown("layer class", name, classes))
    listed = {name: module for name, module in modules.items() if _is_listed(name, modules)}
    declared = {name for module in modules.values() for name in getattr(module, "_no_split_modules", None) or ()}
    if wrap:
        chosen = {name: module for name, module in modules.items() if name and type(module).__name__ in wrap}
    else:
        chosen = {name: module for name, module in listed.items() if type(module).__name__ in declared} or {
            name: module for name, module in listed.items() if not any(name.startswith(f"{other}.") for other in listed)
        }
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def owns_its_weights(block: nn.Module) -> bool:
        own = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
        return bool(own) and all(uses[parameter] == count for parameter, count in own.items())

    return [
        module
        for name, module in sorted(chosen.items(), key=lambda item: -item[0].count("."))
        if owns_its_weights(module) and not (skip_vision_tower and is_in_vision_tower(name))
    ]


def _is_listed(name: str, modules: dict[str, nn.Module]) -> bool:
    return bool(name) and isinstance(modules[name.rpartition(".")[0]], nn.ModuleList)


def _receive_weights(unit: nn.Module, device: torch.device) -> None:
    """Copy rank 0's weights for one unit to every rank, just before the unit is sharded."""
    received: dict[nn.Parameter, nn.Parameter] = {}
    for module in unit.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if isinstance(parameter, DTensor):
                continue
            if parameter not in received:
                received[parameter] = nn.Parameter(_from_first_rank(parameter, device), parameter.requires_grad)
            setattr(module, name, received[parameter])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, _from_first_rank(buffer, device))


def _from_first_rank(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    dtype = ranks.from_first(tensor.dtype)  # `from_pretrained` keeps some weights in float32
    copy = tensor.detach().to(device) if ranks.rank() == 0 else torch.empty(tensor.shape, dtype=dtype, device=device)
    copy = copy.contiguous()
    dist.broadcast(copy, src=0)
    return copy
