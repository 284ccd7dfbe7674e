"""How far work has come: a bar on a terminal, and a plain line now and then in a file."""

import time
from collections.abc import Mapping

from tqdm import tqdm

from genexp.tracking import console

_SECONDS_BETWEEN_LINES = 30
_LARGE_SHARE = 0.25


class Progress:
    def __init__(self, name: str, total: int, unit: str, *, hidden: bool, done: int = 0, ranks: int = 1) -> None:
        """With several `ranks`, this one's share stands for the whole."""
        self._name, self._total, self._unit, self._hidden, self._ranks = name, total, unit, hidden, ranks
        self._first = self.done = float(done)
        self._started = self._spoke = time.monotonic()
        self._bar = console.progress_bar(name, total, hidden, initial=done, unit=f" {unit}")

    def advance(self, amount: float) -> None:
        amount = min(amount, self._total - self.done)
        self.done += amount
        self._bar.update(amount)
        if self._bar.disable and not self._hidden and time.monotonic() - self._spoke >= _SECONDS_BETWEEN_LINES:
            console.say(f"{self._name}: {self.status()}")

    def status(self) -> str:
        self._spoke = time.monotonic()
        rate = (self.done - self._first) / max(1e-9, self._spoke - self._started)
        left = tqdm.format_interval((self._total - self.done) / rate) if rate else "?"
        return f"{self.done / max(1, self._total):.0%}, {rate * self._ranks:.3g} {self._unit}/s, {left} left"

    def close(self) -> None:
        self._bar.close()


class Forecast:
    """The share of the run that evaluation will take, once a step and an evaluation have both been timed."""

    def __init__(self, runs: Mapping[str, int]) -> None:
        self._runs, self._seconds = runs, dict[str, float]()
        self._steps: list[tuple[int, float]] = []
        self._spent, self._told = 0.0, False

    def evaluated(self, seconds: Mapping[str, float]) -> None:
        self._seconds |= seconds
        self._spent += sum(seconds.values())

    def stepped(self, step: int) -> None:
        if not self._told:
            self._steps = [*self._steps[:2], (step, time.monotonic() - self._spent)]

    def tell(self, last_step: int) -> None:
        """The first step is left out if it can be, since it warms up."""
        if (
            self._told
            or not self._seconds
            or len(self._steps) < 2
            or (len(self._steps) < 3 and self._steps[-1][0] < last_step)
        ):
            return
        self._told = True
        (start, began), (end, ended) = self._steps[-2:]
        training = (ended - began) / max(1, end - start) * (last_step - self._steps[0][0])
        costs = {name: seconds * self._runs[name] for name, seconds in self._seconds.items()}
        total = sum(costs.values()) + sum(self._seconds.values())
        share, dearest = total / (total + training), max(costs, key=costs.__getitem__)
        advice = f" For less, raise trainer.eval_steps or eval.{dearest}.every, or lower its `limit`." * (
            share > _LARGE_SHARE
        )
        console.say(f"Evaluation will take about {share:.0%} of this run ({tqdm.format_interval(total)}).{advice}")
