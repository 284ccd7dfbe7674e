"""Turning the config's `trainer` section into TrainingArguments."""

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
from genexp.runs.method_fields import Method, require_packages
from genexp.runs.trainer_fields import as_installed, fields_of
from genexp.training.precision import half_precision

log = logging.getLogger(__name__)

# These learning-rate schedules step on an evaluation's metric, and not on the count of steps.
METRIC_SCHEDULES = ("reduce_lr_on_plateau", "greedy")
_DEFAULTS: dict[Method, dict[str, Any]] = {
    "sft": {},
    "dpo": {"max_length": None},  # TRL would cut every pair at 1,024 tokens, whatever `data.max_length` says.
    "grpo": {"num_generations_eval": 1},  # TRL's own evaluation never runs, and its batch size is checked anyway.
}


class RunArguments(TrainingArguments):
    @property
    def place_model_on_device(self) -> bool:
        """`load_model` has placed it, and with CPU offload the shards must stay where they are."""
        return False


def training_arguments(
    config: RunConfig, run: RunFolder, device: torch.device, checkpoint: Checkpoint | None
) -> TrainingArguments:
    require_packages(config.trainer)
    section = {as_installed(name): value for name, value in config.trainer.items() if value is not None}
    fields = fields_of(config.method)
    user_values = {name: value for name, value in section.items() if name in fields and name != "hub_token"}
    # The entries before `user_values` are defaults. Those after it are genexp's to decide.
    values: dict[str, Any] = {
        "seed": config.seed,
        "eval_on_start": True,
        "eval_strategy": "steps" if user_values.get("eval_steps") else "no",
        "save_strategy": "steps" if user_values.get("save_steps") else "no",
        "run_name": run.manifest()["name"],
        **_DEFAULTS[config.method],
        **user_values,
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
    if values.get("activation_offloading") and device.type == "cpu":
        raise SettingError("trainer.activation_offloading", "moves activations off a GPU, and this run is on the CPU")
    if checkpoint:
        values |= _keeping_global_batch(values, checkpoint)
    try:
        return _arguments_class(config.method)(**values)
    except (ValueError, TypeError) as error:
        problem = str(error)
        if "generation_batch_size" in problem and "generation_batch_size" not in values:
            uses = "steps_per_generation" if "steps_per_generation" in values else "gradient_accumulation_steps"
            problem += f" The generation batch is per_device_train_batch_size x {uses} x {ranks.world_size()} (ranks)."
        raise SettingError("trainer", problem) from None


def _arguments_class(method: Method) -> type[TrainingArguments]:
    if method == "sft":
        return RunArguments
    import trl

    trl_config = trl.DPOConfig if method == "dpo" else trl.GRPOConfig
    return type(trl_config.__name__, (RunArguments, trl_config), {})


def watch(arguments: TrainingArguments, objective: Objective | None) -> None:
    """Tell Trainer which metric selects the best step, and in which direction.

    This is separate from `training_arguments`, because the direction is known only once the data has been read.
    """
    if objective:
        arguments.metric_for_best_model = f"{objective.instance}/{objective.metric}"
        arguments.greater_is_better = objective.better == "higher"
        if arguments.lr_scheduler_type in METRIC_SCHEDULES:
            mode = "max" if objective.better == "higher" else "min"
            arguments.lr_scheduler_kwargs = {"mode": mode, **(arguments.lr_scheduler_kwargs or {})}


def global_batch(arguments: TrainingArguments) -> int:
    return arguments.per_device_train_batch_size * arguments.gradient_accumulation_steps * ranks.world_size()


def _keeping_global_batch(values: dict[str, Any], checkpoint: Checkpoint) -> dict[str, int]:
    """Return the values that split the checkpoint's global batch over this run's ranks, to keep the data's order."""
    saved_ranks = checkpoint.info["world_size"]
    saved_batch = checkpoint.info["global_batch"]
    world_size = ranks.world_size()
    largest_size = values.get("per_device_train_batch_size", TrainingArguments.per_device_train_batch_size)
    configured_batch = largest_size * values.get("gradient_accumulation_steps", 1) * world_size
    if saved_ranks == world_size and saved_batch == configured_batch:
        return {}
    change = (
        f"The checkpoint has a global batch of {saved_batch} on {saved_ranks} ranks, "
        f"and this run has {world_size} ranks."
    )
    if "steps_per_generation" in values:
        raise SettingError(
            "trainer.steps_per_generation", f"counts batches of all ranks, so their size must stay as it was. {change}"
        )
    if saved_batch % world_size:
        log.warning(
            "%s They can't split that batch, so it becomes %d: the data position, the steps per epoch and the "
            "random state change.",
            change,
            configured_batch,
        )
        return {}
    rows_per_rank = saved_batch // world_size
    # Take the largest batch that divides a rank's rows and needs no more memory than the configured batch.
    batch_size = max(size for size in range(1, largest_size + 1) if rows_per_rank % size == 0)
    accumulation_steps = rows_per_rank // batch_size
    log.warning(
        "%s Keeping that batch, as %d rows a rank x %d accumulation steps. Only the random draws change.",
        change,
        batch_size,
        accumulation_steps,
    )
    return {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation_steps}
