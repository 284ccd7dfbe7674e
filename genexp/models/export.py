"""Writing a model so that plain `from_pretrained` loads the model that was scored."""

from __future__ import annotations

import copy
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from genexp.core import files, ranks
from genexp.core.errors import GenexpError
from genexp.core.wrappers import base_of
from genexp.models.adapter_base import record_base_model, set_dtype
from genexp.models.blueprint import ADAPTER_INFO_NAME, Blueprint, open_model
from genexp.models.building import load_base, load_model
from genexp.models.checkpoint import INFO_NAME, open_checkpoint
from genexp.models.decoding import assumed_decoding, exported_generation_config, save_generation_config
from genexp.models.gathering import compute_device, reshard
from genexp.models.memory import return_freed_memory
from genexp.models.merging import merge_adapter
from genexp.models.options import MERGED_FROM_4_BITS, FsdpSettings, ModelSettings
from genexp.models.saved_weights import belongs_to_adapter

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger(__name__)

# A model of more bytes than this is written one layer at a time, to bound the memory that rank 0 needs.
_LARGEST_SINGLE_FILE = 1024**3
_STAGING_FOLDER = ".export.partial"


def export_model(
    model: PreTrainedModel, blueprint: Blueprint, folder: Path, merged: Path | None = None, in_place: bool = False
) -> None:
    """Write the model, or only its adapter if it has one, to `folder`. Every rank must call this, and rank 0 writes.

    If `model.lora.merge` is set, the merged model is written too, to the folder `merged`.
    With `in_place`, an existing `folder` is filled, and not replaced.
    """
    has_adapter = base_of(model) is not model
    reshard(model)
    tensors = model.state_dict(keep_vars=True)
    if has_adapter:
        tensors = {name: tensor for name, tensor in tensors.items() if belongs_to_adapter(name, model)}
    settings = blueprint.settings
    dtype = getattr(torch, settings.export_dtype or settings.dtype)

    def gather(names: Iterable[str]) -> dict[str, torch.Tensor]:
        """Return these weights unsharded, in the type to export. Every rank must take part."""
        gathered: dict[torch.Tensor, torch.Tensor] = {}  # Tied weights stay one tensor, and are saved once.
        for tensor in dict.fromkeys(tensors[name] for name in names):
            # Trained weights may be float32 for the optimizer's sake, and are cast back. Adapters stay float32.
            is_trained_base_weight = tensor.requires_grad and not has_adapter
            needs_cast = isinstance(tensor, torch.nn.Parameter) and (settings.export_dtype or is_trained_base_weight)
            target_dtype = dtype if needs_cast else tensor.dtype
            gathered[tensor] = _gather_to_first_rank(tensor.detach().to(target_dtype), compute_device(model))
        return {name: gathered[tensors[name]] for name in names}

    in_parts = not has_adapter and sum(tensor.nbytes for tensor in tensors.values()) > _LARGEST_SINGLE_FILE
    names_by_file = _by_layer(model, tensors) if in_parts else [list(tensors)]
    if ranks.rank() > 0:
        for names in names_by_file:
            gather(names)
    else:
        with _new_folder(folder, in_place) as partial:
            if has_adapter:
                _save_adapter(model, blueprint, gather(names_by_file[0]), partial, folder)
            else:
                if in_parts:
                    _save_in_parts(model, partial, map(gather, names_by_file), len(names_by_file))
                else:
                    model.save_pretrained(partial, state_dict=gather(names_by_file[0]))
                _save_config_with_dtype(model, partial, dtype)
                save_generation_config(_generation_config(model, blueprint), partial)
            blueprint.processor.save_pretrained(partial)
        if merged and settings.adapter and settings.adapter.merge:
            _write_merged(_load_exported_adapter(blueprint, folder), blueprint, merged)
            _say_how_merged_differs(blueprint, merged)
    ranks.barrier()


def export_checkpoint(checkpoint: Path, folder: Path, merge: bool, dtype: Any = None) -> None:
    """Export a checkpoint to a new or empty folder. `checkpoint` may also be an exported adapter, to merge it."""
    if (checkpoint / INFO_NAME).is_file():
        record = open_checkpoint(checkpoint).info
    elif (checkpoint / ADAPTER_INFO_NAME).is_file():
        record = files.read_versioned(checkpoint / ADAPTER_INFO_NAME)
    else:
        raise GenexpError(f"{checkpoint} is not a complete checkpoint. They are in a run's checkpoints folder.")
    saved = record["model"]
    output = Path(os.path.realpath(folder))
    # An empty folder may be a mount point or somebody's working folder, so it must stay the same folder.
    in_place = output.is_dir()
    is_taken = any(path.name != _STAGING_FOLDER for path in output.iterdir()) if in_place else os.path.lexists(output)
    if is_taken:
        raise GenexpError(f"{folder} already exists. Give a new or empty folder.")
    transformers.utils.logging.disable_progress_bar()
    blueprint = open_model(
        ModelSettings(
            name=str(checkpoint), dtype=saved["dtype"], export_dtype=dtype, trust_remote_code=saved["trust_remote_code"]
        )
    )
    blueprint = replace(blueprint, decoding=record.get("decoding"), dequantised=merge)
    if merge and blueprint.adapter is None:
        raise GenexpError(f"--merge is for LoRA, and {checkpoint} has no adapter")
    model = load_model(blueprint, torch.device("cpu"), FsdpSettings())
    if merge:
        _write_merged(model, blueprint, output, in_place)
        _say_how_merged_differs(blueprint, output)
    else:
        export_model(model, blueprint, output, in_place=in_place)


