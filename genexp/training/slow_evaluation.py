"""A warning, before the first step, for a run whose evaluations would generate long answers from sharded weights."""

import logging
from collections.abc import Sequence

import torch
from torch.distributed.tensor import DTensor

from genexp.backends.local import LocalBackend
from genexp.core import ranks
from genexp.core.requests import Generate
from genexp.evaluation.base import GenerationEvaluator
from genexp.evaluation.predict import Requests
from genexp.evaluation.task import Task
from genexp.models.gathering import compute_device, gathered_bytes, gathers_weights, is_sharded
from genexp.models.memory import free_bytes

log = logging.getLogger(__name__)

# About half a minute of all-gathers, over NVLink and over gloo.
_MAX_BYTES_PER_BATCH = {"cuda": 10e12, "cpu": 30e9}
# AdamW keeps two numbers for each trained weight. They don't exist before the first step.
_OPTIMIZER_STATES = 2


def warn_of_slow_evaluation(backend: LocalBackend, tasks: Sequence[Task]) -> None:
    """Warn of each evaluator that would spend most of its time gathering weights. Every rank must call this."""
    model = backend.model
    if not is_sharded(model):
        return
    device = compute_device(model)
    model_bytes = gathered_bytes(model, backend.precision)
    free = free_bytes(device) - _OPTIMIZER_STATES * _trained_bytes_on(device, model)
    if ranks.minimum(gathers_weights(backend.weights, model_bytes, free)):
        return
    for task in tasks:
        new_tokens = _max_new_tokens(task)
        if model_bytes * new_tokens > _MAX_BYTES_PER_BATCH[device.type]:
            log.warning(
                "eval.%s will be slow. The weights stay sharded, so each new token gathers all %.3g GB of them again: "
                "up to %.3g TB for one batch of answers of %d tokens, while training waits. Take it out of this run, "
                "and add it to `python -m genexp evaluate RUN --watch` on spare GPUs, or export the checkpoints and "
                "score them on an inference server.",
                task.name,
                model_bytes / 1e9,
                model_bytes * new_tokens / 1e12,
                new_tokens,
            )


def _trained_bytes_on(device: torch.device, model: torch.nn.Module) -> int:
    """Return the size of this rank's shards of the trained weights, unless those are offloaded from `device`."""
    shards = [
        weight.to_local() for weight in model.parameters() if isinstance(weight, DTensor) and weight.requires_grad
    ]
    return sum(shard.nbytes for shard in shards if shard.device.type == device.type)


def _max_new_tokens(task: Task) -> int:
    """Return the longest answer that the task allows, or 0 if it generates nothing."""
    if isinstance(task.evaluator, GenerationEvaluator):
        return task.evaluator.generate.max_new_tokens
    units = task.predictor.units if isinstance(task.predictor, Requests) else []
    # Each of lm-eval's requests has generation settings of its own.
    settings = [getattr(unit.request, "options", None) for unit in units]
    return max((options.max_new_tokens for options in settings if isinstance(options, Generate)), default=0)
