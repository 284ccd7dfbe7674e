"""Running one evaluator across the ranks: shard, predict, score, reduce."""

import logging
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from genexp import heartbeat, ranks
from genexp.data.example import Example
from genexp.errors import GenexpError, describe
from genexp.evaluation.base import Evaluator, Table
from genexp.evaluation.shards import check_partition
from genexp.evaluation.statistics import metrics_of, uncertainty
from genexp.evaluation.task import Task
from genexp.inference.batching import Budget
from genexp.inference.handle import ModelHandle
from genexp.inference.kinds import unwrap
from genexp.inference.memory import return_freed_memory
from genexp.inference.onednn import faster_products
from genexp.inference.types import EvalWeights
from genexp.inference.weights import compute_device, hold_weights

log = logging.getLogger(__name__)

T = TypeVar("T")
Row = dict[str, Any]


@dataclass(frozen=True)
class Result:
    """The same on every rank, except that only rank 0 holds the samples."""

    metrics: dict[str, float]
    samples: list[Row]
    tables: dict[str, Table]
    path: str
    """How the weights were held and which code path ran."""


class Observer:
    """Told how an evaluation is going."""

    @contextmanager
    def progress(self, name: str, total: int) -> Iterator[Callable[[float], None]]:
        yield lambda _: None

    def failed(self, error: Exception) -> None:
        """Called at once on the rank that failed, while the others may still be working."""


class OtherRankError(GenexpError):
    """An evaluation failed on another rank."""


@dataclass(frozen=True, kw_only=True)
class Engine:
    weights: EvalWeights = "auto"
    seed: int = 0
    observer: Observer = Observer()  # noqa: RUF009

    def run(self, task: Task, model: Any) -> Result:
        """Every rank must call this. If any rank fails, all raise, with the model as it was."""
        start = time.perf_counter()
        evaluator = task.evaluator
        with _random_state_kept(), heartbeat.timed():
            shards = evaluator.shard(task.costs, ranks.world_size())
            check_partition(shards, len(task.units), ranks.world_size())
            outputs, path = self._predict(task, unwrap(model), shards[ranks.rank()])
            mine = _whole_examples(task, shards, outputs)
            rows = self._together(lambda: [_score(task, index, parts) for index, parts in mine.items()])
            partials = self._together(
                lambda: {
                    field: reduction.partial([(row["index"], row[field]) for row in rows])
                    for field, reduction in evaluator.reduce.items()
                }
            )
            shares = ranks.gather_on_first((partials, rows, path))
            summary = self._together(lambda: _summarise(task, shares) if shares else None)
        metrics, tables, path = ranks.from_first(summary and (summary.metrics, summary.tables, summary.path))  # type: ignore[misc]
        seconds = max(ranks.all_gather(time.perf_counter() - start))
        log.info("eval.%s ran with %s", task.name, path)
        return Result(metrics | {"seconds": seconds}, summary.samples if summary else [], tables, path)

    def _predict(self, task: Task, model: Any, positions: Sequence[int]) -> tuple[dict[int, Any], str]:
        requests = [task.units[position].request for position in positions]
        if task.codec is None:
            return dict(zip(positions, requests, strict=True)), "saved predictions"
        codec, device = task.codec, compute_device(model)
        budget = task.budget = task.budget or Budget(task.evaluator.batch_size, device)

        def predict(held: str) -> tuple[dict[int, Any], str]:
            with ExitStack() as stack:
                advance = stack.enter_context(self.observer.progress(task.name, len(requests)))
                onednn = held != "sharded" and stack.enter_context(faster_products(model, device))
                handle = ModelHandle(
                    module=model, codec=codec, device=device, budget=budget, seed=self.seed, advance=advance
                )
                outputs = task.evaluator.predict(handle, requests) if requests else []
            if len(outputs) != len(requests):
                raise GenexpError(f"`predict` gave {len(outputs)} outputs for {len(requests)} requests")
            path = ", ".join([f"{held} weights", *dict.fromkeys(handle.paths), *(["oneDNN"] if onednn else [])])
            return dict(zip(positions, outputs, strict=True)), path

        # A rank that failed still has to leave `hold_weights` normally, to serve the others their blocks.
        with _in_eval_mode(model), torch.no_grad(), hold_weights(model, self.weights) as held:
            outcome = self._attempt(lambda: predict(held))
        return_freed_memory()
        return _agree(*outcome)

    def _together(self, work: Callable[[], T]) -> T:
        return _agree(*self._attempt(work))

    def _attempt(self, work: Callable[[], Any]) -> tuple[Any, Exception | None]:
        try:
            return work(), None
        except Exception as error:
            self.observer.failed(error)
            return None, error


def _agree(value: Any, error: Exception | None) -> Any:
    """Return the value, unless any rank has an error."""
    try:
        messages = ranks.all_gather(error and describe(error))
    finally:
        if error:
            raise error
    for rank, message in enumerate(messages):
        if message:
            raise OtherRankError(f"rank {rank} failed: {message}")
    return value


def _whole_examples(task: Task, shards: Sequence[Sequence[int]], outputs: dict[int, Any]) -> dict[int, list[Any]]:
    """The outputs of the examples this rank scores. One spread over ranks goes to the first of them."""
    holders = defaultdict(set)
    for rank, shard in enumerate(shards):
        for position in shard:
            holders[task.units[position].example].add(rank)
    if any(len(each) > 1 for each in holders.values()):
        spread = {
            position: each for position, each in outputs.items() if len(holders[task.units[position].example]) > 1
        }
        outputs = outputs | {position: each for share in ranks.all_gather(spread) for position, each in share.items()}
    mine, own_rank = defaultdict(list), ranks.rank()
    for position in sorted(outputs):
        index = task.units[position].example
        if min(holders[index]) == own_rank:
            mine[index].append(outputs[position])
    return mine


def _score(task: Task, index: int, outputs: list[Any]) -> Row:
    evaluator, example = task.evaluator, task.examples[index]
    prediction = evaluator.join(outputs) if task.codec else outputs[0]
    scores = dict(evaluator.score(example, prediction))
    for field, reduction in evaluator.reduce.items():
        if field not in scores:
            raise GenexpError(f"{type(evaluator).__name__} reduces {field!r}, and its `score` gave only {list(scores)}")
        scores[field] = reduction.plain(scores[field])
    heartbeat.beat()
    return {"index": index, **_shown(evaluator, example, prediction), **scores}


def _shown(evaluator: Evaluator, example: Example, prediction: Any) -> Row:
    prompt = example.prompt or example.text
    if example.messages:
        prompt = "\n\n".join(f"{message['role']}: {message['content']}" for message in example.messages)
    image = {"image": str(example.image)} if example.image else {}
    row = {"prompt": prompt, **image, "prediction": None, "references": list(example.references)}
    return row | dict(evaluator.show(example, prediction))


def _summarise(task: Task, shares: Sequence[tuple[dict[str, Any], list[Row], str]]) -> Result:
    evaluator = task.evaluator
    samples = sorted((row for _, rows, _ in shares for row in rows), key=lambda row: row["index"])
    totals = {field: each.merge([share[0][field] for share in shares]) for field, each in evaluator.reduce.items()}
    totals["n"] = len(samples)
    metrics = metrics_of(evaluator, totals) | uncertainty(evaluator, samples)
    metrics |= {"n": len(samples), "too_long": task.too_long}
    return Result(metrics, samples, dict(evaluator.tables(totals)), max((path for _, _, path in shares), key=len))


@contextmanager
def _in_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def _random_state_kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
