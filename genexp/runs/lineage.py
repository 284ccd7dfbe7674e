"""A run's parent: the run whose weights it started from. docs/lineage.md describes this for users."""

import hashlib
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from genexp.core import files
from genexp.core.errors import GenexpError, SettingError
from genexp.models.checkpoint import INFO_NAME, file_digest
from genexp.models.options import ModelSettings
from genexp.runs import checkpoints
from genexp.runs.folder import RunFolder
from genexp.runs.records import Parent
from genexp.runs.resume import saved_config

# These files make a model what it is. The configs are left out, since exporting the same weights again may change them.
_DIGESTED_FILES = ("*.safetensors", "weights/*.distcp", "tokenizer.json", "chat_template.jinja")


def run_named(model_name: str) -> RunFolder | None:
    """Return the run if `model.name` is a run's folder itself, and not a model or a checkpoint inside one."""
    run = RunFolder(Path(model_name).expanduser().resolve())
    return run if model_name and run.exists() and run.is_genexps() else None


def selected_model(run: RunFolder) -> Path:
    """Return the folder of the run's exported model. A script may have saved its model in the run folder itself."""
    for folder in (run / "model", run.path):
        if (folder / "config.json").is_file() or is_adapter(folder):
            return folder
    raise SettingError("model.name", f"the run {run.path} has no exported model. {_how_to_get_a_model(run)}")


def _how_to_get_a_model(run: RunFolder) -> str:
    mode = run.config().get("mode", "train")
    if mode == "script":
        return f"Have its script call trainer.save_model({str(run / 'model')!r})."
    if mode != "train":
        return f"It had mode={mode}, which trains nothing."
    if run.results():
        advice = "Its model/ folder has been removed."
    elif run.is_locked():
        advice = "It is still running."
    else:
        advice = f"It has not finished. To finish it: python -m genexp resume={run.path}"
    if saved := checkpoints.complete_checkpoints(run.path):
        advice += f"\nTo start from its last checkpoint: model.name={saved[-1].path}"
    return advice


def is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()


def exported_step(run: RunFolder) -> int | None:
    """Return the step whose weights are in the run's model/. Earlier releases tell it only through their results."""
    results = run.results()
    selected_step = None
    if results:
        selected_step = results["best"]["step"] if results["best"] else results["step"]
    return run.manifest().get("exported_step", selected_step)


def with_selected_model(settings: ModelSettings) -> ModelSettings:
    """If the settings name a run, return ones that name its model, with what that model's files can't tell."""
    run = run_named(settings.name)
    if run is None:
        return settings
    manifest = run.manifest()
    # An earlier release kept no record of its export, so its config has to do.
    inherited = manifest.get("exported_model") or saved_config(run).get("model", {})
    settings = replace(
        settings,
        name=str(selected_model(run)),
        revision=None,
        chat_date=settings.chat_date or inherited.get("chat_date") or manifest.get("date"),
    )
    if inherited.get("_target_") and not settings._target_:
        settings = replace(settings, _target_=inherited["_target_"], arguments=inherited.get("arguments", {}))
    return settings


def merges_parents_adapter(settings: ModelSettings) -> bool:
    """Whether training with these settings starts by merging the adapter of the run that they name.

    QLoRA upon QLoRA goes on with the parent's adapter instead. Merged and quantised again, a weight that changed little
    would round back to the 4 bits that it had, and much of what the parent learned could be lost.
    """
    run = run_named(settings.name)
    if run is None or not is_adapter(selected_model(run)):
        return False
    return not (settings.quantize and adapters_settings(selected_model(run)).get("quantize"))


def adapters_settings(folder: Path) -> dict[str, Any]:
    """Return the `model` settings that an adapter was exported with. There are none if a script saved it."""
    path = folder / files.ADAPTER_INFO
    return dict(files.read_versioned(path)["model"]) if path.is_file() else {}


def parent_record(child: RunFolder, model_name: str) -> Parent | None:
    """Describe the run that `model.name` names, or whose export or checkpoint it names. None if there is none."""
    named = run_named(model_name)
    weights = selected_model(named) if named else Path(model_name).expanduser().resolve()
    run = named or (_run_that_holds(weights) if model_name else None)
    if run is None or run.path == child.path.resolve():
        return None
    step = None
    if (weights / INFO_NAME).is_file():
        step = files.read_versioned(weights / INFO_NAME)["step"]
    elif named or weights.name in ("model", "merged"):
        step = exported_step(run)
    return {
        "path": str(run.path),
        "relative_path": os.path.relpath(run.path, child.path.resolve()),
        "id": run.manifest()["wandb_id"],
        "weights": weights.relative_to(run.path).as_posix(),
        "step": step,
        "digest": _digest(weights),
    }


def _run_that_holds(weights: Path) -> RunFolder | None:
    if not weights.is_dir() or weights.name == files.MERGED_PARENT:  # Those weights are an earlier run's.
        return None
    with suppress(files.DamagedError):  # Other programs write a run.json too.
        return run_named(str(weights.parent.parent if weights.parent.name == "checkpoints" else weights.parent))
    return None


def _digest(weights: Path) -> str:
    paths = sorted(path for pattern in _DIGESTED_FILES for path in weights.glob(pattern))
    return hashlib.sha256("".join(map(file_digest, paths)).encode()).hexdigest()[:16]


def check_parent_unchanged(child: RunFolder, model_name: str) -> None:
    """Refuse to go on with a run whose parent no longer holds the weights that it started from."""
    then = child.manifest().get("parent")
    if not then:
        return
    now = parent_record(child, model_name)
    if now is None or now["digest"] == then["digest"]:  # A model that was taken out of its run is as any other model.
        return
    is_other_step = now["id"] == then["id"] and now["step"] != then["step"]
    change = f"It held step {then['step']}, and now holds step {now['step']}" if is_other_step else "It was replaced"
    raise SettingError(
        "model.name",
        f"the model of {now['path']} has changed since {child.path} started from it. {change}. "
        "Put that model back, or start a new run.",
    )


def check_can_start_from(model_name: str) -> None:
    """Refuse a sweep's folder, a run with no export, and a run whose adapter lies on a base that has changed."""
    run = run_named(model_name)
    if run is None:
        if Path(model_name).expanduser().joinpath("multirun.yaml").is_file():
            raise SettingError("model.name", f"{model_name} is a sweep. Name the folder of one of its jobs.")
        return
    has_adapter, parent = is_adapter(selected_model(run)), run.manifest().get("parent")
    if has_adapter and parent and not (run / files.MERGED_PARENT).is_dir():
        where_it_is = run.find_parent(parent) or RunFolder(Path(parent["path"]))
        check_parent_unchanged(run, str(where_it_is / parent["weights"]))


def parent_of(run: RunFolder) -> Parent | None:
    """Return the record of the run's parent. For a run of an earlier release, it is worked out from the config."""
    manifest = run.manifest()
    if "parent" in manifest:
        return manifest["parent"]
    with suppress(GenexpError):
        return parent_record(run, saved_config(run).get("model", {}).get("name", ""))
    return None
