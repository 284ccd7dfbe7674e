"""What a user's Trainer shows of its model, data and method, under the keys that a command-line run has for them."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from safetensors import safe_open
from torch.distributed.tensor import DTensor

from genexp.core.errors import GenexpError
from genexp.core.wrappers import base_of, unwrap
from genexp.data.overlap import training_keys
from genexp.data.rendering import Renderer
from genexp.data.row import Row
from genexp.data.spec import DataSpec

# `datasets` names a dataset after its format when it was read from local files.
_FILE_FORMATS = ("json", "csv", "parquet", "text", "arrow", "imagefolder", "generator", "pandas")
# The columns in which TRL's datasets have their questions, with the field that each is read as.
_QUESTION_COLUMNS = {"prompt": "prompt", "messages": "messages", "conversations": "messages", "text": "text"}


def base_name(trainer: transformers.Trainer) -> str:
    """Return the hub id or the folder of the model under any adapter. It is empty for a model built from a config."""
    name = str(getattr(base_of(unwrap(trainer.model)), "name_or_path", None) or "")
    return str(Path(name).resolve()) if name and Path(name).exists() else name


def model_name(trainer: transformers.Trainer) -> str:
    """Return the folder of the saved adapter that the model was loaded from, if that is found, or else its base's name.

    The model doesn't record that folder. It may be the tokenizer's, or the export of the run that holds the base.
    """
    base = base_name(trainer)
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    for folder in (Path(getattr(tokenizer, "name_or_path", base)), Path(base).parent, Path(base).parent / "model"):
        if _has_adapter_of(unwrap(trainer.model), folder):
            return str(folder.resolve())
    return base


def _has_adapter_of(model: torch.nn.Module, folder: Path) -> bool:
    """Whether the model holds the LoRA weights that are saved in the folder. One trained matrix is enough to tell."""
    path = folder / "adapter_model.safetensors"
    if not path.is_file():
        return False
    with safe_open(path, "pt") as saved:
        names = saved.keys()
        matrix = next((saved.get_tensor(name) for name in names if ".lora_B." in name), None)
    if matrix is None or not matrix.any():  # Every untrained adapter has zeros there.
        return False
    for name, weight in model.named_parameters():
        is_whole = not (weight.is_meta or isinstance(weight, DTensor))
        # The script may have loaded the adapter in bfloat16.
        if ".lora_B." in name and is_whole and torch.equal(weight.cpu().bfloat16(), matrix.bfloat16()):
            return True
    return False


def model_settings(trainer: transformers.Trainer) -> dict[str, Any]:
    model = unwrap(trainer.model)
    base = base_of(model)
    settings: dict[str, Any] = {"name": model_name(trainer) or type(base).__name__}
    adapter: Any = getattr(model, "peft_config", {}).get("default")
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


def question_column(trainer: transformers.Trainer) -> str | None:
    """Return the column that holds the training rows' questions. Data that is only tokens, or a stream, has none."""
    dataset = trainer.train_dataset
    columns = dataset.column_names if isinstance(dataset, datasets.Dataset) else ()
    return next((column for column in _QUESTION_COLUMNS if column in columns), None)


@contextmanager
def training_key_files(trainer: transformers.Trainer) -> Iterator[list[Path]]:
    """Yield a temporary file with the training rows' overlap keys, or no file if their questions can't be read."""
    column = question_column(trainer)
    if column is None:
        yield []
        return
    fields: dict[str, Any] = {_QUESTION_COLUMNS[column]: column}
    render = Renderer(DataSpec(**fields))
    with tempfile.NamedTemporaryFile() as keys:
        for index, values in enumerate(trainer.train_dataset.with_format(None).select_columns([column])):
            with suppress(GenexpError):  # The script may train on a row that genexp would refuse, such as an empty one.
                keys.write(training_keys(render(Row(values, f"training row {index}", columnar=True), index)))
        keys.flush()
        yield [Path(keys.name)]
