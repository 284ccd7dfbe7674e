"""The `evaluate` command, on a rank: load the model once, then score each checkpoint's weights in turn."""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
import transformers

from genexp.app.checkpoint_queue import CheckpointQueue, StepToScore
from genexp.app.evaluate_command import Request, added_evaluators, evaluators_to_run
from genexp.app.model_setup import blueprint_of, load_backend
from genexp.app.watchdog import Watchdog
from genexp.backends.local import LocalBackend
from genexp.codecs.codec import Codec
from genexp.core import ranks
from genexp.core.errors import GenexpError, SettingError
from genexp.data.overlap import seen_in
from genexp.evaluation.base import presentation_of
from genexp.evaluation.capabilities import ScoresSavedPredictions, has
from genexp.evaluation.presentation import Presentation
from genexp.evaluation.result import Result
from genexp.evaluation.session import Session
from genexp.evaluation.task import Task, fingerprints_of
from genexp.evaluation.task_setup import make_tasks
from genexp.evaluation.unanswered import UNANSWERED_ROWS
from genexp.models.blueprint import Blueprint
from genexp.models.checkpoint import Checkpoint, open_checkpoint
from genexp.models.saved_weights import load_weights
from genexp.reporting.report import write_run_report
from genexp.runs import provenance, scoring_code
from genexp.runs.added_scores import AddedScores, all_events, fully_scored, whole_manifest
from genexp.runs.config import RunConfig
from genexp.runs.folder import SET_ASIDE
from genexp.runs.records import CodeHashes
from genexp.tracking import console
from genexp.tracking.recorder import RunRecorder, warn_of_overlap
from genexp.training import overlap_check

log = logging.getLogger(__name__)


class CheckpointScorer:
    def __init__(
        self,
        config: RunConfig,
        saved_values: dict[str, Any],
        record: AddedScores,
        device: torch.device,
        watchdog: Watchdog,
        recorder: "AddedScoresRecorder | None" = None,
    ) -> None:
        self._config, self._saved_values, self._device, self._run = config, saved_values, device, record.run
        self._recorder = recorder or AddedScoresRecorder(config, saved_values, record, device, watchdog)
        watchdog.before_exit.append(self._recorder.close)
        self._evaluators = evaluators_to_run(self._run, config)
        self._backend: LocalBackend | None = None

    def run(self, request: Request) -> None:
        transformers.utils.logging.disable_progress_bar()
        queue = CheckpointQueue(self._run, self._evaluators, request)
        steps = iter(queue if ranks.rank() == 0 else ())
        steps_scored = 0
        # Rank 0 chooses each step, and broadcasts it to the other ranks.
        while next_step := ranks.from_first(next(steps, None)):
            self._score(next_step)
            steps_scored += 1
            if request.watch and ranks.rank() == 0:
                write_run_report(self._run)
        if ranks.rank() == 0:
            if missed := queue.missed_steps():
                log.warning(
                    "Steps %s lack some or all of their scores. Repeat this command to try again those that have a "
                    "checkpoint. A run keeps more checkpoints with a larger trainer.save_total_limit.",
                    missed,
                )
            elif not steps_scored:
                console.say("Every step that was asked for has its scores already.")
            self._warn_of_gaps()
            self._recorder.close(0)

    def _score(self, to_score: StepToScore) -> None:
        step, checkpoint, names = to_score
        self._recorder.begin_step(checkpoint)
        own_checkpoint = checkpoint if checkpoint and checkpoint.step == step else None  # Step 0 may have none.
        if own_checkpoint is None:
            self._backend = None  # The initial weights are needed, and it may hold another step's by now.
        if self._backend is None:
            self._backend = self._load(checkpoint)
        if own_checkpoint is None or _load_weights_if_whole(self._backend.model, own_checkpoint):
            Session(self._recorder.tasks, self._backend, self._recorder).evaluate(step, names)

    def _load(self, checkpoint: Checkpoint | None) -> LocalBackend:
        """Read the data and load the run's initial weights, which are step 0's. `checkpoint` only gives the shapes."""
        blueprint = blueprint_of(self._config.model, self._run, checkpoint)
        if not self._recorder.tasks:
            self._begin(make_tasks(self._evaluators, blueprint.codec), blueprint)
        return load_backend(self._config, blueprint, self._device)

    def _begin(self, tasks: list[Task], blueprint: Blueprint) -> None:
        """Check that the tasks' data and code are those of the scores on record, and start recording."""
        saved_fingerprints = whole_manifest(self._run)["fingerprints"]
        for key, fingerprint in fingerprints_of(tasks).items():
            if saved_fingerprints.get(key, fingerprint) != fingerprint:
                raise SettingError(key, "has changed since it was scored. Add an evaluator under another name")
        seen = ranks.from_first(self._rows_seen_in_training(tasks, blueprint.codec) if ranks.rank() == 0 else {})
        self._recorder.tasks = [task.having_seen(seen[task.name]) if seen.get(task.name) else task for task in tasks]
        if ranks.rank() == 0:
            self._recorder.code = scoring_code.hashes_of(tasks, self._run)
            scoring_code.check_loaded(self._run, self._recorder.code, self._evaluators)
            origin = provenance.present_origin(
                self._run, tasks, [(blueprint.settings.name, blueprint.settings.revision)]
            )
            provenance.note_origin(AddedScores.of(self._run), origin, "evaluate")
            self._recorder.start(self._saved_values)

    def _rows_seen_in_training(self, tasks: list[Task], codec: Codec) -> dict[str, frozenset[int]]:
        """Return each evaluator's rows that occur in the training data.

        Saved samples say so already. Only for an evaluator that has none is the training data read again.
        """
        seen = {}
        for task in tasks:
            if steps := self._run.sample_steps(task.name):
                samples = self._run.samples(task.name, steps[0])
                seen[task.name] = frozenset(sample.index for sample in samples if sample.seen_in_training)
        new_tasks = [task for task in tasks if task.name not in seen]
        if not new_tasks:
            return seen
        try:
            with overlap_check.training_keys_of(self._run, self._config.data, codec) as keys:
                for task in new_tasks:
                    seen[task.name] = seen_in([keys], task.examples)
                    warn_of_overlap(task.having_seen(seen[task.name]))
        except GenexpError as error:
            log.warning("The new evaluators are not checked for overlap with the training data: %s", error)
        return seen

    def _warn_of_gaps(self) -> None:
        events = all_events(self._run)
        for name, evaluator in self._evaluators.items():
            if evaluator.every == "end" and not self._run.sample_steps(name):
                log.warning("eval.%s has `every: end`, so it waits for the finished run's selected checkpoint.", name)
            presentation = presentation_of(evaluator)
            if steps := [event.step for event in events if has_no_score(event.metrics_of(name), presentation)]:
                advice = f"To ask again: python -m genexp rescore {console.for_shell(self._run.path)}"
                if not has(evaluator, ScoresSavedPredictions):
                    advice = "To score them, add it to `evaluate` under another name."
                log.warning("eval.%s got no score at steps %s of the run. %s", name, steps, advice)


