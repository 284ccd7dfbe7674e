"""Deciding which evaluators are due at a training step."""

import math
from collections.abc import Sequence
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from genexp.evaluation.task import Task


class Schedule(TrainerCallback):
    """An evaluator runs at the interval that its `every` gives, or without one whenever Trainer would evaluate.

    All run at the last step, and none runs twice at one step. Those with `every: end` run only after training.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks = tasks
        self.due: list[str] = []
        """The names of the evaluators that have yet to run at this step."""
        self.done: set[str] = set()
        """The names of the evaluators that have run at this step."""
        self.trainer_asked = True
        """Whether Trainer's own schedule asked for this evaluation."""

    def take_due(self) -> list[str]:
        """Return the names of the evaluators that are due, and mark them as done."""
        names, self.due = self.due, []
        self.done.update(names)
        return names

    def not_done(self) -> list[str]:
        """Return the evaluators that would still have to run if this were the last step."""
        return [task.name for task in self.tasks if task.evaluator.every != "end" and task.name not in self.done]

    def at_the_end(self) -> list[str]:
        return [task.name for task in self.tasks if task.evaluator.every == "end"]

    def remaining(self, args: TrainingArguments, state: TrainerState) -> dict[str, int]:
        """Return about how many times each evaluator will run after this step."""
        interval_by_strategy = {"steps": state.eval_steps, "epoch": state.max_steps / max(1, state.num_train_epochs)}
        strategy = getattr(args.eval_strategy, "value", args.eval_strategy)
        trainer_interval = interval_by_strategy.get(strategy) or state.max_steps
        steps_left = state.max_steps - state.global_step
        counts = {}
        for task in self.tasks:
            interval = task.evaluator.every or trainer_interval
            counts[task.name] = 1 if interval == "end" else math.ceil(steps_left / interval)
        return counts

    def add_due(self, *, step: int | None = None, trainer_asked: bool = False, everything: bool = False) -> None:
        for task in self.tasks:
            every = task.evaluator.every
            if every == "end" or task.name in (*self.done, *self.due):
                continue
            follows_trainer = every is None and trainer_asked
            interval_has_passed = every is not None and step is not None and step % every == 0
            if everything or follows_trainer or interval_has_passed:
                self.due.append(task.name)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.done = set()
        self.trainer_asked = True
        self.add_due(everything=args.eval_on_start and state.global_step == 0)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.done = set()
        self.due = []
        self.trainer_asked = control.should_evaluate
        step = state.global_step
        self.add_due(step=step, trainer_asked=self.trainer_asked, everything=step >= state.max_steps)
        control.should_evaluate |= bool(self.due)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.trainer_asked = control.should_evaluate
        self.add_due(trainer_asked=self.trainer_asked)
