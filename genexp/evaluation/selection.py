"""Which step is the best so far, and when to stop waiting for a better one."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypedDict

from genexp.core.settings import MayChange, Settings
from genexp.evaluation.metric import Better


@dataclass(frozen=True, kw_only=True)
class EarlyStopping(Settings):
    patience: MayChange[int | None] = None
    min_delta: MayChange[float] = 0.0

    def check(self) -> None:
        self.require_at_least(1, "patience")
        self.require_at_least(0, "min_delta")


@dataclass(frozen=True)
class Objective:
    """The metric that `select` names."""

    instance: str
    """The evaluator's name."""
    metric: str
    better: Better
    no_score_when: tuple[str, ...] = ()
    """From the evaluator's `Presentation`."""

    @property
    def key(self) -> str:
        return f"eval/{self.instance}/{self.metric}"


class SelectionState(TypedDict):
    """As a checkpoint saves it."""

    best_step: int | None
    best_value: float | None
    waited: int


class Selection:
    """Every rank sees the same metrics, so every rank decides alike. With no objective, no step is ever the best."""

    def __init__(self, objective: Objective | None = None, stopping: EarlyStopping | None = None) -> None:
        self.objective = objective
        self._stopping = stopping or EarlyStopping()
        self.best_step: int | None = None
        self.best_value: float | None = None
        self.waited = 0
        """How many evaluations in a row have not beaten the best by `min_delta`."""

    @classmethod
    def replay(cls, objective: Objective | None, events: Iterable[Mapping[str, float]]) -> "Selection":
        """Return the selection as it stands after a run's logged events."""
        selection = cls(objective)
        for event in events:
            selection.update(int(event["step"]), event)
        return selection

    def update(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Return whether this step is the new best. A tie goes to the earlier step, unless that is step 0."""
        objective = self.objective
        value = self.value_in(metrics)
        if objective is None or value is None:
            return False
        if self.best_value is None:
            gain = math.nan if math.isnan(value) else math.inf
        elif objective.better == "higher":
            gain = value - self.best_value
        else:
            gain = self.best_value - value
        self.waited = 0 if gain > self._stopping.min_delta else self.waited + 1
        is_best = gain > 0 or (gain == 0 and self.best_step == 0)
        if is_best:
            self.best_step, self.best_value = step, value
        return is_best

    def value_in(self, metrics: Mapping[str, float]) -> float | None:
        """Return the objective's value among logged metrics, or None if it is absent or says nothing of the model."""
        objective = self.objective
        if objective is None or objective.key not in metrics:
            return None
        value = metrics[objective.key]
        is_excused = any(metrics.get(f"eval/{objective.instance}/{cause}") for cause in objective.no_score_when)
        return None if math.isnan(value) and is_excused else value

    @property
    def is_out_of_patience(self) -> bool:
        return self._stopping.patience is not None and self.waited >= self._stopping.patience

    def state(self) -> SelectionState:
        return {"best_step": self.best_step, "best_value": self.best_value, "waited": self.waited}

    def restore(self, state: SelectionState) -> None:
        self.best_step = state["best_step"]
        self.best_value = state["best_value"]
        self.waited = state["waited"]
