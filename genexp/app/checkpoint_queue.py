"""Which steps of a run the `evaluate` command still has to score. With `--watch`, it waits for new checkpoints."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from genexp.app.evaluate_command import Request
from genexp.core.errors import SettingError
from genexp.evaluation.base import Evaluator
from genexp.models.checkpoint import Checkpoint
from genexp.reporting.summary import summarise
from genexp.runs import checkpoints
from genexp.runs.added_scores import fully_scored
from genexp.runs.folder import RunFolder

log = logging.getLogger(__name__)

_POLL_SECONDS = 1


class StepToScore(NamedTuple):
    step: int
    checkpoint: Checkpoint | None
    """The step's own. Step 0 needs none, and gets any that the run has, for the model's shapes."""
    evaluators: list[str]
    """Those that have no score at this step yet."""


class CheckpointQueue:
    """Iterating gives the earliest step that lacks a score, until there is none and the run has ended."""

    def __init__(self, run: RunFolder, evaluators: Mapping[str, Evaluator], request: Request) -> None:
        self._run, self._evaluators, self._request = run, evaluators, request
        self._due: set[int] = set()
        """The steps that have waited for a score, or were found to be gone."""

    def __iter__(self) -> Iterator[StepToScore]:
        # A resume may write another checkpoint for a step, so each is known by its step and its digest.
        tried: set[tuple[int, object]] = set()
        waiting: dict[int, object] = {}
        while True:
            is_live = self._request.watch and self._run.is_locked()
            # A run notes a step after saving it. So this is read first, and any of its steps that is not found is gone.
            once_saved = self._asked_among(self._run.manifest().get("checkpoint_steps", ()))
            saved = {checkpoint.step: checkpoint for checkpoint in checkpoints.complete_checkpoints(self._run.path)}
            unscored = self._unscored_evaluators(self._wanted_steps(saved, is_live))
            self._warn_of_removed((waiting.keys() | (once_saved - self._due)) - saved.keys() - {0})

            waiting = {}
            for step, names in unscored.items():
                digest = saved[step].info.get("digest") if step in saved else None
                if names and (step, digest) not in tried:
                    waiting[step] = digest
            self._due.update(waiting)

            if waiting:
                step = min(waiting)
                tried.add((step, waiting.pop(step)))
                yield StepToScore(step, saved.get(step) or next(iter(saved.values()), None), unscored[step])
            elif is_live:
                time.sleep(_POLL_SECONDS)
            else:
                return

    def missed_steps(self) -> list[int]:
        """Once the queue has ended, return the steps that were asked for and still lack a score."""
        numbers = {int(name) for name in self._request.steps if name.isdecimal()}
        return sorted(step for step, names in self._unscored_evaluators(self._due | numbers).items() if names)

    def _asked_among(self, steps: Iterable[int]) -> set[int]:
        asked = self._request.steps
        numbers = {int(name) for name in asked if name.isdecimal()}
        return set(steps) if "all" in asked else numbers.intersection(steps)

    def _warn_of_removed(self, steps: set[int]) -> None:
        if not steps:
            return
        self._due.update(steps)
        missed = sorted(step for step, names in self._unscored_evaluators(steps).items() if names)
        if len(missed) == 1:
            log.warning("The checkpoint of step %d was removed before it could be scored.", missed[0])
        elif missed:
            log.warning("The checkpoints of steps %s were removed before they could be scored.", missed)

    def _wanted_steps(self, saved: Mapping[int, Checkpoint], is_live: bool) -> set[int]:
        """Return the steps that `--steps` names and that can be scored now."""
        asked = self._request.steps
        wanted = {int(name) for name in asked if name.isdecimal()}
        if not self._request.watch:
            without_checkpoint = self._unscored_evaluators(wanted - saved.keys() - {0})
            if missing := [step for step, names in without_checkpoint.items() if names]:
                raise SettingError("--steps", f"there is no checkpoint of step {min(missing)}, only of {sorted(saved)}")
        if "all" in asked:
            wanted.update(saved, self._due)  # If step 0's checkpoint goes while it waits, its weights are built anew.
        if "last" in asked and saved:
            wanted.add(max(saved))
        if "best" in asked and (best_step := summarise(self._run).best_step) is not None:
            wanted.add(best_step)
        # For step 0, a live run's first checkpoint is awaited, since it has the model's shapes.
        can_score_step_0 = bool(saved) or not is_live
        return {step for step in wanted if step in saved or (step == 0 and can_score_step_0)}

    def _unscored_evaluators(self, steps: Iterable[int]) -> dict[int, list[str]]:
        """Return, for each step, the evaluators that should have a score there and have none."""
        done = fully_scored(self._run)
        selected_step = None
        if results := self._run.results():
            selected_step = results["best"]["step"] if results["best"] else results["step"]
        unscored: dict[int, list[str]] = {step: [] for step in steps}
        for step, names in unscored.items():
            for name, evaluator in self._evaluators.items():
                if (name, step) not in done and (evaluator.every != "end" or step == selected_step):
                    names.append(name)
        return unscored