class AddedScoresRecorder(RunRecorder):
    """The run may be training or resuming meanwhile, so this checks that each score still holds before it adds it."""

    def __init__(
        self,
        config: RunConfig,
        saved_values: dict[str, Any],
        record: AddedScores,
        device: torch.device,
        watchdog: Watchdog,
    ) -> None:
        super().__init__(config, record, device, watchdog.fail)
        self._record, self._saved_values = record, saved_values
        self._checkpoint: Checkpoint | None = None
        self._rewinds_before = 0
        self.tasks: list[Task] = []
        self.code: dict[str, CodeHashes] = {}

    def begin_step(self, checkpoint: Checkpoint | None) -> None:
        self._checkpoint, self._rewinds_before = checkpoint, self._count_rewinds()

    def record(self, step: int, results: Mapping[str, Result], selected_step: int | None = None) -> None:
        if not self._writes:
            return
        with self._record.writing():
            if step and self._count_rewinds() != self._rewinds_before and not self._checkpoint_is_unchanged():
                log.warning("Step %d is not recorded, since a resume may be doing it again.", step)
                return
            done = fully_scored(self._record.run)  # the run may have caught up meanwhile
            new_results = {}
            for name, result in results.items():
                # A step that got no score stays open, for the next `evaluate`.
                has_no_answer = result.metrics.get(UNANSWERED_ROWS) == result.metrics["n"]
                if has_no_answer or has_no_score(result.metrics, result.presentation):
                    cause = next((sample["error"] for sample in result.samples if sample.get("error")), "")
                    log.warning("Step %d of eval.%s is not recorded, since rows got no score. %s", step, name, cause)
                elif (name, step) not in done:
                    new_results[name] = result
            if new_results:
                self._save_configs(step, [task for task in self.tasks if task.name in new_results])
                self._record.take_back(new_results, step)
                self._write_evaluation(step, new_results)

    def _save_configs(self, step: int, tasks: list[Task]) -> None:
        """This waits for an evaluator's first score, so that one that was set up wrongly can still be corrected."""
        record, added = self._record, added_evaluators(self._record, self._saved_values)
        record.update_manifest(
            configs=record.configs() | {task.name: added[task.name] for task in tasks if task.name in added},
            fingerprints=record.manifest().get("fingerprints", {}) | fingerprints_of(tasks),
            scoring_code=record.manifest().get("scoring_code", {})
            | {task.name: self.code[task.name] for task in tasks},
        )

    def _count_rewinds(self) -> int:
        """Each resume that takes steps back leaves a folder of what it set aside."""
        return len(list((self._record.run / SET_ASIDE).glob("*")))

    def _checkpoint_is_unchanged(self) -> bool:
        with suppress(GenexpError):
            checkpoint = self._checkpoint
            return checkpoint is not None and open_checkpoint(checkpoint.path, contents=False) == checkpoint
        return False


def _load_weights_if_whole(model: torch.nn.Module, checkpoint: Checkpoint) -> bool:
    """Return whether every rank could load the checkpoint. A live run may have rotated it away."""
    steps = (lambda: open_checkpoint(checkpoint.path), lambda: load_weights(model, checkpoint.path))
    for check_or_load in steps:
        local_problem = None
        try:
            check_or_load()
        except (GenexpError, OSError) as error:
            local_problem = str(error)
        if problems := [problem for problem in ranks.all_gather(local_problem) if problem]:
            message = "Step %d is not scored, since its checkpoint was removed or is damaged: %s"
            log.warning(message, checkpoint.step, problems[0])
            return False
    return True


def has_no_score(metrics: Mapping[str, float], presentation: Presentation) -> bool:
    """Whether the evaluator lost its score through no fault of the model, as when a judge's server is down."""
    shares = [metrics.get(cause, 0) for cause in presentation.no_score_when]
    overall_scores = (value for name, value in metrics.items() if "/" not in name and "_ci_" not in name)
    return 1 in shares or (any(shares) and any(map(math.isnan, overall_scores)))
