"""Making `TrainingArguments(fsdp=True)` shard on CPU ranks too, in a user's own Trainer script.

accelerate selects FSDP for accelerators only, and silently runs DDP on CPUs. FSDP2 itself works there, so this sets
the state that accelerate would have set. These attributes are not public, and
tests/training/test_python_api.py guards them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin, parse_flag_from_env
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from transformers import TrainerCallback

from genexp.core.errors import GenexpError

if TYPE_CHECKING:
    from transformers import Trainer, TrainingArguments

_FSDP_CLASSES = (FSDPModule, FullyShardedDataParallel)


class _FsdpState(AcceleratorState):
    """The type is a property, because every new `AcceleratorState()` resets the attribute that all of them share.

    TRL's GRPOTrainer makes one when it seeds the ranks.
    """

    @property
    def distributed_type(self) -> DistributedType:
        return DistributedType.FSDP


def enable_fsdp_on_cpu(trainer: Trainer) -> None:
    state = trainer.accelerator.state
    if trainer.args.fsdp_plugin_args is None or state.distributed_type != DistributedType.MULTI_CPU:
        return
    state.__class__ = _FsdpState
    state.fsdp_plugin = FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args)
    if state.mixed_precision != "no":
        state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
    trainer.is_fsdp_enabled = True


class RequireSharding(TrainerCallback):
    """Stops a script that asked for FSDP before its first step, if the model was not sharded after all."""

    def on_train_begin(self, args: TrainingArguments, *_: Any, model: Any = None, **__: Any) -> None:
        # `accelerate launch` asks through the variable. XLA has an FSDP of its own, which isn't checked.
        was_asked = args.fsdp or parse_flag_from_env("ACCELERATE_USE_FSDP")
        if not was_asked or (args.fsdp_config or {}).get("xla"):
            return
        if not any(isinstance(module, _FSDP_CLASSES) for module in model.modules()):
            raise GenexpError("FSDP was asked for, and accelerate did not shard the model. On CPUs, set `fsdp=True`.")
