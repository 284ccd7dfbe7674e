"""What a run does between two steps: log, evaluate, select, save, prune and stop. Trainer only takes the steps."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from genexp.core import files, heartbeat, ranks
from genexp.core.errors import GenexpError, Interrupted
from genexp.evaluation.result import logged_metrics
from genexp.evaluation.session import Session
from genexp.models import saved_weights
from genexp.models.blueprint import Blueprint
from genexp.models.checkpoint import Checkpoint, open_checkpoint
from genexp.runs import checkpoints
from genexp.runs.folder import RunFolder
from genexp.runs.records import Pruned
from genexp.tracking.recorder import RunRecorder
from genexp.training import saving
from genexp.training.arguments import METRIC_SCHEDULES, global_batch
from genexp.training.pruning import Pruner
from genexp.training.schedule import Schedule

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RunContext:
    folder: RunFolder
    blueprint: Blueprint
    session: Session
    recorder: RunRecorder
    stop_requested: Callable[[], bool]


class NothingLeft(Exception):
    """Raised to leave `train` when no step is left to take. Trainer itself would stop only after one more step."""


class RunCallback(TrainerCallback):
    """Evaluates and saves in Trainer's place. It must be the last callback, to see what the others have asked for."""

    def __init__(self, trainer: Trainer, context: RunContext, resumed: Checkpoint | None) -> None:
        self._trainer = trainer
        self._context = context
        self._resumed = resumed
        self._schedule = Schedule(context.session.tasks)
        self._selection = context.session.selection
        self._eval_on_start = trainer.args.eval_on_start
        trainer.args.eval_on_start = False  # This callback runs the first evaluation, so Trainer must not.
        self._scheduled_save = False
        self._awaits_log = False
        """Whether this step's evaluating and saving wait for `on_log`, so that the step's loss is recorded first."""
        self._saved_step = resumed.step if resumed else None
        self._pruner: Pruner | None = None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        state.compute_steps(args, state.max_steps)  # or a resumed run would keep the checkpoint's intervals
        if self._resumed:
            self._restore(self._resumed, state)
        is_finished = state.global_step >= state.max_steps or self._selection.is_out_of_patience
        if is_finished or (self._eval_on_start and not self._resumed):
            self._schedule.add_due(everything=True)
        evaluations_left = self._schedule.remaining(args, state)
        self._context.recorder.expect_evaluations(evaluations_left)
        self._set_up_pruning(state, evaluations_left)
        self._context.recorder.step(state.global_step, state.max_steps)
        if self._schedule.due:
            self._evaluate_and_save()

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step >= state.max_steps or self._selection.is_out_of_patience:
            raise NothingLeft

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        _add_end_of_epoch_actions(args, state, control)
        self._context.recorder.step(state.global_step, state.max_steps)
        # The user's callbacks run on every rank, and may ask for something on only one.
        asked = ranks.any_of(
            control.should_training_stop, control.should_evaluate, control.should_save, control.should_log
        )
        control.should_training_stop, control.should_evaluate, control.should_save, control.should_log = asked
        self._schedule.on_step_end(args, state, control)
        if control.should_training_stop:
            self._schedule.add_due(everything=True)
        self._scheduled_save = control.should_save
        self._awaits_log = control.should_log
        control.should_evaluate = control.should_save = False  # `_after_step` does both, so Trainer must not.
        if not self._awaits_log:
            self._after_step()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        if self._awaits_log and "loss" in logs:
            self._awaits_log = False
            # TRL logs None for a figure that has had no value since the last log.
            figures = {name: value for name, value in logs.items() if value is not None}
            self._context.recorder.training_log(state.global_step, figures)
            self._after_step()

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # What is due at an epoch's end was done at its last step. See `_add_end_of_epoch_actions`.
        control.should_log = control.should_evaluate = control.should_save = False

    def load_best(self, step: int) -> None:
        """Load the best step's weights. If its checkpoint is damaged, save the current weights and raise."""
        path = checkpoints.checkpoint_path(self._context.folder.path, step)
        problem = None
        try:
            if ranks.rank() == 0:
                open_checkpoint(path)
        except files.DamagedError as error:
            problem = str(error)
        problem = ranks.from_first(problem)
        if problem:
            self._save()
            raise self.fault(f"the best step can't be exported: {problem}.")
        saved_weights.load_weights(self._trainer.model, path)

    def run_final_evaluators(self, selected_step: int) -> None:
        """Run the evaluators with `every: end`. The model must hold the weights of `selected_step`."""
        step = self._trainer.state.global_step
        names = self._schedule.at_the_end()
        results, _ = self._context.session.evaluate(step, names, selected_step=selected_step)
        if results:
            self._trainer.log(logged_metrics(results, prefix="eval_"))

    def fault(self, problem: str) -> GenexpError:
        """Return an error that states the problem, and which checkpoint the user can resume from."""
        kept = "" if self._saved_step is None else f" The checkpoint of step {self._saved_step} is intact."
        return GenexpError(problem + kept)

    def _restore(self, checkpoint: Checkpoint, state: TrainerState) -> None:
        saving.restore_callbacks(self._trainer)
        saved_max_steps = TrainerState.load_from_json(str(checkpoint.path / "trainer_state.json")).max_steps
        if saved_max_steps != state.max_steps:
            log.warning("The learning-rate schedule now spans %d steps, not %d.", state.max_steps, saved_max_steps)
        self._selection.restore(checkpoint.info["selection"])
        self._schedule.due = list(checkpoint.info["due"])
        self._schedule.done = set(checkpoint.info["done"])
        self._scheduled_save = checkpoint.info["scheduled"]

    def _set_up_pruning(self, state: TrainerState, evaluations_left: dict[str, int]) -> None:
        folder, objective = self._context.folder, self._selection.objective
        settings = folder.manifest().get("pruning") if ranks.rank() == 0 else None
        if settings and objective:
            self._pruner = Pruner(folder, settings, objective)
            if not self._resumed:
                self._pruner.warn_if_never_due(state.max_steps, evaluations_left[objective.instance])

    def _after_step(self) -> None:
        if self._stop_requested():  # there may be little time, so evaluators that are due wait for the resumed run
            self._save()
            raise Interrupted
        if self._schedule.due:
            self._evaluate_and_save()
        elif self._scheduled_save:
            self._save()

    def _evaluate_and_save(self) -> None:
        trainer = self._trainer
        selection = self._selection
        step = trainer.state.global_step
        due = self._schedule.take_due()
        results, is_best = self._context.session.evaluate(step, due, also_if_stopping=self._schedule.not_done())
        self._schedule.done.update(results)
        value = selection.value_in(logged_metrics(results))
        if step > 0 and value is not None and trainer.args.lr_scheduler_type in METRIC_SCHEDULES:
            trainer.lr_scheduler.step(value)
        if selection.is_out_of_patience:
            trainer.control.should_training_stop = True
            self._scheduled_save |= trainer.args.save_strategy != "no"
        metrics = logged_metrics(results, prefix="eval_")
        trainer.log(dict(metrics))
        trainer.callback_handler.on_evaluate(trainer.args, trainer.state, trainer.control, metrics)
        (trainer.control.should_training_stop,) = ranks.any_of(trainer.control.should_training_stop)
        pruned = None if value is None or trainer.control.should_training_stop else self._pruning_verdict()
        interrupted = self._stop_requested()
        if is_best or pruned or interrupted or self._scheduled_save:
            self._save()
        if pruned:
            self._stop_as_pruned(pruned)
        if interrupted:
            raise Interrupted

    def _pruning_verdict(self) -> Pruned | None:
        """Every rank must call this, and gets rank 0's verdict."""
        state = self._trainer.state
        with heartbeat.timed(False):
            return ranks.from_first(self._pruner.verdict(state.global_step, state.max_steps) if self._pruner else None)

    def _stop_as_pruned(self, pruned: Pruned) -> NoReturn:
        """End as an interrupted run does, so that a resume goes on from here. The manifest tells the two apart."""
        if ranks.rank() == 0:
            self._context.folder.update_manifest(pruned=pruned)
        ranks.barrier()
        self._context.recorder.close(exit_status=0)  # With any other status, wandb would show a failed run.
        raise Interrupted

    def _stop_requested(self) -> bool:
        """Return whether any rank was asked to stop. Every rank must call this."""
        (any_rank_must_stop,) = ranks.any_of(self._context.stop_requested())
        return any_rank_must_stop

    def _save(self) -> None:
        trainer = self._trainer
        context = self._context
        step = trainer.state.global_step
        with heartbeat.timed(False):  # Saving may take long, and must not count as a hang.
            # A step is saved once. If that was before the step's evaluation, a resumed run repeats the evaluation.
            if self._saved_step != step:
                path = checkpoints.checkpoint_path(context.folder.path, step)
                try:
                    saving.write_checkpoint(trainer, context.blueprint, context.folder, path, self._checkpoint_info())
                except GenexpError as error:
                    raise self.fault(str(error)) from error
            self._saved_step = step
            if ranks.rank() == 0:
                checkpoints.note_saved(context.folder, step)
                checkpoints.prune(context.folder.path, trainer.args.save_total_limit, self._selection.best_step)
            ranks.barrier()
        trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)

    def _checkpoint_info(self) -> dict[str, Any]:
        return {
            "step": self._trainer.state.global_step,
            "scheduled": self._scheduled_save,  # Rotation keeps these, and drops those saved only for a stop.
            "world_size": ranks.world_size(),
            "global_batch": global_batch(self._trainer.args),
            "selection": self._selection.state(),
            "due": self._schedule.due,
            "done": sorted(self._schedule.done),
            "events": self._context.recorder.event_count,
        }


def _add_end_of_epoch_actions(args: TrainingArguments, state: TrainerState, control: TrainerControl) -> None:
    """At an epoch's last step, ask for the logging, evaluating and saving that Trainer does when the epoch ends.

    Otherwise a run that resumes from that step's checkpoint would skip them.
    """
    is_last_step = state.global_step >= state.max_steps
    if float(state.epoch).is_integer() or is_last_step:
        control.should_log |= args.logging_strategy == "epoch"
        control.should_evaluate |= args.eval_strategy == "epoch" and args.eval_delay <= state.epoch
        control.should_save |= args.save_strategy == "epoch"
    control.should_log |= is_last_step and args.logging_strategy != "no"
