"""Evaluating a model from plain Python."""

from collections.abc import Mapping
from typing import Any

from genexp.evaluation.base import Evaluator
from genexp.evaluation.engine import Engine, Result
from genexp.evaluation.registry import build_evaluators
from genexp.evaluation.task import Task
from genexp.inference.kinds import codec_for
from genexp.inference.types import EvalWeights
from genexp.settings import convert

Evaluators = Mapping[str, Evaluator | Mapping[str, Any]]


def evaluate(
    model: Any, tokenizer: Any, evaluators: Evaluators, *, eval_weights: EvalWeights = "auto", seed: int = 0
) -> dict[str, float]:
    """Score a model, and return its metrics as `eval/<instance>/<metric>`.

    In a distributed job every rank calls this, and every rank gets the same result. `tokenizer` is the processor of
    a vision-language model. With `model=None`, predictions are read from the data.
    """
    engine = Engine(weights=convert(eval_weights, EvalWeights, "eval_weights"), seed=seed)
    tasks = make_tasks(model, tokenizer, evaluators)
    return logged_metrics({task.name: engine.run(task, model) for task in tasks})


def make_tasks(model: Any, tokenizer: Any, evaluators: Evaluators) -> list[Task]:
    codec = None if model is None else codec_for(model, tokenizer)
    return [Task(name, evaluator, codec) for name, evaluator in build_evaluators(evaluators).items()]


def logged_metrics(results: Mapping[str, Result], prefix: str = "eval/") -> dict[str, float]:
    return {
        f"{prefix}{name}/{metric}": value
        for name, result in results.items()
        for metric, value in result.metrics.items()
    }
