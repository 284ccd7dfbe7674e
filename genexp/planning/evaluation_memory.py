"""A rank's memory while an evaluator runs: the weights that it computes with, its activations and its KV cache."""

import functools
import inspect
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from genexp.backends.batching import GPU_PAGE_SIZE, Budget, cache_size, pages_for
from genexp.backends.handle import TOKEN_FACTOR_WITHOUT_LOGITS
from genexp.core.wrappers import base_of
from genexp.models import architectures
from genexp.models.attention import AttentionSpec
from genexp.models.gathering import gathers_weights
from genexp.models.packed_forward import packed_attention
from genexp.models.working_weights import mergeable_lora_layers
from genexp.planning.evaluation_data import Work, Workload
from genexp.planning.fake_tensors import MemoryCounter
from genexp.planning.skeleton import Skeleton, size_of
from genexp.planning.tracing import trace_evaluation
from genexp.planning.training_memory import Parts, total
from genexp.runs.config import RunConfig

_CPU = torch.device("cpu")
# Logits exist as the head gives them, in float32, and once more while a token is chosen or scored.
_FLOAT32_COPIES_OF_LOGITS = 2
# Scoring keeps shared prefixes in a KV cache with room for this many passes, if there are enough of them.
_PASSES_IN_SCORING_CACHE = 3
_MIN_SHARED_FRACTION = 0.04


@dataclass(frozen=True)
class EvaluationPlan:
    parts: Parts
    weights: str
    """`whole` without FSDP, and otherwise `gathered` or `sharded`."""
    rows_in_flight: int
    rows_at_limit: int
    """Rows in flight if every answer runs to `max_new_tokens`."""
    notes: list[str]


class _Batch(NamedTuple):
    activations: float
    cache: float
    rows: int
    rows_at_limit: int
    least: float
    """The activations and the cache of the longest row alone, which is as far as batches can shrink."""


