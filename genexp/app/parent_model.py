"""Starting from a run folder: giving a child exactly the model that its parent selected.

A parent's adapter is merged into its base first, and saved in the child's folder. From then on it is a whole model like
any other: it can be sharded, trained in full, or given a fresh adapter that, switched off, leaves the parent.
"""

from __future__ import annotations

import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from genexp.core import files, ranks
from genexp.core.errors import SettingError
from genexp.core.wrappers import base_of
from genexp.models.blueprint import Blueprint
from genexp.models.export import merge_saved_adapter
from genexp.models.memory import return_freed_memory
from genexp.models.options import LoraSettings, ModelSettings
from genexp.models.own_model import OwnModel
from genexp.runs import lineage
from genexp.runs.folder import RunFolder
from genexp.runs.records import ExportedModel
from genexp.tracking import console

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def starting_settings(settings: ModelSettings, run: RunFolder, merge: bool = True) -> ModelSettings:
    """Return settings whose name is a model, also where `settings.name` is a run. Every rank must call this.

    Without `merge`, they name a parent's adapter as it is. That reads no weights, and will do for checking the data.
    """
    if run.exists():
        lineage.check_parent_unchanged(run, settings.name)
    if lineage.run_named(settings.name) is None:
        return settings
    selected = lineage.with_selected_model(settings)
    if selected._target_ and not OwnModel(selected).can_load_weights:
        raise SettingError(
            "model._target_",
            f"{selected._target_} takes no `name`, so it can't load the model of {settings.name}. Have it load the "
            "folder that it gets as `name`, or set model.name to one of that run's checkpoints.",
        )
    is_training_run = run.config().get("mode", "train") == "train"  # `evaluate` rebuilds such a run's model too.
    model_folder = Path(selected.name)
    if not (is_training_run and lineage.is_adapter(model_folder)):
        return selected
    if not lineage.merges_parents_adapter(settings):
        _check_same_adapter(settings, lineage.adapters_settings(model_folder)["lora"])
    elif merge:
        return replace(selected, name=str(_merged(model_folder, settings, run)))
    return selected


def _check_same_adapter(settings: ModelSettings, saved: dict[str, Any] | bool) -> None:
    """A run that goes on with its parent's adapter can't choose another. `lora: true` chooses nothing."""
    parents = ModelSettings(lora=saved).adapter  # type: ignore[arg-type]
    if isinstance(settings.lora, LoraSettings) and parents and replace(settings.lora, merge=parents.merge) != parents:
        raise SettingError(
            "model.lora",
            f"QLoRA upon the QLoRA run {settings.name} goes on with that run's adapter, whose settings are other than "
            "these. Set model.lora=true, or leave out model.quantize to get a fresh adapter.",
        )


def generation_config_of(model_name: str) -> dict[str, Any] | None:
    """Return the generation config that a run's model was scored with, if `model.name` is a run that recorded it."""
    parent = lineage.run_named(model_name)
    exported = parent.manifest().get("exported_model") if parent else None
    return exported["generation_config"] if exported else None


def record(model: PreTrainedModel, blueprint: Blueprint) -> ExportedModel:
    """Return what a run notes about the model that it exports, for its children."""
    base, settings = base_of(model), blueprint.saved_settings()
    return {
        "chat_date": settings["chat_date"],
        "_target_": settings["_target_"],
        "arguments": settings["arguments"],
        "generation_config": json.loads(base.generation_config.to_json_string()) if base.can_generate() else None,
    }


def _merged(adapter: Path, settings: ModelSettings, run: RunFolder) -> Path:
    """Return a folder with the adapter merged into its base: the parent's own if it has one, or else the child's."""
    saved = lineage.adapters_settings(adapter)
    parents_own = adapter.with_name("merged")
    was_merged_exactly = (
        isinstance(saved.get("lora"), dict) and saved["lora"]["merge"] and not saved.get("export_dtype")
    )
    folder = run.path.resolve() / files.MERGED_PARENT
    if was_merged_exactly and (parents_own / "config.json").is_file() and not (folder / "config.json").is_file():
        return parents_own
    # `evaluate --watch` may get here while the run does, so there is a lock. transformers saves only on rank 0.
    with FileLock(run / f".{files.MERGED_PARENT}.lock") if ranks.rank() == 0 else nullcontext():
        if ranks.rank() == 0 and not (folder / "config.json").is_file():
            console.say(f"Merging the adapter of {settings.name} into its base, as {folder}.")
            # The parent was scored in its own type, so the sum is rounded to that.
            dtype = saved.get("dtype", settings.dtype)
            merge_saved_adapter(
                ModelSettings(name=str(adapter), dtype=dtype, trust_remote_code=settings.trust_remote_code), folder
            )
            return_freed_memory()
    ranks.barrier()
    return folder
