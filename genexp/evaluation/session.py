"""The evaluation session, which is the one place that runs evaluators.

Training, `mode=eval`, `mode=score`, the `evaluate` command, the Trainer mixin and `genexp.evaluate` all use it. They
differ only in the back end that answers the requests, and in the recorder that takes the results.
"""

import functools
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from genexp.backends.protocol import Backend
from genexp.core import heartbeat, ranks
from genexp.core.randomness import random_state_kept
from genexp.evaluation.base import presentation_of
from genexp.evaluation.capabilities import OwnRowMeans, WritesOwnLog, has
from genexp.evaluation.predict import Predictions, Requests
from genexp.evaluation.rank_errors import attempt
from genexp.evaluation.recorder import Recorder
from genexp.evaluation.result import Result, logged_metrics
from genexp.evaluation.sample import Sample
from genexp.evaluation.score import score, score_all
from genexp.evaluation.selection import Selection
from genexp.evaluation.summarise import Summary, summarise
from genexp.evaluation.task import Task
from genexp.evaluation.unanswered import FAILED
from genexp.evaluation.variations import as_saved

log = logging.getLogger(__name__)

# A reader of the samples file takes these columns for the model's output, so a data column can't have such a name.
_OUTPUT_COLUMNS = ("answer", "reasoning", "reason", "predictions", "predicted_calls", "malformed_call", "score")


class Evaluation(NamedTuple):
    results: dict[str, Result]
    """By the evaluator's name."""
    is_best: bool
    """Whether this step has become the selected one."""


@dataclass
class Session:
    tasks: Sequence[Task]
    backend: Backend | None
    """None where every task's predictions are saved in its data."""
    recorder: Recorder = field(default_factory=Recorder)
    selection: Selection = field(default_factory=Selection)

    def evaluate(
        self,
        step: int,
        names: Collection[str] | None = None,
        *,
        also_if_stopping: Collection[str] = (),
        selected_step: int | None = None,
    ) -> Evaluation:
        """Run the named evaluators, or all, then update the selection and record the results.

        Every rank must call this. If any rank fails, all raise, with the model as it was.
        `also_if_stopping` names more evaluators to run if early stopping makes this the last step.
        `selected_step` is given after training, when the weights are those of that step.
        """
        results = self._run_all(names)
        is_best = selected_step is None and self.selection.update(step, logged_metrics(results))
        if self.selection.is_out_of_patience:
            results |= self._run_all([name for name in also_if_stopping if name not in results])
        if results:
            self.recorder.record(step, results, selected_step)
        return Evaluation(results, is_best)

    def _run_all(self, names: Collection[str] | None) -> dict[str, Result]:
        results = {}
        answered: list[tuple[Task, Predictions]] = []
        for task in self.tasks:
            if names is None or task.name in names:
                results[task.name] = self._run(task, answered)
        return results

    def _predict(self, task: Task, answered: list[tuple[Task, Predictions]]) -> Predictions:
        """Equal requests are answered once. `answered` holds this evaluation's predictions that a later task needs."""
        for earlier_task, predictions in answered:
            if _ask_the_same(task, earlier_task):
                return predictions._replace(path=f"the generations of eval.{earlier_task.name}")
        predictions = task.predictor.predict(self.backend, self.recorder)
        if any(other is not task and _ask_the_same(task, other) for other in self.tasks):
            answered.append((task, predictions))
        return predictions

    def _run(self, task: Task, answered: list[tuple[Task, Predictions]]) -> Result:
        start = time.perf_counter()
        with random_state_kept(), heartbeat.timed():
            predictions = self._predict(task, answered)
            # Trainer's autocast is for the model. An evaluator's own arithmetic must give the same in every mode.
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                samples = self._score(task, predictions.by_example)
                summary = self._summarise(task, samples)

        seconds, code_paths = zip(*ranks.all_gather((time.perf_counter() - start, predictions.path)), strict=True)
        code_path = max(code_paths, key=len)  # it is told in words, and a rank that had no rows has less to tell
        log.info("eval.%s ran with %s", task.name, code_path)
        added_metrics = task.counts | {"seconds": max(seconds)}
        for name in (*summary.declared, *summary.metrics.keys() & {FAILED}):  # These keep the summary's value.
            added_metrics.pop(name, None)
        return Result(
            metrics=summary.metrics | added_metrics,
            samples=samples,
            tables=summary.tables,
            path=code_path,
            declared=summary.declared,
            saved_variation=as_saved(summary.variations, with_means=has(task.evaluator, OwnRowMeans)),
            no_interval=summary.no_interval,
            presentation=presentation_of(task.evaluator),
            write_log=_log_writer(task, predictions.by_example),
        )

    def _score(self, task: Task, predictions: Mapping[int, Any]) -> list[Sample]:
        """Score this rank's predictions. Returns every rank's samples on rank 0, in order, and none elsewhere."""
        own_samples = attempt(lambda: self._score_own(task, predictions), self.recorder.failed)
        samples_by_rank = ranks.gather_on_first(own_samples.value_if_no_rank_failed())
        return sorted((sample for samples in samples_by_rank for sample in samples), key=lambda sample: sample.index)

    def _score_own(self, task: Task, predictions: Mapping[int, Any]) -> list[Sample]:
        pairs = [(task.examples[index], prediction) for index, prediction in predictions.items()]
        with self.recorder.progress(f"{task.name}, scoring", len(pairs)) as advance:
            samples = list(score_all(task.evaluator, pairs, advance))
        for index, sample in zip(predictions, samples, strict=True):
            if task.within_groups:
                # A score such as CIDEr depends on the corpus, so a group's metric needs the row scored with its group
                # alone. To keep the file small, the sample holds only the fields that then differ.
                in_group = score(task.evaluator, task.within_groups[index], predictions[index])
                differing = [name for name in task.evaluator.reduce if in_group[name] != sample[name]]
                sample["within_group"] = {name: in_group[name] for name in differing}
            for name, value in task.source_columns(index).items():
                is_taken = name in _OUTPUT_COLUMNS or sample.get(name, value) != value
                sample[f"source_{name}" if is_taken else name] = value
        return samples

    def _summarise(self, task: Task, samples: list[Sample]) -> Summary:
        """Rank 0 summarises the samples, and every rank gets its summary."""

        def on_first_rank() -> Summary:
            if ranks.rank() > 0:
                return Summary()
            return summarise(task.evaluator, samples, bool(task.groups))

        summary = attempt(on_first_rank, self.recorder.failed).value_if_no_rank_failed()
        shared = ranks.from_first(replace(summary, variations={}))  # those are large, and only rank 0 saves them
        return summary if ranks.rank() == 0 else shared


def _log_writer(task: Task, predictions: Mapping[int, Any]) -> Callable[[Path], None] | None:
    """Every rank must call this. Rank 0 gets a function that saves the evaluator's own log, if it has one."""
    evaluator = task.evaluator
    if not has(evaluator, WritesOwnLog):
        return None
    records: dict[int, Any] = {}
    own_records = {index: evaluator.log_record(prediction) for index, prediction in predictions.items()}
    for of_rank in ranks.gather_on_first(own_records):
        records |= of_rank
    return functools.partial(evaluator.write_log, [records[index] for index in sorted(records)]) if records else None


def _ask_the_same(task: Task, other: Task) -> bool:
    return isinstance(task.predictor, Requests) and task.predictor.asks_the_same_as(other.predictor)
