"""Loading a layer's weights only just before it is sharded, so that no rank ever holds the whole model.

transformers maps a safetensors file without reading it, as long as the weights keep the type that they were saved in.
Until its turn, a layer holds a placeholder of the right shape and type that takes no memory.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import safe_open
from torch import nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from genexp.models.memory import drop_pages, return_freed_memory
from genexp.models.options import ModelSettings

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_SAFETENSORS_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class DeferredWeights:
    """Tracks the parameters that are still placeholders, and the tensors that they will be filled from."""

    def __init__(self) -> None:
        self._sources: dict[nn.Parameter, torch.Tensor | None] = {}

    def adopt(self, empty: PreTrainedModel, source: PreTrainedModel | None, needed_now: Collection[str]) -> None:
        """Give `empty`, a model on the meta device, placeholders for the weights of the memory-mapped `source`.

        Only the matrices of the numbered layers stay placeholders until `fill`. All other weights are filled now, as
        are the modules named in `needed_now`. Without a `source` the weights are zeros, for a checkpoint to overwrite.
        """
        saved = source.state_dict() if source else {}
        for name, buffer in empty.named_buffers():
            if name in saved:
                buffer.copy_(saved[name])
        placeholders: dict[nn.Parameter, nn.Parameter] = {}  # Tied weights share one placeholder.
        for name, parameter in list(empty.named_parameters(remove_duplicate=False)):
            if parameter not in placeholders:
                placeholder = nn.Parameter(
                    _zeros_without_memory(parameter.shape, parameter.dtype), parameter.requires_grad
                )
                placeholders[parameter] = placeholder
                self._sources[placeholder] = saved[name] if source else None
                is_in_numbered_layer = any(part.isdecimal() for part in name.split("."))
                is_needed_now = any(module_name in name for module_name in needed_now)
                if parameter.dim() < 2 or not is_in_numbered_layer or is_needed_now:
                    self._fill(placeholder)
            owner, _, attribute = name.rpartition(".")
            setattr(empty.get_submodule(owner), attribute, placeholders[parameter])

    def cast(self, parameter: nn.Parameter, dtype: torch.dtype) -> None:
        """Change a parameter's type. A placeholder stays a placeholder."""
        if parameter in self._sources:
            parameter.data = _zeros_without_memory(parameter.shape, dtype)
        else:
            parameter.data = parameter.data.to(dtype)

    def fill(self, module: nn.Module) -> None:
        """Replace the module's placeholders with their real weights."""
        placeholders = [parameter for parameter in module.parameters() if parameter in self._sources]
        if placeholders:
            return_freed_memory()
        for parameter in placeholders:
            self._fill(parameter)

    def _fill(self, parameter: nn.Parameter) -> None:
        source = self._sources.pop(parameter)
        values = parameter.data if source is None else source
        parameter.data = values.to(parameter.dtype, copy=True, memory_format=torch.contiguous_format)
        if source is not None:
            drop_pages(source)


def _zeros_without_memory(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)


def saved_dtype(settings: ModelSettings) -> torch.dtype | None:
    """Return the type of the model's saved weights, or None unless they are in safetensors files and all of one type.

    The files themselves are read, because a model's config may state another type.
    """
    type_names = set()
    try:
        for file_name in _weight_file_names(settings):
            with safe_open(_local_path(settings, file_name), "pt") as saved:
                type_names |= {saved.get_slice(key).get_dtype() for key in saved.keys()}  # noqa: SIM118
    except OSError:
        return None
    type_names -= {"I64", "BOOL"}  # These are buffers, such as position ids and masks.
    return _SAFETENSORS_DTYPES.get(type_names.pop()) if len(type_names) == 1 else None


def _weight_file_names(settings: ModelSettings) -> list[str]:
    try:
        index = json.loads(Path(_local_path(settings, SAFE_WEIGHTS_INDEX_NAME)).read_bytes())
    except OSError:  # A model in a single file has no index.
        return [SAFE_WEIGHTS_NAME]
    return sorted(set(index["weight_map"].values()))


def _local_path(settings: ModelSettings, file_name: str) -> str:
    """Return the path of one of the model's files, which is downloaded if need be."""
    return str(cached_file(settings.name, file_name, revision=settings.revision))
