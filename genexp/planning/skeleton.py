"""A run's model as it would be built, with its adapter, frozen parts and types, but with fake weights."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import nn

from genexp.codecs.vision import PlaceholderCodec
from genexp.models.adapters import Unlearned, with_adapter
from genexp.models.blueprint import Blueprint
from genexp.models.building import freeze_parts, load_base
from genexp.models.fsdp import fsdp_blocks
from genexp.planning.fake_tensors import fake_like

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    count: int
    dtype: torch.dtype
    is_trained: bool
    is_embedding: bool

    def size(self, dtype: torch.dtype | None = None) -> int:
        """Return its bytes in `dtype`, or as it is stored."""
        return self.count * (dtype or self.dtype).itemsize


def size_of(weights: Iterable[Weight], dtype: torch.dtype | None = None) -> int:
    return sum(weight.size(dtype) for weight in weights)


def trained(weights: Iterable[Weight]) -> list[Weight]:
    return [weight for weight in weights if weight.is_trained]


class Skeleton:
    def __init__(self, blueprint: Blueprint, mixed_dtype: torch.dtype | None, training: bool) -> None:
        self.blueprint, self.mixed_dtype = blueprint, mixed_dtype
        self.model = _on_the_meta_device(blueprint)
        self.layers = fsdp_blocks(self.model, blueprint.settings.wrap, isinstance(blueprint.codec, PlaceholderCodec))
        """The repeated layers. Under FSDP each is a unit, which is gathered as a whole."""
        embeddings = {module.weight for module in self.model.modules() if isinstance(module, nn.Embedding)}
        weights = {}
        for parameter in self.model.parameters():
            is_trained = training and parameter.requires_grad
            # As in `load_model`, the optimizer of a mixed-precision run gets float32 weights.
            dtype = torch.float32 if is_trained and mixed_dtype else parameter.dtype
            shape = tuple(parameter.shape)
            weights[parameter] = Weight(shape, parameter.numel(), dtype, is_trained, parameter in embeddings)
        self.weights = list(weights.values())
        self._places = [
            (module, name, parameter, weights[parameter])
            for module in self.model.modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        ]
        self.weights_by_layer: dict[nn.Module, list[Weight]] = {}
        for layer in self.layers:  # An inner layer comes first, and takes its weights out of the one around it.
            own_parameters = [parameter for parameter in layer.parameters() if parameter in weights]
            self.weights_by_layer[layer] = [weights.pop(parameter) for parameter in own_parameters]
        self.root_weights = list(weights.values())
        """Those outside the repeated layers, such as the embeddings and the output head."""
        for module in self.model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, fake_like(buffer))

    def give_fake_weights(self, dtype: torch.dtype | None) -> None:
        """Make the model callable, with new weights of this type, or else of the types that they are stored in."""
        fakes: dict[nn.Parameter, nn.Parameter] = {}
        for module, name, original, weight in self._places:
            if original not in fakes:  # Tied weights stay tied.
                fakes[original] = nn.Parameter(fake_like(original, dtype or weight.dtype), weight.is_trained)
            setattr(module, name, fakes[original])


def _on_the_meta_device(blueprint: Blueprint) -> PreTrainedModel:
    # Another attention kernel may need a GPU even to be loaded, and takes about the memory that SDPA takes.
    attention = "eager" if blueprint.settings.attention == "eager" else None
    settings = replace(blueprint.settings, attention=attention)
    blueprint = replace(blueprint, settings=settings, config=copy.deepcopy(blueprint.config))
    with torch.device("meta"):
        model = with_adapter(load_base(blueprint, empty=True), blueprint, True, Unlearned((), ()))
    freeze_parts(model, settings.freeze)
    return model