class EvaluationMemory:
    """It remembers what it has traced, so keep one for each skeleton."""

    def __init__(self, skeleton: Skeleton, cache_bytes_by_dtype: dict[torch.dtype, int]) -> None:
        """`cache_bytes_by_dtype` is shared by a model's skeletons, since measuring a token runs every layer."""
        self._skeleton, self._cache_bytes_by_dtype = skeleton, cache_bytes_by_dtype
        self._dtype = skeleton.mixed_dtype or getattr(torch, skeleton.blueprint.settings.dtype)
        self._pass_bytes: dict[tuple[int, int], int] = {}

    def plan(
        self, workload: Workload, config: RunConfig, gpus: int, resident: Parts, memory: float, usable: float
    ) -> EvaluationPlan:
        """`resident` is what the rank holds between training steps. Of its `memory`, `usable` bytes may be filled."""
        held, working_bytes = self._working_weights(config, free=int(memory - total(resident)))
        parts = resident | {"working_weights": working_bytes}
        free = max(0, int(memory - total(parts)))
        notes = []
        batches = [_Batch(0, 0, 0, 0, 0)] if not workload.work else []
        for work in workload.work:
            if obstacle := self._why_not_packed(work):
                batches.append(self._padded_batch(work, workload, gpus))
                if self._skeleton.blueprint.kind != "classifier":
                    notes.append(f"eval.{workload.name} is sized for padded batches ({obstacle}).")
            else:
                fixed_total = int(memory) if config.reproducible else None
                batches.append(self._packed_batch(work, workload, gpus, free, fixed_total))
        batch = max(batches, key=lambda batch: batch.activations + batch.cache)

        wanted, room = batch.activations + batch.cache, usable - total(parts)
        can_shrink = workload.evaluator.batch_size == "auto" and not config.reproducible
        scale = 1.0
        if can_shrink and wanted > max(room, batch.least):
            scale = max(math.floor(room) - 1, batch.least) / wanted
            notes.append(f"eval.{workload.name} has little room, and will shrink its batches.")
        parts |= {"activations": batch.activations * scale, "kv_cache": batch.cache * scale}
        rows, rows_at_limit = (max(1, int(count * scale)) for count in (batch.rows, batch.rows_at_limit))
        return EvaluationPlan(parts, held, rows, rows_at_limit, list(dict.fromkeys(notes)))

    def _working_weights(self, config: RunConfig, free: int) -> tuple[str, int]:
        """Return how the weights are held, and the bytes of their gathered, cast or merged copies."""
        skeleton, dtype = self._skeleton, self._skeleton.mixed_dtype
        if not config.fsdp.enabled:
            cast_bytes = size_of((weight for weight in skeleton.weights if dtype not in (None, weight.dtype)), dtype)
            base_dtype = getattr(torch, skeleton.blueprint.settings.dtype)
            merged_bytes = 0
            if dtype in (None, base_dtype):  # Otherwise LoRA is merged into the cast copies.
                layers = mergeable_lora_layers(skeleton.model)
                merged_bytes = sum(layer.base_layer.weight.numel() for layer in layers) * base_dtype.itemsize
            merges = config.reproducible or merged_bytes < free // 2
            return "whole", cast_bytes + (merged_bytes if merges else 0)
        whole = size_of(skeleton.weights, dtype)
        layer = max((size_of(weights, dtype) for weights in skeleton.weights_by_layer.values()), default=0)
        if gathers_weights(config.fsdp.eval_weights, whole, free):
            return "gathered", whole
        # One layer runs while the next arrives, and an all-gather's buffer is copied out into the weights.
        return "sharded", size_of(skeleton.root_weights, dtype) + 3 * layer

    def _why_not_packed(self, work: Work) -> str | None:
        model = self._skeleton.model
        if self._skeleton.blueprint.kind == "classifier":
            return "a classifier"
        if work.longest.image:
            return "images"
        if work.options and work.options.num_beams > 1:
            return "beam search"
        return architectures.why_not_packed(model) or (None if work.options else architectures.why_not_tiled(model))

    def _packed_batch(self, work: Work, workload: Workload, gpus: int, free: int, fixed_total: int | None) -> _Batch:
        budget = Budget(workload.evaluator.batch_size, torch.device("cuda"))
        requests, longest = math.ceil(work.sequences / gpus), len(work.longest.ids)
        rank_tokens = max(longest, math.ceil(work.tokens * (1 - work.shared_fraction) / gpus))
        pass_tokens = max(longest, min(budget.tokens, rank_tokens, budget.rows * longest))
        activations = pass_tokens * self._activation_bytes_per_token
        least = longest * self._activation_bytes_per_token
        vocabulary = len(base_of(self._skeleton.model).get_output_embeddings().weight)
        bytes_per_logit = self._dtype.itemsize + 4 * _FLOAT32_COPIES_OF_LOGITS
        if work.options is None:
            tile_height, tile_width = budget.logits_tile
            logits = min(tile_height, pass_tokens) * min(tile_width, vocabulary) * bytes_per_logit
            cached_tokens = min(rank_tokens, _PASSES_IN_SCORING_CACHE * budget.tokens) + 2 * longest
            cache = cached_tokens * self._cache_bytes_per_token if work.shared_fraction > _MIN_SHARED_FRACTION else 0
            rows = max(1, min(requests, budget.rows, pass_tokens * requests // rank_tokens))
            least_cache = min(cache, 2 * longest * self._cache_bytes_per_token)
            return _Batch(max(activations, logits), cache, rows, rows, least + least_cache)
        size = cache_size(
            free,
            self._cache_bytes_per_token,
            on_gpu=True,
            requests=requests,
            prompt_tokens=longest,
            max_new_tokens=work.options.max_new_tokens,
            batch_size=workload.evaluator.batch_size,
            fixed_total=fixed_total,
        )
        full_row = pages_for(longest + work.options.max_new_tokens, GPU_PAGE_SIZE) * GPU_PAGE_SIZE
        full_row_bytes = full_row * self._cache_bytes_per_token
        logits = size.rows * vocabulary * bytes_per_logit
        cache = max(size.bytes, full_row_bytes)
        return _Batch(max(activations, logits), cache, size.rows, size.rows_at_limit, least + full_row_bytes)

    @property
    def _cache_bytes_per_token(self) -> int:
        if self._dtype not in self._cache_bytes_by_dtype:
            self._skeleton.give_fake_weights(self._skeleton.mixed_dtype)
            model = base_of(self._skeleton.model).eval()
            with torch.no_grad(), MemoryCounter(), packed_attention(model, _CPU) as packed_model:
                self._cache_bytes_by_dtype[self._dtype] = packed_model.measure_cache()
        return self._cache_bytes_by_dtype[self._dtype]

    @functools.cached_property
    def _activation_bytes_per_token(self) -> float:
        step = _StepWithoutAttention(tokens=1024)
        with packed_attention(base_of(self._skeleton.model), _CPU) as packed_model:
            return trace_evaluation(self._skeleton, lambda: packed_model.hidden(step)) / len(step.ids)

    def _padded_batch(self, work: Work, workload: Workload, gpus: int) -> _Batch:
        """Size a batch of the model's own forward pass. An answer counts as if it were read in the same pass."""
        budget = Budget(workload.evaluator.batch_size, torch.device("cuda"))
        options = work.options
        beams = options.num_beams if options else 1
        length = len(work.longest.ids) + (options.max_new_tokens if options else 0)
        max_tokens = TOKEN_FACTOR_WITHOUT_LOGITS * budget.tokens // beams if options else budget.tokens
        if self._skeleton.blueprint.kind == "classifier":
            max_tokens *= 2
        rows = max(1, min(budget.rows, math.ceil(work.sequences / gpus), max_tokens // length))
        key = id(work), length
        if key not in self._pass_bytes:
            self._pass_bytes[key] = self._trace_one_row(work)
        row_bytes = beams * self._pass_bytes[key]
        return _Batch(rows * row_bytes, 0, rows, rows, row_bytes)

    def _trace_one_row(self, work: Work) -> int:
        codec, model, row = self._skeleton.blueprint.codec, self._skeleton.model, work.longest
        if work.options:
            answer = np.zeros(work.options.max_new_tokens, row.ids.dtype)
            ids = np.concatenate([row.ids, answer]) if codec.continues_prompt else row.ids
            row = replace(row, ids=ids, labels=ids if codec.continues_prompt else answer)
        if codec.kind == "classifier":
            inputs = codec.prompt_inputs([row])
        else:
            inputs = codec.scoring_inputs([row])[0] | {"use_cache": bool(work.options)}
        if work.options and "logits_to_keep" in inspect.signature(base_of(model).forward).parameters:
            inputs["logits_to_keep"] = 1
        return trace_evaluation(self._skeleton, lambda: model(**inputs))


class _StepWithoutAttention:
    """A packed pass whose attention allocates only its output, as a fused kernel does."""

    def __init__(self, tokens: int) -> None:
        self.ids = self.positions = torch.zeros(tokens, dtype=torch.long)

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spec: AttentionSpec) -> torch.Tensor:
        return query.new_empty(*query.shape[:2], value.shape[2])
