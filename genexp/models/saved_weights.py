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
    """Save the state under keys such as `lm_head.weight/exp_avg`, and the parameter groups as JSON under `groups`.

    torch's `get_optimizer_state_dict` isn't used: it takes a step to fill an empty state, which would alter the run.
    """
    state: dict[str, Any] = {}
    for name, parameter in model.named_parameters():
        for field, value in optimizer.state.get(parameter, {}).items():
            state[f"{name}/{field}"] = value
    state["groups"] = json.dumps(optimizer.state_dict()["param_groups"], default=float)
    _save(state, checkpoint / "optimizer")


def load_optimizer(model: PreTrainedModel, optimizer: torch.optim.Optimizer, checkpoint: Path) -> None:
    folder = checkpoint / "optimizer"
    parameters = dict(model.named_parameters())
    state = _empty_optimizer_state(folder, parameters)
    _load(state, folder)

    # An optimizer's state dict identifies a parameter by its position among all the groups' parameters.
    optimized = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    positions = {parameter: position for position, parameter in enumerate(optimized)}
    groups = json.loads(state.pop("groups"))
    state_by_position: dict[int, dict[str, Any]] = {}
    for key, value in state.items():
        name, _, field = key.rpartition("/")
        state_by_position.setdefault(positions[parameters[name]], {})[field] = value
    optimizer.load_state_dict({"state": state_by_position, "param_groups": groups})


def _empty_optimizer_state(folder: Path, parameters: dict[str, torch.nn.Parameter]) -> dict[str, Any]:
    """Return a value of the right shape for every saved key, because a distributed checkpoint loads in place."""
    state: dict[str, Any] = {}
    for key, saved in dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.items():
        if not isinstance(saved, TensorStorageMetadata):
            state[key] = None
            continue
        parameter = parameters[key.rpartition("/")[0]]
        if saved.size == parameter.shape:  # State such as Adam's moments is sharded as its parameter is.
            state[key] = torch.zeros_like(parameter, dtype=saved.properties.dtype)
        else:
            state[key] = torch.zeros(saved.size, dtype=saved.properties.dtype)
    return state


def belongs_to_adapter(name: str, model: PreTrainedModel) -> bool:
    is_peft_weight = any(marker in name for marker in ("lora_", "modules_to_save", "trainable_tokens_delta"))
    return is_peft_weight or name in getattr(model, "resized_weights", ())


def _weights(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Return the tensors that a checkpoint holds. Tied weights appear once, and an adapter's frozen base not at all."""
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
    """Silence torch's warnings, and turn its CheckpointException into an OSError that states the cause.

    A CheckpointException escapes `except Exception`, and buries its cause in every rank's traceback.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise OSError(str(cause.__context__ or cause)) from error
