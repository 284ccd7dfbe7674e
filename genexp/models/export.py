"""Writing a model so that plain `from_pretrained` loads the model that was scored."""

from __future__ import annotations

import copy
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
from genexp.models.adapter_base import name_the_base, set_dtype
from genexp.models.blueprint import ADAPTER_INFO_NAME, Blueprint, open_model
from genexp.models.building import load_base, load_model
from genexp.models.checkpoint import INFO_NAME, open_checkpoint
from genexp.models.decoding import assumed_decoding, exported_generation_config, save_generation_config
from genexp.models.gathering import compute_device, reshard
from genexp.models.memory import return_freed_memory
from genexp.models.merging import merge_adapter
from genexp.models.options import FsdpSettings, ModelSettings
from genexp.models.saved_weights import belongs_to_adapter

if TYPE_CHECKING:
    from transformers import PreTrainedModel


_LARGEST_SINGLE_FILE = 1 << 30
_STAGING = ".export.partial"


def export_model(
    model: PreTrainedModel, blueprint: Blueprint, folder: Path, merged: Path | None = None, in_place: bool = False
) -> None:
    """Every rank calls this, and rank 0 writes. A LoRA model exports its adapter, and to `merged` if it asks to.

    With `in_place`, an existing `folder` is filled, and not replaced.
    """
    has_adapter = base_of(model) is not model
    reshard(model)
    tensors = {
        name: each
        for name, each in model.state_dict(keep_vars=True).items()
        if not has_adapter or belongs_to_adapter(name, model)
    }
    settings = blueprint.settings
    dtype = getattr(torch, settings.export_dtype or settings.dtype)

    def gathered(names: Iterable[str]) -> dict[str, torch.Tensor]:
        """Weights that the optimizer wanted in float32 go back to `model.dtype`. Adapters are float32 by design."""
        whole: dict[torch.Tensor, torch.Tensor] = {}  # tied weights stay one tensor, and are saved once
        for tensor in dict.fromkeys(tensors[name] for name in names):
            is_cast = isinstance(tensor, torch.nn.Parameter) and (
                settings.export_dtype or (tensor.requires_grad and not has_adapter)
            )
            whole[tensor] = _on_first_rank(
                tensor.detach().to(dtype if is_cast else tensor.dtype), compute_device(model)
            )
        return {name: whole[tensors[name]] for name in names}

    in_parts = not has_adapter and sum(each.nbytes for each in tensors.values()) > _LARGEST_SINGLE_FILE
    parts = _by_layer(model, tensors) if in_parts else [list(tensors)]
    if ranks.rank() > 0:
        for names in parts:
            gathered(names)
    else:
        with _new_folder(folder, in_place) as partial:
            if has_adapter:
                _save_adapter(model, blueprint, gathered(parts[0]), partial, folder)
            elif in_parts:
                _save_in_parts(model, partial, map(gathered, parts), len(parts))
            else:
                model.save_pretrained(partial, state_dict=gathered(parts[0]))
            if not has_adapter:
                _state_dtype(model, partial, dtype)
                save_generation_config(_generation_config(model, blueprint), partial)
            blueprint.processor.save_pretrained(partial)
        if merged and (lora := blueprint.settings.adapter) and lora.merge:
            import peft

            _write_merged(
                peft.PeftModel.from_pretrained(load_base(replace(blueprint, adapter=folder)), str(folder)),
                blueprint,
                merged,
            )
    ranks.barrier()


def export_checkpoint(checkpoint: Path, folder: Path, merge: bool, dtype: Any = None) -> None:
    """Also takes an exported adapter, so that it can be merged after the run."""
    if (checkpoint / INFO_NAME).is_file():
        record = open_checkpoint(checkpoint).info
    elif (checkpoint / ADAPTER_INFO_NAME).is_file():
        record = files.read_versioned(checkpoint / ADAPTER_INFO_NAME)
    else:
        raise GenexpError(f"{checkpoint} is not a complete checkpoint. They are in a run's checkpoints folder.")
    saved, output = record["model"], Path(os.path.realpath(folder))
    # An empty folder may be a mount point or somebody's working folder, so it must stay the same folder.
    in_place = output.is_dir()
    is_taken = any(path.name != _STAGING for path in output.iterdir()) if in_place else os.path.lexists(output)
    if is_taken:
        raise GenexpError(f"{folder} already exists. Give a new or empty folder.")
    transformers.utils.logging.disable_progress_bar()
    blueprint = open_model(
        ModelSettings(
            name=str(checkpoint), dtype=saved["dtype"], export_dtype=dtype, trust_remote_code=saved["trust_remote_code"]
        )
    )
    blueprint = replace(blueprint, decoding=record.get("decoding"))
    if merge and blueprint.adapter is None:
        raise GenexpError(f"--merge is for LoRA, and {checkpoint} has no adapter")
    model = load_model(blueprint, torch.device("cpu"), FsdpSettings())
    if merge:
        _write_merged(model, blueprint, output, in_place)
    else:
        export_model(model, blueprint, output, in_place=in_place)


