"""Checking the `trainer` section without importing transformers, which takes seconds."""

import ast
import functools
import importlib.util
import operator
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from genexp.core.errors import SettingError, unknown
from genexp.core.settings import convert
from genexp.runs.method_fields import (
    Method,
    check_method_fields,
    declared_fields,
    method_fields,
    method_of,
    methods_with,
    names_a_method,
    trl_is_installed,
)

# Fields that genexp sets itself, and what to use instead.
_MANAGED = {
    "output_dir": "hydra.run.dir",
    "fsdp": "the fsdp group, as in fsdp=full_shard",
    "fsdp_config": "the fsdp group",
    "deepspeed": "the fsdp group",
    "parallelism_config": "the fsdp group",
    "use_cpu": "launch.device=cpu",
    "ddp_timeout": "launch.timeout",
    "load_best_model_at_end": "select",
    "metric_for_best_model": "select",
    "greater_is_better": "select",
    "resume_from_checkpoint": "resume",
    "enable_jit_checkpoint": "nothing: SIGTERM always saves a checkpoint",
    "save_only_model": "`python -m genexp export` on a checkpoint",
    "save_on_each_node": "a run folder that all nodes share",
    "push_to_hub": "`hf upload` on the run's model folder",
    "auto_find_batch_size": "gradient_accumulation_steps",
}
# A resume may change these. They are listed here because transformers declares them, so `MayChange` can't mark them.
_MAY_CHANGE = ("max_steps", "num_train_epochs", "report_to", "run_name", "disable_tqdm")
# A resume keeps the checkpoint's global batch, and takes these only as a way of splitting it.
_SPLIT_THE_BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps")
_PREFIXES_THAT_MAY_CHANGE = (
    *("logging_", "log_", "save_", "eval_", "ddp_", "hub_", "dataloader_"),
    *("activation_checkpointing", "gradient_checkpointing", "activation_offloading"),
    *("vllm_server_", "vllm_group_port", "vllm_gpu_memory_utilization", "num_completions_to_print"),
)
USER_CODE_KEYS = ("_target_", "callbacks", "optimizer", "loss")
_CHECKED_TYPES: dict[str, Any] = {"int": int, "float": float, "bool": bool, "list[float]": list[float], "None": None}


@functools.cache
def trainer_fields() -> dict[str, str]:
    """Each field of `TrainingArguments` with its annotation, read from the installed source."""
    spec: Any = importlib.util.find_spec("transformers")
    module = ast.parse(Path(spec.origin).with_name("training_args.py").read_text(encoding="utf-8"))
    return declared_fields(module, "TrainingArguments")


def fields_of(method: Method) -> dict[str, str]:
    """Each field of the arguments class that this method trains with."""
    return trainer_fields() | method_fields(method)


def genexps_keys(section: Mapping[str, Any]) -> list[str]:
    """Return the keys of the section that genexp reads itself, and passes to no arguments class or constructor."""
    keys = list(USER_CODE_KEYS)
    if names_a_method(section) or not section.get("_target_"):
        keys.append("method")
    if method_of(section) == "grpo":
        keys.append("reward")
    return keys


def as_installed(name: str) -> str:
    """Return the field's name in the installed transformers, whose older versions say gradient_checkpointing."""
    return name if name in trainer_fields() else name.replace("activation_checkpointing", "gradient_checkpointing")


def trainer_field_may_change(name: str) -> bool:
    """Whether a resume may give this field another value."""
    if name == "dataloader_drop_last":  # it decides which rows are trained on
        return False
    return name in _MAY_CHANGE + _SPLIT_THE_BATCH or name.startswith(_PREFIXES_THAT_MAY_CHANGE)


def check_trainer(values: Mapping[str, Any]) -> None:
    method = method_of(values)
    fields, other_keys = fields_of(method), genexps_keys(values)
    # The ranks check a user's Trainer against its own signature. Without TRL, training is refused later.
    may_have_more_keys = values.get("_target_") or (method != "sft" and not trl_is_installed())
    for typed_name, value in values.items():
        key, name = f"trainer.{typed_name}", as_installed(typed_name)
        if name in other_keys or (name not in fields and may_have_more_keys):
            continue
        if name not in fields:
            raise unknown_key(name, method, [*fields, *other_keys])
        if name in _MANAGED and value not in (None, False):
            raise SettingError(key, f"genexp manages this. Use {_MANAGED[name]}.")
        if value is not None:
            _check_type(key, value, fields[name])
    if method != "sft":
        check_method_fields(method, values)
    reporters = values.get("report_to")
    if {"wandb", "all"} & set(reporters if isinstance(reporters, list) else [reporters]):
        raise SettingError(
            "trainer.report_to", "genexp logs to wandb itself (see wandb.mode). List only other reporters."
        )


def unknown_key(name: str, method: Method, known: list[str]) -> SettingError:
    """Return the error for a key that this method doesn't have. It names the methods that do."""
    if name == "max_prompt_length":  # Many recipes for TRL still have it.
        return SettingError(f"trainer.{name}", "TRL has removed it. data.max_length limits a prompt with its answer.")
    if owners := methods_with(name):
        problem = f"is a key of trainer.method={' or '.join(owners)}, and this run's method is {method}."
        if name == "max_length":
            problem += " To limit the length of its rows, set data.max_length."
        return SettingError(f"trainer.{name}", problem)
    return SettingError(f"trainer.{name}", unknown("key", name, known))


def _check_type(key: str, value: Any, annotation: str) -> None:
    """Check a field that takes only numbers, booleans or None. TrainingArguments checks the others."""
    type_names = annotation.split(" | ")
    if set(type_names) <= _CHECKED_TYPES.keys():
        union = functools.reduce(operator.or_, [_CHECKED_TYPES[name] for name in type_names])
        convert(value, union, key)
