"""`evaluate`, on a rank: load the model once, then each checkpoint's weights in turn."""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
import transformers

from genexp.app.later_job import Request, added_evaluators, evaluators_to_run
from genexp.app.model_setup import blueprint_of, load_backend
from genexp.app.watchdog import Watchdog
from genexp.backends.local import LocalBackend
from genexp.codecs.codec import Codec
from genexp.core import ranks
from genexp.core.errors import GenexpError, SettingError
from genexp.data.overlap import seen_in
from genexp.evaluation.engine import Result, run_task
from genexp.evaluation.task import Task, make_tasks
from genexp.models.checkpoint import Checkpoint, open_checkpoint
from genexp.models.saved_weights import load_weights
from genexp.reporting.report import write_run_report
from genexp.reporting.summary import summarise
from genexp.runs import checkpoints, concerns
from genexp.runs.config import RunConfig
from genexp.runs.folder import SET_ASIDE, evaluated_in
from genexp.runs.later import LaterRecord, all_events, whole_manifest
from genexp.tracking import console
from genexp.tracking.recorder import Recorder
from genexp.training.sequences import training_key_file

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
        self._evaluators = evaluators_to_run(self._run, config)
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
            self._warn_of_gaps()
            self._recorder.abort(0)

    def _warn_of_gaps(self) -> None:
        summary = summarise(self._run)
        for name, evaluator in self._evaluators.items():
            if evaluator.every == "end" and not self._run.sample_steps(name):
                log.warning("eval.%s has `every: end`, so it waits for the finished run's selected checkpoint.", name)
            if steps := [each["step"] for each in summary.events if _is_lost(each, f"eval/{name}/")]:
                advice = f"To ask again, add it under another name: 'eval.again=${{eval.{name}}}'"
                log.warning("The judge of eval.%s failed at steps %s of the run. %s", name, steps, advice)

    def _lacking(self, steps: set[int]) -> dict[int, list[str]]:
        done, results = evaluated_in(all_events(self._run)), self._run.results()
        selected = results and (results["best"] or results)["step"]
        return {
            step: [
                name
                for name, each in self._evaluators.items()
                if (name, step) not in done and (each.every != "end" or step == selected)
            ]
            for step in steps
        }

    def _work(self, request: Request) -> Iterator[tuple[int, Checkpoint | None, list[str]]]:
        """Each step, its checkpoint (for step 0, any), and the evaluators that it lacks."""
        tried: set[tuple[int, object]] = set()
        waiting: dict[int, object] = {}
        while True:
            is_live = request.watch and self._run.is_locked()
            found = {each.step: each for each in checkpoints.complete_checkpoints(self._run.path)}
            for step in sorted(waiting.keys() - found.keys() - {0}):
                log.warning("The checkpoint of step %d was removed before it could be scored.", step)
            lacking = self._lacking(wanted := self._wanted(request, found, is_live))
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
        lacking = {} if request.watch else self._lacking(numbers - found.keys() - {0})
        if gone := list(filter(lacking.get, lacking)):
            raise SettingError("--steps", f"there is no checkpoint of step {min(gone)}, only of {sorted(found)}")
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
        seen = ranks.from_first(self._seen(blueprint.codec) if ranks.rank() == 0 else {})
        self._tasks = [task.having_seen(seen[task.name]) if seen.get(task.name) else task for task in self._tasks]
        if ranks.rank() == 0:
            self._recorder.start(self._saved_values)
        return load_backend(self._config, blueprint, self._device)

    def _seen(self, codec: Codec) -> dict[str, frozenset[int]]:
        """Rows that were scored before keep their marks. For a new evaluator, the training data is read again."""
        seen = {}
        for task in self._tasks:
            for step in self._run.sample_steps(task.name)[:1]:
                rows = self._run.samples(task.name, step)
                seen[task.name] = frozenset(row["index"] for row in rows if row.get("seen_in_training"))
        if new := [task for task in self._tasks if task.name not in seen]:
            try:
                with training_key_file(self._config.data, codec) as keys:
                    seen |= {task.name: seen_in([keys], task.examples) for task in new}
            except GenexpError as error:
                log.warning("The new evaluators are not checked for overlap with the training data: %s", error)
        for task in new:
            counts = {"seen_in_training": len(seen.get(task.name, ())), "n": len(task.examples)}
            for concern in concerns.about_overlap(task.name, counts):
                log.warning("%s", concern)
        return seen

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
            if results := {name: each for name, each in results.items() if not _is_lost(each.metrics)}:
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


def _is_lost(metrics: Mapping[str, float], prefix: str = "") -> bool:
    return concerns.lacks_verdicts(metrics, prefix) and math.isnan(metrics.get(f"{prefix}score", 0))
