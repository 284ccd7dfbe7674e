"""The memory that a job takes on a rank, as it is configured or with some settings changed."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch

from genexp.core.errors import SettingError, under_key
from genexp.models.blueprint import open_model
from genexp.planning.evaluation_data import workload_of
from genexp.planning.evaluation_memory import EvaluationMemory, EvaluationPlan
from genexp.planning.fake_tensors import Span
from genexp.planning.skeleton import Skeleton
from genexp.planning.tracing import trace_training, trainer_value
from genexp.planning.training_data import TrainingSample
from genexp.planning.training_memory import Parts, RankMemory, total
from genexp.runs import lineage
from genexp.runs.config import RunConfig
from genexp.training.precision import half_precision
from genexp.training.sequences import labels_in

GB = 1 << 30
SPARE_SHARE = 0.05
"""This share of a GPU's memory is left for what isn't tensors: CUDA's context, NCCL's buffers and fragmentation."""


def gpus_of(config: RunConfig) -> int:
    return config.plan.gpus or (1 if config.launch.nproc == "auto" else config.launch.nproc)


def usable_bytes(config: RunConfig) -> float:
    return config.plan.memory_gb * GB * (1 - SPARE_SHARE)


def mixed_dtype(config: RunConfig) -> torch.dtype | None:
    """Return the type for mixed precision, on a GPU that has bfloat16."""
    return torch.bfloat16 if config.precision == "auto" else half_precision(config, torch.device("cpu"))


@dataclass(frozen=True)
class Plan:
    training: Parts | None
    """What is in use at the peak of a training step. None without training data."""
    evaluations: dict[str, EvaluationPlan]
    offloaded: float

    @property
    def peak(self) -> Parts:
        phases = [self.training or {}, *(evaluation.parts for evaluation in self.evaluations.values())]
        return max(phases, key=total)


class Planner:
    """Reads a job's data once. Its methods take that job's config, or a copy with other settings for memory."""

    def __init__(self, config: RunConfig) -> None:
        if not (config.has_training_data or config.evaluators):
            raise SettingError("data.path", "mode=plan needs training data or an evaluator")
        with under_key("data"):
            labels = labels_in(config) if config.has_training_data else None
        self._blueprint = open_model(lineage.with_selected_model(config.model), labels)
        if config.has_training_data and lineage.merges_parents_adapter(config.model):
            # The merged parent has the shapes of its base, and the run's own adapter goes on top.
            settings = replace(self._blueprint.settings, lora=config.model.lora, quantize=config.model.quantize)
            self._blueprint = replace(self._blueprint, settings=settings, adapter=None)
        if self._blueprint.settings.quantize:
            raise SettingError(
                "model.quantize",
                "mode=plan can't size 4-bit weights. Plan with model.quantize=null, which needs more: a linear layer's "
                "weight takes about half a byte in NF4.",
            )
        codec = self._blueprint.codec
        self.data = TrainingSample(config, codec) if config.has_training_data else None
        self.workloads = [workload_of(name, evaluator, codec) for name, evaluator in config.evaluators.items()]
        self._skeletons: dict[Hashable, Skeleton] = {}
        self._evaluation_memories: dict[Skeleton, EvaluationMemory] = {}
        self._cache_bytes_by_dtype: dict[torch.dtype, int] = {}
        self._traces: dict[Hashable, list[Span]] = {}

    def skeleton(self, config: RunConfig) -> Skeleton:
        lora = self._blueprint.settings.lora or config.model.lora
        key = config.model.dtype, lora, mixed_dtype(config)
        if key not in self._skeletons:
            settings = replace(self._blueprint.settings, dtype=config.model.dtype, lora=lora)
            blueprint = replace(self._blueprint, settings=settings)
            skeleton = Skeleton(blueprint, mixed_dtype(config), training=self.data is not None)
            self._skeletons[key] = skeleton
            self._evaluation_memories[skeleton] = EvaluationMemory(skeleton, self._cache_bytes_by_dtype)
        return self._skeletons[key]

    def plan(self, config: RunConfig) -> Plan:
        skeleton, gpus = self.skeleton(config), gpus_of(config)
        rank = RankMemory(skeleton, config, gpus)
        training = rank.training_peak(self._spans(self.data, config)) if self.data else None
        evaluations = {}
        for workload in self.workloads:
            evaluations[workload.name] = self._evaluation_memories[skeleton].plan(
                workload, config, gpus, rank.between_steps, config.plan.memory_gb * GB, usable_bytes(config)
            )
        return Plan(training, evaluations, rank.offloaded)

    def fits(self, config: RunConfig) -> bool:
        between_steps = RankMemory(self.skeleton(config), config, gpus_of(config)).between_steps
        if total(between_steps) > usable_bytes(config):  # This spares a trace.
            return False
        return total(self.plan(config).peak) <= usable_bytes(config)

    def _spans(self, data: TrainingSample, config: RunConfig) -> list[Span]:
        skeleton, batch = self.skeleton(config), data.largest_batch(config, gpus_of(config))
        key = (
            skeleton,
            tuple(len(sequence.ids) for sequence in batch),
            (config.fsdp.enabled, config.model.fast_training, trainer_value(config, "activation_checkpointing")),
        )
        if key not in self._traces:
            self._traces[key] = trace_training(skeleton, config, self._blueprint.codec.training_inputs(batch))
        return self._traces[key]
