"""Which evaluators are due at a step."""

import math
from collections.abc import Sequence
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from genexp.evaluation.task import Task


class Schedule(TrainerCallback):
    """Trainer's own schedule covers evaluators with no `every`. All run at the last step, and none twice at one."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks = tasks
        self.due: list[str] = []
        self.done: set[str] = set()
        self.regular = True
        """Whether Trainer's own schedule asked for this evaluation."""

    def take_due(self) -> list[str]:
        names, self.due = self.due, []
        self.done.update(names)
        return names

    def not_done(self) -> list[str]:
        """Return the evaluators that would still have to run if this were the last step."""
        return [task.name for task in self.tasks if task.evaluator.every != "end" and task.name not in self.done]

    def at_the_end(self) -> list[str]:
        return [task.name for task in self.tasks if task.evaluator.every == "end"]

    def remaining(self, args: TrainingArguments, state: TrainerState) -> dict[str, int]:
        """About how often each evaluator runs after this step."""
        by_strategy = {"steps": state.eval_steps, "epoch": state.max_steps / max(1, state.num_train_epochs)}
        regular = by_strategy.get(getattr(args.eval_strategy, "value", args.eval_strategy)) or state.max_steps
        intervals = {task.name: task.evaluator.every or regular for task in self.tasks}
        left = state.max_steps - state.global_step
        return {name: 1 if isinstance(each, str) else math.ceil(left / each) for name, each in intervals.items()}

    def add_due(self, *, step: int | None = None, regular: bool = False, everything: bool = False) -> None:
        for task in self.tasks:
            every = task.evaluator.every
            if every == "end" or task.name in (*self.done, *self.due):
                continue
            if everything or (regular if every is None else step is not None and step % every == 0):
                self.due.append(task.name)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.done, self.regular = set(), True
        self.add_due(everything=args.eval_on_start and state.global_step == 0)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.done, self.due, self.regular = set(), [], control.should_evaluate
        step = state.global_step
        self.add_due(step=step, regular=self.regular, everything=step >= state.max_steps)
        control.should_evaluate |= bool(self.due)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.regular = control.should_evaluate
        self.add_due(regular=self.regular)
