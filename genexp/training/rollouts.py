"""Letting TRL generate its rollouts from a sharded model, with each rank at its own pace.

Under FSDP's own hooks, every token would gather all the weights again, and a rank that called `generate` once more than
another, as after a tool call, would hang. So the weights are held as they are for an evaluation.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
import transformers

from genexp.core.randomness import random_state_kept
from genexp.core.requests import EvalWeights
from genexp.core.wrappers import base_of, replaced, unwrap
from genexp.models.gathering import compute_device, hold_weights
from genexp.models.lockstep import fsdp_units, reshard

if TYPE_CHECKING:
    _Base = transformers.Trainer
else:
    _Base = object


class ShardedRollouts(_Base):  # type: ignore[misc,valid-type]
    """Put this before a Trainer class. Only those of TRL that generate call its methods, which are private to TRL."""

    _rollout_weights: EvalWeights = "auto"
    _holds_weights = False
    _has_started_fsdp = False

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        with self._weights_held():
            return super()._generate_single_turn(*args, **kwargs)

    def _tool_call_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._weights_held():
            return super()._tool_call_loop(*args, **kwargs)

    @contextmanager
    def _weights_held(self) -> Iterator[None]:
        """All ranks must enter and leave this together, unless they are inside it already."""
        model = unwrap(self.model)
        if not self._has_started_fsdp:
            _start_fsdp(model)
            self._has_started_fsdp = True
        # vLLM generates from a copy of its own, which TRL fills from the shards.
        if self._holds_weights or self.use_vllm or not fsdp_units(model):
            yield
            return
        base = base_of(model)
        with (
            hold_weights(model, self._rollout_weights),
            replaced(self, _holds_weights=True),
            replaced(base, generate=functools.partial(base.generate, synced_gpus=False)),
        ):
            yield


def _start_fsdp(model: torch.nn.Module) -> None:
    """Run a sharded model with an adapter on one token. Every rank must call this.

    FSDP notes the gradients' type in its first forward pass, from the weights that need gradients then. That pass
    could be TRL's for the reference, with the adapter off, and the first backward pass in mixed precision would fail.
    """
    if not fsdp_units(model) or base_of(model) is model:
        return
    with torch.no_grad(), random_state_kept():
        model(input_ids=torch.zeros((1, 1), dtype=torch.long, device=compute_device(model)), use_cache=False)
    reshard(model)
