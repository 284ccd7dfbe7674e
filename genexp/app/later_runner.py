"""`evaluate`, on a rank: load the model once, then each checkpoint's weights in turn."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
import transformers

from genexp.app.later_job import Request, added_evaluators
from genexp.app.model_setup import blueprint_of, load_backend
from genexp.app.watchdog import Watchdog
from genexp.backends.local import LocalBackend
from genexp.core import ranks
from genexp.core.errors import GenexpError, SettingError
from genexp.evaluation.engine import Result, run_task
from genexp.evaluation.task import Task, make_tasks
from genexp.models.checkpoint import Checkpoint, open_checkpoint
from genexp.models.saved_weights import load_weights
from genexp.reporting.report import write_run_report
from genexp.reporting.summary import summarise
from genexp.runs import checkpoints
from genexp.runs.config import RunConfig
from genexp.runs.folder import SET_ASIDE, evaluated_in
from genexp.runs.later import LaterRecord, all_events, whole_manifest
from genexp.tracking import console
from genexp.tracking.recorder import Recorder

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 1


class LaterRunner:
    def __init__(
        self,
        config: RunConfig,
        saved_values: dict[str, Any],
        record: LaterRecord,
        device: torch.device,
        watchdog: Watchdog,
    ) -> None:
        self._config, self._saved_values, self._record, self._device = config, saved_values, record, device
        self._run, self._recorder = record.run, Recorder(config, record, device, watchdog.fail)
        watchdog.before_exit.append(self._recorder.abort)
        self._evaluators = {name: each for name, each in config.evaluators.items() if each.every != "end"}
        self._backend: LocalBackend | None = None
        self._tasks: list[Task] = []

    def run(self, request: Request) -> None:
        transformers.utils.logging.disable_progress_bar()
        work, count = self._work(request) if ranks.rank() == 0 else iter(()), 0
        while todo := ranks.from_first(next(work, None)):
            self._score(*todo)
            count += 1
            if request.watch and ranks.rank() == 0:
                write_run_report(self._run)
        if not count:
            console.say("Every step that was asked for has its scores already.")
        if ranks.rank() == 0:
            self._recorder.abort(0)

    def _work(self, request: Request) -> Iterator[tuple[int, Checkpoint | None, list[str]]]:
        """Each step, its checkpoint (for step 0, any), and the evaluators that it lacks."""
        tried: set[tuple[int, object]] = set()
        waiting: dict[int, object] = {}
        while True:
            is_live = request.watch and self._run.is_locked()
            found = {each.step: each for each in checkpoints.complete_checkpoints(self._run.path)}
            for step in sorted(waiting.keys() - found.keys() - {0}):
                log.warning("The checkpoint of step %d was removed before it could be scored.", step)
            wanted, done = self._wanted(request, found, is_live), evaluated_in(all_events(self._run))
            lacking = {step: [name for name in self._evaluators if (name, step) not in done] for step in wanted}
            identities = {step: found[step].info.get("digest") if step in found else None for step in wanted}
            waiting = {step: each for step, each in identities.items() if lacking[step] and (step, each) not in tried}
            if waiting:
                step = min(waiting)
                tried.add((step, waiting.pop(step)))
                yield step, found.get(step) or next(iter(found.values()), None), lacking[step]
            elif is_live:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
            else:
                return

    def _wanted(self, request: Request, found: dict[int, Checkpoint], is_live: bool) -> set[int]:
        numbers = {int(each) for each in request.steps if each.isdecimal()}
        done = evaluated_in(all_events(self._run))
        for step in sorted(numbers - found.keys() - {0}) if not request.watch else ():
            if any((name, step) not in done for name in self._evaluators):
                raise SettingError("--steps", f"there is no checkpoint of step {step}, only of {sorted(found)}")
        named = {"all": set(found), "last": set(sorted(found)[-1:])}
        best = {summarise(self._run).best_step} if "best" in request.steps else set()
        wanted = numbers.union(best, *(named.get(each, ()) for each in request.steps))
        return {step for step in wanted if step in found or (step == 0 and (found or not is_live))}

    def _score(self, step: int, checkpoint: Checkpoint | None, names: list[str]) -> None:
        rewinds = self._rewinds()
        backend = self._backend = self._backend or self._load(checkpoint)
        if checkpoint and checkpoint.step == step and not self._took_weights(backend, checkpoint):
            return
        results = {task.name: run_task(task, backend, self._recorder) for task in self._tasks if task.name in names}
        if ranks.rank() == 0:
            self._commit(step, checkpoint, results, rewinds)

    def _load(self, checkpoint: Checkpoint | None) -> LocalBackend:
        """The run's initial weights, as a resume loads them. They can't be rotated away, and they are step 0's."""
        blueprint = blueprint_of(self._config.model, self._run, checkpoint)
        self._tasks = make_tasks(self._evaluators, blueprint.codec)
        fingerprints = {f"eval.{task.name}.data": task.fingerprint for task in self._tasks}
        known = whole_manifest(self._run)["fingerprints"]
        for key in fingerprints.keys() & known.keys():
            if known[key] != fingerprints[key]:
                raise SettingError(key, "has changed since it was scored. Add an evaluator under another name")
        self._tasks = list(map(self._with_overlap, self._tasks))
        if ranks.rank() == 0:
            self._recorder.start(self._saved_values)
        return load_backend(self._config, blueprint, self._device)

    def _with_overlap(self, task: Task) -> Task:
        """The run's own evaluators keep the marks that it gave their rows."""
        steps = self._run.sample_steps(task.name) if task.name in self._run.manifest()["evaluators"] else []
        rows = self._run.samples(task.name, steps[0]) if steps else []
        seen = frozenset(row["index"] for row in rows if row.get("seen_in_training"))
        return task.having_seen(seen) if seen else task

    def _took_weights(self, backend: LocalBackend, checkpoint: Checkpoint) -> bool:
        problem = None
        try:
            open_checkpoint(checkpoint.path)
        except GenexpError as error:
            problem = str(error)
        if not any(problems := ranks.all_gather(problem)):
            try:
                load_weights(backend.model, checkpoint.path)
            except (GenexpError, OSError) as error:
                problem = str(error)
            problems = ranks.all_gather(problem)
        for problem in list(filter(None, problems))[:1]:
            log.warning(
                "Step %d is not scored, since its checkpoint was removed or is damaged: %s", checkpoint.step, problem
            )
        return not any(problems)

    def _commit(self, step: int, checkpoint: Checkpoint | None, results: dict[str, Result], rewinds: int) -> None:
        with self._record.writing():
            still_there = False
            with suppress(GenexpError):
                still_there = checkpoint is not None and open_checkpoint(checkpoint.path, contents=False) == checkpoint
            if step and rewinds != self._rewinds() and not still_there:
                log.warning("Step %d is not recorded, since a resume may be doing it again.", step)
                return
            done = evaluated_in(all_events(self._run))  # the run may have caught up meanwhile
            results = {name: each for name, each in results.items() if (name, step) not in done}
            # A step that a judge failed on stays open, for the next `evaluate`.
            if results := {name: each for name, each in results.items() if not _is_lost(each)}:
                self._remember([task for task in self._tasks if task.name in results])
                self._recorder.record(step, results)

    def _remember(self, tasks: list[Task]) -> None:
        """Only once they have a score, so that an evaluator that was set up wrongly can be corrected."""
        added, record = added_evaluators(self._record, self._saved_values), self._record
        record.update_manifest(
            configs=record.known("configs") | {task.name: added[task.name] for task in tasks if task.name in added},
            fingerprints=record.known("fingerprints") | {f"eval.{task.name}.data": task.fingerprint for task in tasks},
        )

    def _rewinds(self) -> int:
        return len(list((self._run / SET_ASIDE).glob("*")))


def _is_lost(result: Result) -> bool:
    return bool(result.metrics.get("failed")) and math.isnan(result.metrics.get("score", 0))
