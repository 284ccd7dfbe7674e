"""Writing a model so that plain `from_pretrained` loads it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import transformers
from torch.distributed.tensor import DTensor

from genexp.core import files, ranks
from genexp.core.errors import GenexpError
from genexp.core.wrappers import base_of
from genexp.models.blueprint import ADAPTER_INFO_NAME, Blueprint, open_model
from genexp.models.building import load_base, load_model
from genexp.models.checkpoint import INFO_NAME, open_checkpoint
from genexp.models.gathering import compute_device, reshard
from genexp.models.options import FsdpSettings, ModelSettings
from genexp.models.saved_weights import belongs_to_adapter

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def export_model(model: PreTrainedModel, blueprint: Blueprint, folder: Path, merged: Path | None = None) -> None:
    """Every rank calls this, and rank 0 writes. A LoRA model exports its adapter, and to `merged` if it asks to."""
    has_adapter = base_of(model) is not model
    weights = _gathered_weights(model, skip_base=has_adapter)
    if ranks.rank() == 0:
        with _new_folder(folder) as partial:
            model.save_pretrained(
                partial,
                state_dict=weights,
                **({"save_embedding_layers": bool(model.resized_weights)} if has_adapter else {}),
            )
            blueprint.processor.save_pretrained(partial)
            if has_adapter:
                info = {"format_version": files.FORMAT_VERSION, "model": blueprint.saved_settings()}
                files.write_json(partial / ADAPTER_INFO_NAME, info)
        if merged and (lora := blueprint.settings.adapter) and lora.merge:
            import peft

            _write_merged(
                peft.PeftModel.from_pretrained(load_base(replace(blueprint, adapter=folder)), str(folder)),
                blueprint,
                merged,
            )
    ranks.barrier()


def export_checkpoint(checkpoint: Path, folder: Path, merge: bool) -> None:
    """Also takes an exported adapter, so that it can be merged after the run."""
    if (checkpoint / INFO_NAME).is_file():
        saved = open_checkpoint(checkpoint).info["model"]
    elif (checkpoint / ADAPTER_INFO_NAME).is_file():
        saved = files.read_versioned(checkpoint / ADAPTER_INFO_NAME)["model"]
    else:
        raise GenexpError(f"{checkpoint} is not a complete checkpoint. They are in a run's checkpoints folder.")
    if folder.is_file() or any(folder.glob("*")):
        raise GenexpError(f"{folder} already exists. Give a new folder.")
    transformers.utils.logging.disable_progress_bar()
    blueprint = open_model(
        ModelSettings(name=str(checkpoint), dtype=saved["dtype"], trust_remote_code=saved["trust_remote_code"])
    )
    if merge and blueprint.adapter is None:
        raise GenexpError(f"--merge is for LoRA, and {checkpoint} has no adapter")
    model = load_model(blueprint, torch.device("cpu"), FsdpSettings())
    if merge:
        _write_merged(model, blueprint, folder)
    else:
        export_model(model, blueprint, folder)


def _write_merged(model: PreTrainedModel, blueprint: Blueprint, folder: Path) -> None:
    with _new_folder(folder) as partial:
        model.merge_and_unload().save_pretrained(partial)
        blueprint.processor.save_pretrained(partial)


def _gathered_weights(model: PreTrainedModel, skip_base: bool) -> dict[str, torch.Tensor]:
    """Whole tensors on rank 0's CPU, gathered one at a time. Tied weights stay one tensor, and are saved once."""
    reshard(model)
    device = compute_device(model)
    whole: dict[int, torch.Tensor] = {}
    weights = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if skip_base and not belongs_to_adapter(name, model):
            continue
        if id(tensor) not in whole:
            full = tensor.detach().to(device).full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]
            whole[id(tensor)] = full.cpu() if ranks.rank() == 0 else torch.empty(0)
        weights[name] = whole[id(tensor)]
    return weights


@contextmanager
def _new_folder(folder: Path) -> Iterator[Path]:
    from safetensors import SafetensorError

    partial = files.partial_folder(folder)
    files.remove(partial)
    try:
        partial.mkdir(parents=True)
        yield partial
        files.publish_folder(folder)
    except (OSError, SafetensorError) as error:
        problem = files.write_error(folder, error)
        files.remove(partial)
        raise problem from error
