"""The back end for a model in this process, whole or sharded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Literal

import torch

from genexp.backends.batching import Budget
from genexp.backends.handle import ModelHandle
from genexp.codecs.codec import Codec
from genexp.core.requests import EvalWeights
from genexp.core.wrappers import unwrap
from genexp.models import onednn
from genexp.models.gathering import compute_device, hold_weights, layers_gathered_in_turn
from genexp.models.memory import return_freed_memory
from genexp.models.working_weights import WorkingWeights


@dataclass
class LocalBackend:
    model: torch.nn.Module
    codec: Codec
    weights: EvalWeights = "auto"
    seed: int = 0
    precision: torch.dtype | None = None
    """What to compute in. By default autocast's type where that is on, and otherwise the weights' own."""
    reproducible: bool = False
    budgets: dict[str, Budget] = field(default_factory=dict)
    """A budget per evaluator, so that one that ran out of memory keeps its smaller batches."""

    @contextmanager
    def serve(
        self, name: str, batch_size: int | Literal["auto"], advance: Callable[[float], None]
    ) -> Iterator[ModelHandle]:
        """Yield a handle to the model in eval mode, with its weights gathered, cast and merged. Undo that
        afterwards.
        """
        model = unwrap(self.model)
        device = compute_device(model)
        budget = self.budgets.setdefault(name, Budget(batch_size, device, self.reproducible))
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        working = WorkingWeights(model, self.precision or autocast, always_merge=self.reproducible)
        with (
            _in_eval_mode(model),
            torch.no_grad(),
            # This is for an evaluator that calls the module itself. Trainer's own evaluation does the same.
            torch.autocast(device.type, self.precision) if self.precision else nullcontext(),
            hold_weights(model, self.weights, working.dtype) as held,
            # This comes first, because a merged LoRA layer takes over the `forward` that its base layer has then.
            onednn.linear_layers(model, device, working.dtype) as library,
            working.in_place(layers_gathered_in_turn(model) if held == "sharded" else []),
        ):
            yield ModelHandle(
                module=model,
                codec=self.codec,
                device=device,
                budget=budget,
                seed=self.seed,
                advance=advance,
                paths=[f"{held} weights", *library],
                weights_stay=held != "sharded",
            )
        return_freed_memory()


@contextmanager
def _in_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        model.train(modes[model])  # transformers swaps kernels here, and those for inference have no gradients
        for module, training in modes.items():
            module.training = training
