"""Score real generations while training with the Hugging Face Trainer and FSDP.

The names below are the whole public API. They load on first use, so the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from genexp import compat
from genexp.core.version import __version__ as __version__

if TYPE_CHECKING:
    from genexp.core.errors import GenexpError
    from genexp.core.requests import Generation
    from genexp.data.example import Example
    from genexp.evaluation.api import evaluate
    from genexp.evaluation.base import Evaluator, GenerationEvaluator, Table
    from genexp.evaluation.check import check_evaluator
    from genexp.evaluation.metric import Metric
    from genexp.evaluation.partitions import balanced, contiguous, strided
    from genexp.evaluation.presentation import Presentation
    from genexp.evaluation.reductions import Count, Gather, Sum
    from genexp.rewards.script import reward
    from genexp.training.mixin import EvaluatorsMixin, Trainer

compat.keep_old_module_paths()

__all__ = [
    "Count",
    "Evaluator",
    "EvaluatorsMixin",
    "Example",
    "Gather",
    "Generation",
    "GenerationEvaluator",
    "GenexpError",
    "Metric",
    "Presentation",
    "Sum",
    "Table",
    "Trainer",
    "balanced",
    "check_evaluator",
    "contiguous",
    "evaluate",
    "reward",
    "strided",
]

_MODULES = {
    "core.errors": ("GenexpError",),
    "core.requests": ("Generation",),
    "data.example": ("Example",),
    "evaluation.api": ("evaluate",),
    "evaluation.base": ("Evaluator", "GenerationEvaluator", "Table"),
    "evaluation.metric": ("Metric",),
    "evaluation.check": ("check_evaluator",),
    "evaluation.presentation": ("Presentation",),
    "evaluation.reductions": ("Count", "Gather", "Sum"),
    "evaluation.partitions": ("balanced", "contiguous", "strided"),
    "rewards.script": ("reward",),
    "training.mixin": ("EvaluatorsMixin", "Trainer"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"genexp.{module}"), name)
    raise AttributeError(f"module 'genexp' has no attribute {name!r}")
