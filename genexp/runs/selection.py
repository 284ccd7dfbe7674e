"""Which step is the best so far, and when to stop waiting for a better one."""

import math
from collections.abc import Mapping
from typing import Any

from genexp.runs.concerns import lacks_verdicts
from genexp.runs.config import EarlyStopping, Objective


class Selection:
    """Every rank sees the same metrics, so every rank decides alike."""

    def __init__(self, objective: Objective | None, stopping: EarlyStopping) -> None:
        self.objective, self._stopping = objective, stopping
        self.best_step: int | None = None
        self.best_value: float | None = None
        self.waited = 0

    def update(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Whether this step is the new best. A tie goes to the earlier step, unless that is the untrained model."""
        objective, value = self.objective, self.value_in(metrics)
        if objective is None or value is None:
            return False
        if self.best_value is None:
            gain = math.nan if math.isnan(value) else math.inf
        else:
            gain = value - self.best_value if objective.better == "higher" else self.best_value - value
        self.waited = 0 if gain > self._stopping.min_delta else self.waited + 1
        if improved := gain > 0 or (gain == 0 and self.best_step == 0):
            self.best_step, self.best_value = step, value
        return improved

    def value_in(self, metrics: Mapping[str, float]) -> float | None:
        """`metrics` go by their logged names. A score that a failing judge has cost says nothing about the model."""
        if not self.objective or (value := metrics.get(self.objective.key)) is None:
            return None
        return None if math.isnan(value) and lacks_verdicts(metrics, f"eval/{self.objective.instance}/") else value

    @property
    def exhausted(self) -> bool:
        return self._stopping.patience is not None and self.waited >= self._stopping.patience

    def state(self) -> dict[str, Any]:
        return {"best_step": self.best_step, "best_value": self.best_value, "waited": self.waited}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.best_step, self.best_value, self.waited = state["best_step"], state["best_value"], state["waited"]
