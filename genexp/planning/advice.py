"""Finding the smallest change to a config that makes the job fit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from genexp.planning.planner import Planner, gpus_of, mixed_dtype
from genexp.planning.tracing import trainer_value
from genexp.planning.training_data import batch_rows
from genexp.runs.config import RunConfig
from genexp.runs.trainer_fields import as_installed

Change = dict[str, Any]
"""Config keys that are set together, with their new values."""

_MOST_GPUS = 1024


def changes_that_fit(planner: Planner, config: RunConfig) -> list[Change]:
    """Return up to two ways to make the job fit, the smaller first.

    A change that only costs time comes before any other. If none is enough, one way changes what is learned on the
    same GPUs, and the other takes more GPUs.
    """
    if change := _fewest(planner, config, _harmless_changes(config)):
        return [change]
    ways = []
    drastic: list[Change] = []
    for change in _drastic_changes(planner, config):
        drastic.append(change)
        if way := _fewest(planner, config, _harmless_changes(config) + drastic):
            ways.append(way)
            break
    gpus = gpus_of(config)
    while (gpus := gpus * 2) <= _MOST_GPUS:
        larger = changed(config, {"plan.gpus": gpus})
        if planner.fits(larger):
            return [*ways, {"plan.gpus": gpus}]
        if way := _fewest(planner, larger, _harmless_changes(larger)):
            return [*ways, {"plan.gpus": gpus} | way]
    return ways


def changed(config: RunConfig, change: Change) -> RunConfig:
    values_by_section: dict[str, dict[str, Any]] = {}
    for key, value in change.items():
        section, _, name = key.rpartition(".")
        values_by_section.setdefault(section, {})[name] = value
    values = values_by_section.pop("", {})
    for section, new_values in values_by_section.items():
        old = getattr(config, section)
        values[section] = old | new_values if isinstance(old, dict) else replace(old, **new_values)
    return replace(config, **values)


def as_overrides(change: Change) -> list[str]:
    """Return the change as it is typed on the command line."""
    return [f"{key}={'null' if value is None else str(value).lower()}" for key, value in change.items()]


def _harmless_changes(config: RunConfig) -> list[Change]:
    """Return the changes that leave what is learned as it is, the cheapest in time first."""
    changes: list[Change] = []
    if config.has_training_data and not config.model.fast_training:
        changes.append({"model.fast_training": True})
    if config.has_training_data and batch_rows(config) > 1:
        changes.append(_with_batch_rows(config, 1))
    if config.fsdp.enabled and config.fsdp.eval_weights == "gathered":
        changes.append({"fsdp.eval_weights": "auto"})
    if gpus_of(config) > 1 and config.fsdp.strategy != "full_shard" and not trainer_value(config, "torch_compile"):
        changes.append(_full_shard(config))
    if config.has_training_data and not trainer_value(config, "activation_checkpointing"):
        changes.append({f"trainer.{as_installed('activation_checkpointing')}": True})
    return changes


def _drastic_changes(planner: Planner, config: RunConfig) -> list[Change]:
    """Return the changes that alter the numbers or are very slow, the mildest first."""
    changes: list[Change] = []
    if mixed_dtype(config) is None and config.has_training_data and not config.trainer.keys() & {"bf16", "fp16"}:
        changes.append({"precision": "bf16"})
    # Trained weights stay in float32 under mixed precision, so this halves only those that are frozen.
    if config.model.dtype == "float32" and (changes or mixed_dtype(config) or not config.has_training_data):
        precision = {} if mixed_dtype(config) else {"precision": "bf16"}
        changes.append(precision | {"model.dtype": "bfloat16"})
    blueprint = planner.skeleton(config).blueprint
    if config.has_training_data and not (blueprint.adapter or blueprint.settings.adapter):
        changes.append({"model.lora": True})
    if not config.fsdp.cpu_offload and not trainer_value(config, "torch_compile"):
        changes.append(({} if config.fsdp.enabled else _full_shard(config)) | {"fsdp.cpu_offload": True})
    return changes


def _full_shard(config: RunConfig) -> Change:
    return {"fsdp.strategy": "full_shard"} | ({"fsdp.shard_size": None} if config.fsdp.shard_size else {})


def _with_batch_rows(config: RunConfig, rows: int) -> Change:
    """Return the change to batches of this many rows that keeps the global batch."""
    steps = trainer_value(config, "gradient_accumulation_steps", 1) * batch_rows(config) // rows
    return {"trainer.per_device_train_batch_size": rows, "trainer.gradient_accumulation_steps": steps}


def _fewest(planner: Planner, config: RunConfig, changes: Sequence[Change]) -> Change | None:
    """Return as few of the changes as make the job fit, joined into one. Return None if all of them don't."""

    def fits(chosen: Sequence[Change]) -> bool:
        return planner.fits(changed(config, _joined(chosen)))

    if not changes or not fits(changes):
        return None
    chosen = next(([change] for change in changes if fits([change])), list(changes))
    for change in reversed(chosen):
        others = [other for other in chosen if other is not change]
        if others and fits(others):
            chosen = others
    if "trainer.per_device_train_batch_size" in _joined(chosen):  # Take the largest batch that fits.
        for rows in range(2, batch_rows(config)):
            if batch_rows(config) % rows == 0:
                if not fits([*chosen, _with_batch_rows(config, rows)]):
                    break
                chosen.append(_with_batch_rows(config, rows))
    return _joined(chosen)


def _joined(changes: Sequence[Change]) -> Change:
    return {key: value for change in changes for key, value in change.items()}
