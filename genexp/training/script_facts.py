"""What a user's Trainer shows of its model, data and method, under the keys that a command-line run has for them."""

from pathlib import Path
from typing import Any

import datasets
import transformers

from genexp.core.wrappers import base_of, unwrap

# `datasets` names a dataset after its format when it was read from local files.
_FILE_FORMATS = ("json", "csv", "parquet", "text", "arrow", "imagefolder", "generator", "pandas")


def model_name(trainer: transformers.Trainer) -> str:
    """Return the hub id or the folder that the model was loaded from. It is empty for a model built from a config."""
    name = str(getattr(base_of(unwrap(trainer.model)), "name_or_path", None) or "")
    return str(Path(name).resolve()) if name and Path(name).exists() else name


def model_settings(trainer: transformers.Trainer) -> dict[str, Any]:
    model = unwrap(trainer.model)
    base = base_of(model)
    settings: dict[str, Any] = {"name": model_name(trainer) or type(base).__name__}
    adapter = getattr(model, "peft_config", {}).get("default")
    if hasattr(adapter, "lora_alpha"):
        settings["lora"] = {"r": adapter.r, "alpha": adapter.lora_alpha}
    if getattr(base, "is_loaded_in_4bit", False):
        settings["quantize"] = base.config.quantization_config.bnb_4bit_quant_type
    return settings


def method(trainer: transformers.Trainer) -> str:
    """Return `dpo` for TRL's DPOTrainer and so on. A Trainer with a loss of its own goes by its class's name."""
    for cls in type(trainer).__mro__:
        if cls.__module__.startswith("trl.") and cls.__name__.endswith("Trainer"):
            return cls.__name__.removesuffix("Trainer").lower()
    has_own_loss = type(trainer).compute_loss is not transformers.Trainer.compute_loss or trainer.compute_loss_func
    return type(trainer).__name__ if has_own_loss else "sft"


def data_settings(trainer: transformers.Trainer) -> dict[str, Any]:
    """Return what the `datasets` library knows of the training rows. It often forgets the names of local files."""
    dataset = trainer.train_dataset
    if not isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        return {}
    info = dataset.info
    settings: dict[str, Any] = {}
    sources = list(info.download_checksums or ())
    if info.dataset_name and info.dataset_name not in _FILE_FORMATS:
        settings["path"] = info.dataset_name
    elif sources:
        settings["path"] = sources[0] if len(sources) == 1 else sources
    if settings and dataset.split:
        settings["split"] = str(dataset.split)
    return settings | {"columns": dataset.column_names}


def training_counts(trainer: transformers.Trainer) -> dict[str, int]:
    try:
        return {"train_rows": len(trainer.train_dataset)}
    except TypeError:  # A stream has no length, and a Trainer that only evaluates has no training data.
        return {}
