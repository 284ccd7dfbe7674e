"""A rank's memory through one training step: the traced activations, and what the optimizer, DDP and FSDP add."""

from collections.abc import Iterator, Sequence

import torch

from genexp.core.errors import SettingError
from genexp.models.options import FsdpSettings
from genexp.planning import optimizers
from genexp.planning.fake_tensors import Span
from genexp.planning.skeleton import Skeleton, Weight, size_of, trained
from genexp.planning.tracing import trainer_value
from genexp.runs.config import RunConfig

Parts = dict[str, float]
"""The bytes in use at one moment, by what they hold."""

GPUS_PER_NODE = 8


def total(parts: Parts) -> float:
    return sum(parts.values())


def shard_count(fsdp: FsdpSettings, gpus: int) -> int:
    """Return the number of ranks that share one copy of the weights."""
    if fsdp.strategy != "hybrid_shard":
        return gpus if fsdp.enabled else 1
    size = fsdp.shard_size or min(gpus, GPUS_PER_NODE)
    if gpus % size or (size == 1 and gpus > 1):
        raise SettingError(
            "fsdp.shard_size", f"is {size}. It must be 2 or more, and divide plan.gpus, which is {gpus}."
        )
    return size


def optimizer_name(config: RunConfig) -> str | None:
    """Return the name of the run's optimizer, or None if its memory is not known."""
    name = trainer_value(config, "optim", optimizers.DEFAULT)
    return name if name in optimizers.KNOWN and not config.trainer.get("optimizer") else None


class RankMemory:
    def __init__(self, skeleton: Skeleton, config: RunConfig, gpus: int) -> None:
        self._skeleton, self._fsdp = skeleton, config.fsdp
        self._shards = shard_count(config.fsdp, gpus)
        self._accumulates = trainer_value(config, "gradient_accumulation_steps", 1) > 1
        trained_weights = trained(skeleton.weights)
        self._gradients = size_of(trained_weights)
        optimizer = optimizers.OptimizerMemory(0, 0)
        if trained_weights:
            optimizer = optimizers.optimizer_memory(optimizer_name(config) or optimizers.DEFAULT, trained_weights)
        self._optimizer = optimizer
        self._share_on_gpu = 0 if config.fsdp.cpu_offload else 1 / self._shards
        self.between_steps: Parts = {
            "weights": size_of(skeleton.weights) * self._share_on_gpu,
            "optimizer": optimizer.state * self._share_on_gpu,
            # DDP averages the gradients in buckets, which are a second copy of them.
            "communication": self._gradients if gpus > 1 and not config.fsdp.enabled else 0,
        }

    @property
    def offloaded(self) -> float:
        """The bytes that a rank keeps in CPU memory under `fsdp.cpu_offload`."""
        whole = size_of(self._skeleton.weights) + self._gradients + self._optimizer.state
        return whole / self._shards if self._fsdp.cpu_offload else 0

    def training_peak(self, spans: Sequence[Span]) -> Parts:
        moments = list(self._sharded_moments(spans) if self._fsdp.enabled else self._unsharded_moments(spans))
        optimizer_step = {
            "gradients": self._gradients * self._share_on_gpu,
            "optimizer": self._optimizer.temporary * self._share_on_gpu,
        }
        peak = max([*moments, optimizer_step], key=total)
        names = ("weights", "gradients", "optimizer", "activations", "gathered_weights", "communication")
        return {name: self.between_steps.get(name, 0) + peak.get(name, 0) for name in names}

    def _unsharded_moments(self, spans: Sequence[Span]) -> Iterator[Parts]:
        """Yield what is in use at the peak of each span, besides what stays between steps."""
        activations = gradients = 0
        for span in spans:
            if self._accumulates:  # An earlier batch's gradients are there throughout, and new ones are added to them.
                yield {"activations": activations + span.peak, "gradients": self._gradients}
            else:
                new_gradients = min(span.gradients, span.peak_with_gradients - span.peak)
                yield {
                    "activations": activations + span.peak_with_gradients - new_gradients,
                    "gradients": gradients + new_gradients,
                }
            activations += span.growth
            gradients += span.gradients

    def _sharded_moments(self, spans: Sequence[Span]) -> Iterator[Parts]:
        """Yield the moments at which FSDP2 may peak.

        The root unit stays gathered for the whole step. Beside the layer that runs there is the buffer of one
        all-gather, and in the backward pass that of the last reduce-scatter.
        """
        skeleton = self._skeleton
        keeps_layers = self._fsdp.strategy == "shard_grad_op"
        gathered = self._gathered(skeleton.root_weights)
        activations = root_gradients = last_reduction = 0
        shard_gradients = self._gradients * self._share_on_gpu if self._accumulates else 0

        def moment(more_activations: int, whole_gradients: int, layer: int, buffers: int) -> Parts:
            return {
                "activations": activations + more_activations,
                "gradients": shard_gradients + root_gradients + whole_gradients,
                "gathered_weights": gathered + layer,
                "communication": buffers,
            }

        has_peers = self._shards > 1  # A lone rank copies its weights, with no buffer.
        last_all_gather = gathered if has_peers else 0
        for span in spans:
            weights = skeleton.weights_by_layer[span.layer] if span.layer else []
            layer = self._gathered(weights)
            if not span.is_backward:
                if span.layer and has_peers:
                    yield moment(0, 0, 0, last_all_gather + layer)
                    last_all_gather = layer
                yield moment(span.peak, 0, layer, last_all_gather)
                gathered += layer if keeps_layers else 0
            elif span.layer is None:
                yield moment(span.peak_with_gradients, 0, 0, last_reduction)
                root_gradients += span.gradients
            else:
                prefetched = layer if has_peers and not keeps_layers else 0
                gathered -= layer if keeps_layers else 0
                yield moment(span.peak_with_gradients, 0, layer, prefetched + last_reduction)
                last_reduction = self._reduced(weights)
                yield moment(span.growth, span.gradients, 0, prefetched + last_reduction)
                if not self._accumulates:
                    shard_gradients += size_of(trained(weights)) * self._share_on_gpu
            activations += span.growth

        # The root's weights are freed before its gradients are copied into the buffer that is reduced.
        gathered = 0
        yield moment(0, 0, 0, self._reduced(skeleton.root_weights))

    def _gathered(self, weights: Sequence[Weight]) -> int:
        return size_of(weights, self._skeleton.mixed_dtype)

    def _reduced(self, weights: Sequence[Weight]) -> int:
        """Return the size of a unit's whole gradients in the type that they are averaged in."""
        return size_of(trained(weights), torch.float32 if self._skeleton.mixed_dtype else None)