def merge_saved_adapter(settings: ModelSettings, folder: Path) -> None:
    """Write the adapter that `settings` names, merged into its base, to `folder`. One rank alone may call this."""
    blueprint = open_model(settings)
    _write_merged(_load_exported_adapter(blueprint, Path(settings.name)), blueprint, folder)


def _save_adapter(
    model: PreTrainedModel, blueprint: Blueprint, weights: dict[str, torch.Tensor], partial: Path, folder: Path
) -> None:
    base = base_of(model)
    generation = _generation_config(base, blueprint)
    model.save_pretrained(partial, state_dict=weights, save_embedding_layers=bool(model.resized_weights))
    (partial / files.MODEL_CARD).unlink(missing_ok=True)  # PEFT's card is a blank form, with the base's local path.
    save_generation_config(generation, partial)
    files.write_json(partial / ADAPTER_INFO_NAME, {"format_version": files.FORMAT_VERSION, **blueprint.record(folder)})
    record_base_model(base, blueprint, generation, partial, folder)


def _load_exported_adapter(blueprint: Blueprint, folder: Path) -> PreTrainedModel:
    """Return an unsharded copy of the adapted model. Merging would ruin the run's own copy."""
    import peft

    return peft.PeftModel.from_pretrained(load_base(replace(blueprint, adapter=folder, dequantised=True)), str(folder))


def _say_how_merged_differs(blueprint: Blueprint, folder: Path) -> None:
    if blueprint.settings.quantize:
        log.warning("%s: %s", folder, MERGED_FROM_4_BITS)


def _write_merged(model: PreTrainedModel, blueprint: Blueprint, folder: Path, in_place: bool = False) -> None:
    merged = merge_adapter(model)
    if blueprint.settings.export_dtype:
        merged = merged.to(getattr(torch, blueprint.settings.export_dtype))
    with _new_folder(folder, in_place) as partial:
        merged.save_pretrained(partial)
        save_generation_config(_generation_config(merged, blueprint), partial)
        blueprint.processor.save_pretrained(partial)


def _generation_config(model: PreTrainedModel, blueprint: Blueprint) -> transformers.GenerationConfig | None:
    """Return the generation config to export. The model's own is left unchanged, because evaluators may follow."""
    if not model.can_generate():
        return None
    decoding = blueprint.decoding or assumed_decoding(blueprint.codec)
    return exported_generation_config(model.generation_config, decoding, blueprint.codec)


def _gather_to_first_rank(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """All-gather a sharded tensor. Return it on the CPU on rank 0, and an empty tensor on the other ranks."""
    whole = tensor.to(device).full_tensor() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]
    return whole.cpu() if ranks.rank() == 0 else torch.empty(0)


def _by_layer(model: PreTrainedModel, tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """Return the weights' names, grouped by layer. As in `save_pretrained`, a weight tied to another is left out."""
    names_by_layer: dict[str, list[str]] = {}
    for name, tensor in tensors.items():
        if tensors.get(model.all_tied_weights_keys.get(name)) is tensor:
            continue
        numbered_layer = re.match(r".*?\.\d+\.", name)  # such as "model.layers.3."
        layer = numbered_layer[0] if numbered_layer else name.rpartition(".")[0]
        names_by_layer.setdefault(layer, []).append(name)
    return list(names_by_layer.values())


def _save_in_parts(model: PreTrainedModel, folder: Path, parts: Iterable[dict[str, torch.Tensor]], count: int) -> None:
    """Write a file for each part, and their index, so that only one part is in memory at a time."""
    model.save_pretrained(folder, state_dict={})  # This writes the configs, and any custom code of the model.
    (folder / SAFE_WEIGHTS_NAME).unlink(missing_ok=True)
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, part in enumerate(parts, 1):
        weights = revert_weight_conversion(model, part)
        file_name = f"model-{number:05d}-of-{count:05d}.safetensors"
        save_file({name: tensor.contiguous() for name, tensor in weights.items()}, folder / file_name, {"format": "pt"})
        weight_map |= dict.fromkeys(weights, file_name)
        total_size += sum(tensor.nbytes for tensor in weights.values())
        del part, weights
        return_freed_memory()
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    files.write_json(folder / SAFE_WEIGHTS_INDEX_NAME, index)


def _save_config_with_dtype(model: PreTrainedModel, folder: Path, dtype: torch.dtype) -> None:
    """Save the config again, with the exported weights' type. `save_pretrained` wrote the type used in training."""
    config = copy.deepcopy(model.config)
    set_dtype(config, dtype)
    config.save_pretrained(folder)


@contextmanager
def _new_folder(folder: Path, in_place: bool) -> Iterator[Path]:
    """Yield a folder to write into. Its files appear in `folder` only when they are complete."""
    partial = folder / _STAGING_FOLDER if in_place else files.partial_folder(folder)
    try:
        files.remove(partial)
        partial.mkdir(parents=True)
        yield partial
        _match_permissions_to_config(partial)
        if in_place:
            # Nothing loads without its config, so that goes last.
            for path in sorted(partial.iterdir(), key=lambda path: path.name in ("config.json", "adapter_config.json")):
                path.rename(folder / path.name)
            partial.rmdir()
        else:
            files.publish_folder(folder)
    except (OSError, SafetensorError) as error:
        problem = files.write_error(folder, error)
        shutil.rmtree(partial, ignore_errors=True)
        raise problem from error


def _match_permissions_to_config(folder: Path) -> None:
    """Give the weight files the config's permissions. safetensors leaves them readable only by their owner."""
    config = next(folder.glob("*config.json"))
    for path in folder.rglob("*.safetensors"):
        if not path.is_symlink() and path.stat().st_mode != config.stat().st_mode:
            shutil.copymode(config, path)
