"""From the config's `trainer` section to TrainingArguments."""

import logging
from typing import Any

import torch
from transformers import TrainingArguments

from genexp.core import ranks
from genexp.core.errors import SettingError
from genexp.evaluation.selection import Objective
from genexp.models.checkpoint import Checkpoint
from genexp.runs.config import RunConfig
from genexp.runs.folder import RunFolder
from genexp.runs.trainer_fields import as_installed, trainer_fields
from genexp.training.precision import half_precision

log = logging.getLogger(__name__)

METRIC_SCHEDULES = ("reduce_lr_on_plateau", "greedy")


class RunArguments(TrainingArguments):
    @property
    def place_model_on_device(self) -> bool:
        """`load_model` has placed it, and with CPU offload the shards must stay where they are."""
        return False


def training_arguments(
    config: RunConfig, run: RunFolder, device: torch.device, checkpoint: Checkpoint | None
) -> TrainingArguments:
    given = {as_installed(name): value for name, value in config.trainer.items() if value is not None}
    given = {name: value for name, value in given.items() if name in trainer_fields() and name != "hub_token"}
    values: dict[str, Any] = {
        "seed": config.seed,
        "eval_on_start": True,
        "eval_strategy": "steps" if given.get("eval_steps") else "no",
        "save_strategy": "steps" if given.get("save_steps") else "no",
        "run_name": run.manifest()["name"],
        **given,
        "bf16": half_precision(config, device) == torch.bfloat16,
        "fp16": half_precision(config, device) == torch.float16,
        "output_dir": str(run.path),
        "use_cpu": device.type == "cpu",
        "remove_unused_columns": False,
        "logging_nan_inf_filter": False,
        "average_tokens_across_devices": True,
    }
    for name in ("eval_strategy", "save_strategy", "logging_strategy"):
        if values.get(name) is False:  # YAML reads a bare `no` as false
            values[name] = "no"
    if objective := config.objective:
        values["metric_for_best_model"] = f"{objective.instance}/{objective.metric}"
    elif values["save_strategy"] == "best" or values.get("lr_scheduler_type") in METRIC_SCHEDULES:
        raise SettingError("select", "this save strategy or learning-rate schedule needs a metric to watch")
    try:
        arguments = RunArguments(**values)
    except (ValueError, TypeError) as error:
        raise SettingError("trainer", str(error)) from None
    if checkpoint:
        _keep_global_batch(arguments, checkpoint)
    return arguments


def watch(arguments: TrainingArguments, objective: Objective | None) -> None:
    """Once the data has shown which way the metric goes."""
    if objective:
        arguments.metric_for_best_model = f"{objective.instance}/{objective.metric}"
        arguments.greater_is_better = objective.better == "higher"
        if arguments.lr_scheduler_type in METRIC_SCHEDULES:
            mode = "max" if objective.better == "higher" else "min"
            arguments.lr_scheduler_kwargs = {"mode": mode, **(arguments.lr_scheduler_kwargs or {})}


def global_batch(arguments: TrainingArguments) -> int:
    return arguments.per_device_train_batch_size * arguments.gradient_accumulation_steps * ranks.world_size()


def _keep_global_batch(arguments: TrainingArguments, checkpoint: Checkpoint) -> None:
    """On another number of ranks, split the same batch differently, so that the run sees the same data."""
    before, now, batch = checkpoint.info["world_size"], ranks.world_size(), checkpoint.info["global_batch"]
    if before == now and batch == global_batch(arguments):
        return
    change = f"The checkpoint has a global batch of {batch} on {before} ranks, and this run has {now} ranks."
    if batch % now:
        log.warning(
            "%s They can't split that batch, so it becomes %d: the data position, the steps per epoch and the "
            "random state change.",
            change,
            global_batch(arguments),
        )
        return
    share = batch // now
    size = max(each for each in range(1, arguments.per_device_train_batch_size + 1) if share % each == 0)
    arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps = size, share // size
    log.warning(
        "%s Keeping that batch, as %d rows a rank x %d accumulation steps. Only dropout's random draws change.",
        change,
        size,
        share // size,
    )
