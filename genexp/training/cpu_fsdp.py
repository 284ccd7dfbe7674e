"""Making `TrainingArguments(fsdp=True)` shard on CPU ranks too, in a user's own Trainer script.

accelerate selects FSDP for accelerators only, and silently runs DDP on CPUs. FSDP2 itself works there, so this sets
the state that accelerate would have set. These attributes are not public, and
tests/training/test_python_api.py guards them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin

if TYPE_CHECKING:
    from transformers import Trainer


def enable_fsdp_on_cpu(trainer: Trainer) -> None:
    state = trainer.accelerator.state
    if trainer.args.fsdp_plugin_args is None or state.distributed_type != DistributedType.MULTI_CPU:
        return
    state.distributed_type = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args)
    if state.mixed_precision != "no":
        state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
    trainer.is_fsdp_enabled = True
