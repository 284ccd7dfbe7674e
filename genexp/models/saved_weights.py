"""Weights and optimizer state in torch's distributed checkpoint format, which loads on any number of ranks."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from genexp.core.errors import GenexpError
from genexp.models.gathering import reshard

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def save_weights(model: PreTrainedModel, checkpoint: Path) -> None:
    _save(_weights(model), checkpoint / "weights")


def load_weights(model: PreTrainedModel, checkpoint: Path) -> None:
    _load(_weights(model), checkpoint / "weights")


def save_optimizer(model: PreTrainedModel, optimizer: torch.optim.Optimizer, checkpoint: Path) -> None:
    """torch's own `get_optimizer_state_dict` takes a step to fill an empty state, which would alter the run."""
    state = {
        f"{name}/{key}": value
        for name, parameter in model.named_parameters()
        for key, value in optimizer.state.get(parameter, {}).items()
    }
    _save(
        state | {"groups": json.dumps(optimizer.state_dict()["param_groups"], default=float)}, checkpoint / "optimizer"
    )


def load_optimizer(model: PreTrainedModel, optimizer: torch.optim.Optimizer, checkpoint: Path) -> None:
    folder, parameters = checkpoint / "optimizer", dict(model.named_parameters())
    state: dict[str, Any] = {}
    for key, saved in dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.items():
        if not isinstance(saved, TensorStorageMetadata):
            state[key] = None
        elif saved.size == (parameter := parameters[key.rpartition("/")[0]]).shape:
            state[key] = torch.zeros_like(parameter, dtype=saved.properties.dtype)
        else:
            state[key] = torch.zeros(saved.size, dtype=saved.properties.dtype)
    _load(state, folder)
    numbers = {
        each: number for number, each in enumerate(p for group in optimizer.param_groups for p in group["params"])
    }
    groups = json.loads(state.pop("groups"))
    by_parameter: dict[int, dict[str, Any]] = {}
    for key, value in state.items():
        name, _, field = key.rpartition("/")
        by_parameter.setdefault(numbers[parameters[name]], {})[field] = value
    optimizer.load_state_dict({"state": by_parameter, "param_groups": groups})


def belongs_to_adapter(name: str, model: PreTrainedModel) -> bool:
    own = any(part in name for part in ("lora_", "modules_to_save", "trainable_tokens_delta"))
    return own or name in getattr(model, "resized_weights", ())


def _weights(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Tied weights appear once. Under an adapter, the frozen base is left out."""
    reshard(model)
    has_adapter = hasattr(model, "peft_config")
    persistent = model.state_dict().keys()
    parameters = {
        name: parameter.detach()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad or not has_adapter or belongs_to_adapter(name, model)
    }
    return parameters | {name: buffer for name, buffer in model.named_buffers() if name in persistent}


def _save(state: dict[str, Any], folder: Path) -> None:
    with _plain_errors():
        dcp.save(state, checkpoint_id=folder, no_dist=not dist.is_initialized())


def _load(state: dict[str, Any], folder: Path) -> None:
    try:
        with _plain_errors():
            dcp.load(state, checkpoint_id=folder, no_dist=not dist.is_initialized())
    except OSError as error:
        raise GenexpError(f"can't load {folder}: {error}") from error


@contextmanager
def _plain_errors() -> Iterator[None]:
    """A CheckpointException is no Exception, and buries its cause in every rank's traceback."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise OSError(str(cause.__context__ or cause)) from error