def _save_adapter(
    model: PreTrainedModel, blueprint: Blueprint, weights: dict[str, torch.Tensor], partial: Path, folder: Path
) -> None:
    base = base_of(model)
    generation = _generation_config(base, blueprint)
    model.save_pretrained(partial, state_dict=weights, save_embedding_layers=bool(model.resized_weights))
    save_generation_config(generation, partial)
    files.write_json(partial / ADAPTER_INFO_NAME, {"format_version": files.FORMAT_VERSION, **blueprint.record()})
    name_the_base(base, blueprint, generation, partial, folder)


def _write_merged(model: PreTrainedModel, blueprint: Blueprint, folder: Path, in_place: bool = False) -> None:
    merged, dtype = merge_adapter(model), blueprint.settings.export_dtype
    with _new_folder(folder, in_place) as partial:
        (merged.to(getattr(torch, dtype)) if dtype else merged).save_pretrained(partial)
        save_generation_config(_generation_config(merged, blueprint), partial)
        blueprint.processor.save_pretrained(partial)


def _generation_config(model: PreTrainedModel, blueprint: Blueprint) -> transformers.GenerationConfig | None:
    """The one to export. The model keeps its own, because evaluators may still follow."""
    if not model.can_generate():
        return None
    decoding = blueprint.decoding or assumed_decoding(blueprint.codec)
    return exported_generation_config(model.generation_config, decoding, blueprint.codec)


def _on_first_rank(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    whole = tensor.to(device).full_tensor() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]
    return whole.cpu() if ranks.rank() == 0 else torch.empty(0)


def _by_layer(model: PreTrainedModel, tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """Of tied weights only the one that the others are tied to, as `save_pretrained` has it."""
    layers: dict[str, list[str]] = {}
    for name, tensor in tensors.items():
        if tensors.get(model.all_tied_weights_keys.get(name)) is not tensor:
            layers.setdefault(
                layer[0] if (layer := re.match(r".*?\.\d+\.", name)) else name.rpartition(".")[0], []
            ).append(name)
    return list(layers.values())


def _save_in_parts(model: PreTrainedModel, folder: Path, parts: Iterable[dict[str, torch.Tensor]], count: int) -> None:
    """A file for each layer, so that no more than that is ever in memory."""
    model.save_pretrained(folder, state_dict={})  # for the configs, and any code of the model's own
    (folder / SAFE_WEIGHTS_NAME).unlink(missing_ok=True)
    homes, size = dict[str, str](), 0
    for number, part in enumerate(parts, 1):
        saved = revert_weight_conversion(model, part)
        name = f"model-{number:05d}-of-{count:05d}.safetensors"
        save_file({key: each.contiguous() for key, each in saved.items()}, folder / name, {"format": "pt"})
        homes, size = homes | dict.fromkeys(saved, name), size + sum(each.nbytes for each in saved.values())
        del part, saved
        return_freed_memory()
    files.write_json(folder / SAFE_WEIGHTS_INDEX_NAME, {"metadata": {"total_size": size}, "weight_map": homes})


def _state_dtype(model: PreTrainedModel, folder: Path, dtype: torch.dtype) -> None:
    """`save_pretrained` states the type of the weights in training, and `from_pretrained` would convert to that."""
    config = copy.deepcopy(model.config)
    set_dtype(config, dtype)
    config.save_pretrained(folder)


@contextmanager
def _new_folder(folder: Path, in_place: bool) -> Iterator[Path]:
    """Yield a folder to write into. Its files appear in `folder` only when they are complete."""
    partial = folder / _STAGING if in_place else files.partial_folder(folder)
    try:
        files.remove(partial)
        partial.mkdir(parents=True)
        yield partial
        _give_weights_the_usual_mode(partial)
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


def _give_weights_the_usual_mode(folder: Path) -> None:
    """safetensors writes through a temporary file, which only its owner may read."""
    config = next(folder.glob("*config.json"))
    for path in folder.rglob("*.safetensors"):
        if not path.is_symlink() and path.stat().st_mode != config.stat().st_mode:
            shutil.copymode(config, path)
