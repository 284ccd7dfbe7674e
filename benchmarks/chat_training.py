"""A few steps of chat training, at one global batch and on the same tokens, in genexp and in its peers."""

import functools
import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import transformers

from benchmarks.measuring import DEVICE, Measurement, Pass, measure
from genexp.app import lifecycle
from genexp.app.model_setup import blueprint_of, load_backend
from genexp.evaluation.session import Session
from genexp.models.blueprint import open_model
from genexp.runs.config import parse_config
from genexp.runs.folder import RunFolder
from genexp.tracking import console
from genexp.tracking.recorder import RunRecorder
from genexp.training.arguments import training_arguments
from genexp.training.dataset import Collator, prepare_dataset
from genexp.training.run_callback import RunContext
from genexp.training.trainer import RunTrainer
from genexp.training.user_parts import load_user_parts

_MODEL, _STEPS, _BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 3, 8
_TRL = {
    "TRL's defaults": {},
    "TRL, no checkpointing": {"gradient_checkpointing": False},
    "TRL at its best": {
        "gradient_checkpointing": False,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": _BATCH,
    },
}


def against_trl(data: Path) -> Iterator[tuple[str, str, str, Measurement, Measurement]]:
    lines = (data / "chat_self_instruct/train.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [{"messages": json.loads(line)["messages"]} for line in lines[: _STEPS * _BATCH]]
    values = settings(_MODEL, {"rows": rows, "messages": "messages"}, _STEPS, _BATCH)
    ours = measure(functools.partial(genexp, values))
    for name, options in _TRL.items():
        theirs = measure(functools.partial(trl, values, options))
        if not all(math.isclose(a, b, rel_tol=1e-3) for a, b in zip(ours.answers, theirs.answers, strict=True)):
            raise SystemExit(f"The losses differ: {ours.answers} and {theirs.answers}")
        yield "trl", name, "genexp", theirs, ours


def settings(model: str, data: dict[str, Any], steps: int, batch: int, **more: Any) -> dict[str, Any]:
    trainer = {"max_steps": steps, "per_device_train_batch_size": batch, "logging_steps": 1, "learning_rate": 5e-5}
    trainer |= {"train_sampling_strategy": "sequential", "disable_tqdm": True}
    return {"model": {"name": model}, "data": data, "trainer": trainer, "wandb": {"mode": "disabled"}, **more}


def genexp(values: dict[str, Any]) -> Pass:
    """As the runner builds it, so that loading and exporting stay off the clock."""
    console._speaks, scratch = False, tempfile.TemporaryDirectory()
    config, folder = parse_config(values), RunFolder(Path(scratch.name))
    lifecycle.begin(lifecycle.Job(values=values, folder=folder, overrides=[], sweep=None), config)
    device = transformers.TrainingArguments(scratch.name, use_cpu=DEVICE == "cpu").device
    arguments, blueprint = training_arguments(config, folder, device, None), blueprint_of(config.model, folder)
    backend = load_backend(config, blueprint, device, training=True)
    context = RunContext(
        folder=folder,
        blueprint=blueprint,
        session=Session([], backend),
        recorder=RunRecorder(config, folder, device, print),
        stop_requested=lambda: False,
    )
    data, parts = prepare_dataset(config.data, blueprint.codec), load_user_parts({}, arguments.learning_rate)
    return _training(RunTrainer(backend.model, arguments, data, context, None, parts), scratch)


def trl(values: dict[str, Any], options: dict[str, Any]) -> Pass:
    import trl

    scratch, model, collator, rows = _same_tokens(values)
    labels = [collator([row])["labels"][0].tolist() for row in rows]
    rows = [
        {"input_ids": row["ids"], "completion_mask": [int(label >= 0) for label in row_labels]}
        for row, row_labels in zip(rows, labels, strict=True)
    ]
    arguments = trl.SFTConfig(scratch.name, completion_only_loss=True, max_length=None, **_arguments(values) | options)
    tokenizer = collator.codec.tokenizer
    return _training(
        trl.SFTTrainer(model, arguments, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer),
        scratch,
    )


def trainer(values: dict[str, Any]) -> Pass:
    scratch, model, collator, rows = _same_tokens(values)
    arguments = transformers.TrainingArguments(scratch.name, remove_unused_columns=False, **_arguments(values))
    return _training(transformers.Trainer(model, arguments, collator, rows), scratch)


def _same_tokens(values: dict[str, Any]) -> tuple[Any, Any, Collator, datasets.Dataset]:
    config = parse_config(values)
    codec = open_model(config.model).codec
    model = transformers.AutoModelForCausalLM.from_pretrained(config.model.name, dtype="float32")
    return tempfile.TemporaryDirectory(), model, Collator(codec), prepare_dataset(config.data, codec).rows


def _arguments(values: dict[str, Any]) -> dict[str, Any]:
    overrides = {"use_cpu": DEVICE == "cpu", "bf16": values.get("precision") == "bf16", "save_strategy": "no"}
    return values["trainer"] | overrides


def _training(trainer: transformers.Trainer, scratch: tempfile.TemporaryDirectory[str]) -> Pass:
    trainer.remove_callback(transformers.PrinterCallback)

    def work() -> list[float]:
        with scratch:
            trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    return work
