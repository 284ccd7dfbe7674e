"""Loading a layer's weights only just before it is sharded, so that no rank ever holds the whole model.

transformers maps a safetensors file without reading it, as long as the weights keep the type that they were saved in.
Until its turn, a layer holds a placeholder of the right shape and type that takes no memory.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from contextlib import suppress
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

_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class Deferred:
    def __init__(self) -> None:
        self._sources: dict[nn.Parameter, torch.Tensor | None] = {}

    def adopt(self, empty: PreTrainedModel, source: PreTrainedModel | None, needed_now: Collection[str]) -> None:
        """Give a model on the meta device the source's weights, or none where a checkpoint will supply them.

        Only the repeated layers' matrices wait. Those in modules that are `needed_now` don't.
        """
        saved = source.state_dict() if source else {}
        for name, buffer in empty.named_buffers():
            if name in saved:
                buffer.copy_(saved[name])
        adopted: dict[nn.Parameter, nn.Parameter] = {}
        for name, parameter in list(empty.named_parameters(remove_duplicate=False)):
            if parameter not in adopted:
                placeholder = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
                adopted[parameter] = own = nn.Parameter(placeholder, parameter.requires_grad)
                self._sources[own] = saved[name] if source else None
                is_repeated = any(part.isdecimal() for part in name.split("."))
                if parameter.dim() < 2 or not is_repeated or any(each in name for each in needed_now):
                    self._fill(own)
            owner, _, attribute = name.rpartition(".")
            setattr(empty.get_submodule(owner), attribute, adopted[parameter])

    def cast(self, parameter: nn.Parameter, dtype: torch.dtype) -> None:
        waits = parameter in self._sources
        parameter.data = torch.zeros((), dtype=dtype).expand(parameter.shape) if waits else parameter.data.to(dtype)

    def fill(self, module: nn.Module) -> None:
        if waiting := [each for each in module.parameters() if each in self._sources]:
            return_freed_memory()
            for parameter in waiting:
                self._fill(parameter)

    def _fill(self, parameter: nn.Parameter) -> None:
        source = self._sources.pop(parameter)
        parameter.data = (parameter.data if source is None else source).to(
            parameter.dtype, copy=True, memory_format=torch.contiguous_format
        )
        if source is not None:
            drop_pages(source)


def saved_dtype(settings: ModelSettings) -> torch.dtype | None:
    """None unless the weights are in safetensors files, and all of one type. A config may claim another."""

    def fetched(name: str) -> str:
        return str(cached_file(settings.name, name, revision=settings.revision))

    with suppress(OSError):
        names = [SAFE_WEIGHTS_NAME]
        with suppress(OSError):
            names = sorted(set(json.loads(Path(fetched(SAFE_WEIGHTS_INDEX_NAME)).read_bytes())["weight_map"].values()))
        found = set()
        for name in names:
            with safe_open(fetched(name), "pt") as saved:
                found |= {saved.get_slice(key).get_dtype() for key in saved.keys()} - {"I64", "BOOL"}  # noqa: SIM118
        return _TYPES.get(found.pop()) if len(found) == 1 else None
    return None
