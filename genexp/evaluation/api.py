"""Evaluating a model from plain Python."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from genexp.backends.local import LocalBackend
from genexp.codecs.kinds import codec_for
from genexp.core.requests import EvalWeights
from genexp.core.settings import convert
from genexp.evaluation.base import Evaluator
from genexp.evaluation.registry import build_evaluators
from genexp.evaluation.result import Result, logged_metrics
from genexp.evaluation.session import Session
from genexp.evaluation.task_setup import make_tasks

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from genexp.codecs.codec import Processor

Evaluators = Mapping[str, Evaluator | Mapping[str, Any]]


def evaluate(
    model: PreTrainedModel | None,
    tokenizer: Processor | None,
    evaluators: Evaluators,
    *,
    eval_weights: EvalWeights = "auto",
    seed: int = 0,
    reproducible: bool = False,
) -> dict[str, float]:
    """Score a model, and return its metrics as `eval/<instance>/<metric>`.

    In a distributed job every rank calls this, and every rank gets the same result. `tokenizer` is the processor of
    a vision-language model. With `model=None`, predictions are read from the data.
    """
    return logged_metrics(results_of(model, tokenizer, evaluators, eval_weights, seed, reproducible))


def results_of(
    model: PreTrainedModel | None,
    tokenizer: Processor | None,
    evaluators: Evaluators,
    weights: EvalWeights = "auto",
    seed: int = 0,
    reproducible: bool = False,
) -> dict[str, Result]:
    """Like `evaluate`, but return each evaluator's whole result, with its samples and tables."""
    weights = convert(weights, EvalWeights, "eval_weights")
    backend = None
    if model is not None:
        backend = LocalBackend(model, codec_for(model, tokenizer), weights, seed, reproducible=reproducible)
    tasks = make_tasks(build_evaluators(evaluators), backend.codec if backend else None)
    return Session(tasks, backend).evaluate(step=0).results
