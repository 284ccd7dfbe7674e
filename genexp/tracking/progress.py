"""Progress of training and evaluation, and a forecast of how much of a run's time evaluation will take."""

import time
from collections.abc import Mapping

from tqdm import tqdm

from genexp.tracking import console

_SECONDS_BETWEEN_LINES = 30
_LARGE_SHARE = 0.25


class Progress:
    """A bar on a terminal. Where there is none, a plain line is printed now and then."""

    def __init__(self, name: str, total: int, unit: str, *, hidden: bool, done: int = 0, ranks: int = 1) -> None:
        """`total` and `done` count this rank's work. The rate shown is this rank's times `ranks`."""
        self._name, self._total, self._unit, self._hidden, self._ranks = name, total, unit, hidden, ranks
        self._done_at_start = self.done = float(done)
        self._start_time = self._last_status_time = time.monotonic()
        self._bar = console.progress_bar(name, total, hidden, initial=done, unit=f" {unit}")

    def advance(self, amount: float) -> None:
        amount = min(amount, self._total - self.done)
        self.done += amount
        self._bar.update(amount)
        if (
            self._bar.disable
            and not self._hidden
            and time.monotonic() - self._last_status_time >= _SECONDS_BETWEEN_LINES
        ):
            console.say(f"{self._name}: {self.status()}")

    def status(self) -> str:
        self._last_status_time = time.monotonic()
        rate = (self.done - self._done_at_start) / max(1e-9, self._last_status_time - self._start_time)
        left = tqdm.format_interval((self._total - self.done) / rate) if rate else "?"
        return f"{self.done / max(1, self._total):.0%}, {rate * self._ranks:.3g} {self._unit}/s, {left} left"

    def close(self) -> None:
        self._bar.close()


class Forecast:
    """Prints, once, the share of the run that evaluation will take, as soon as steps and evaluations are timed."""

    def __init__(self, evaluations_left: Mapping[str, int]) -> None:
        self._evaluations_left = evaluations_left
        self._seconds_per_evaluation: dict[str, float] = {}
        self._evaluation_seconds = 0.0
        self._step_times: list[tuple[int, float]] = []
        """(step, time) for the first two steps and the latest. The clock stands still during evaluations."""
        self._has_printed = False

    def evaluated(self, seconds: Mapping[str, float]) -> None:
        self._seconds_per_evaluation |= seconds
        self._evaluation_seconds += sum(seconds.values())

    def stepped(self, step: int) -> None:
        if not self._has_printed:
            self._step_times = [*self._step_times[:2], (step, time.monotonic() - self._evaluation_seconds)]

    def tell(self, last_step: int) -> None:
        """Print the forecast, if enough has been timed and it wasn't printed before."""
        if self._has_printed or not self._seconds_per_evaluation or not self._has_timed_a_step(last_step):
            return
        self._has_printed = True
        first_step, _ = self._step_times[0]
        (from_step, from_time), (to_step, to_time) = self._step_times[-2:]
        training_seconds = (to_time - from_time) / max(1, to_step - from_step) * (last_step - first_step)

        seconds_left = {
            name: seconds * self._evaluations_left[name] for name, seconds in self._seconds_per_evaluation.items()
        }
        total = sum(seconds_left.values()) + sum(self._seconds_per_evaluation.values())
        share = total / (total + training_seconds)
        line = f"Evaluation will take about {share:.0%} of this run ({tqdm.format_interval(total)})."
        if share > _LARGE_SHARE:
            slowest = max(seconds_left, key=lambda name: seconds_left[name])
            line += f" For less, raise trainer.eval_steps or eval.{slowest}.every, or lower its `limit`."
        console.say(line)

    def _has_timed_a_step(self, last_step: int) -> bool:
        """The first step includes warm-up, so it counts only if the run has no other."""
        if len(self._step_times) == 2:
            latest_step, _ = self._step_times[-1]
            return latest_step >= last_step
        return len(self._step_times) > 2
