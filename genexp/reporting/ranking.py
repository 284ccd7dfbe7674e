"""A sweep's settings, best first. Jobs that differ only in their seed are one setting."""

import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from genexp.reporting.summary import RunSummary, deciding_metric, varying_overrides

_SEED_KEYS = ("seed", "trainer.seed", "trainer.data_seed")


class Spread(NamedTuple):
    mean: float
    deviation: float | None
    """The sample standard deviation over seeds, if there are several."""


@dataclass(frozen=True)
class Setting:
    overrides: dict[str, str | None]
    jobs: list[RunSummary]

    @property
    def finished(self) -> list[RunSummary]:
        return [job for job in self.jobs if job.status == "finished"]

    @property
    def label(self) -> str:
        return (
            " ".join(f"{key}={value}" for key, value in self.overrides.items() if value is not None) or "the defaults"
        )

    def spread(self, key: str | None) -> Spread | None:
        """Over the finished jobs, each at its selected step."""
        values = [job.selected[key] for job in self.finished if key in job.selected]
        if not values or not all(map(math.isfinite, values)):
            return Spread(sum(values), None) if values else None
        return Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)


@dataclass(frozen=True)
class Ranking:
    settings: list[Setting]
    key: str | None

    @property
    def jobs(self) -> list[RunSummary]:
        return [job for setting in self.settings for job in setting.jobs]

    def verdict(self) -> str:
        """The best wins only if its mean is ahead by more than both settings' deviations together."""
        scored = [
            (each, spread)
            for each in self.settings
            if (spread := each.spread(self.key)) and not math.isnan(spread.mean)
        ]
        if len(scored) < 2:
            return ""
        (best, first), (runner_up, second) = scored[:2]
        if first.deviation is None or second.deviation is None:
            return f"No winner is called: {best.label} leads, but one seed shows no spread. Sweep over `seed` too."
        lead, noise = abs(first.mean - second.mean), first.deviation + second.deviation
        margin = f"it leads {runner_up.label} by {lead:.4g}, and the seeds' spread is {noise:.4g}."
        return f"{best.label} wins: {margin}" if lead > noise else f"No winner: {best.label} is first, but {margin}"


def seed_keys(summaries: list[RunSummary]) -> list[str]:
    """Of the overrides that vary, those that set the seed, also by way of `vars`."""

    def is_the_seed(key: str) -> bool:
        return key.startswith("vars.") and all(
            job.overrides.get(key) == str(job.run.config().get("seed")) for job in summaries
        )

    return [key for key in varying_overrides(summaries) if key in _SEED_KEYS or is_the_seed(key)]


def rank(summaries: list[RunSummary]) -> Ranking:
    key, better = deciding_metric(summaries) or (None, None)

    def badness(value: float) -> float:
        return math.inf if math.isnan(value) else -value if better == "higher" else value

    by_seed = seed_keys(summaries)
    keys = [each for each in varying_overrides(summaries) if each not in by_seed]
    settings: dict[object, Setting] = {}
    for job in sorted(
        summaries, key=lambda job: (job.status != "finished", badness(job.selected.get(key or "", math.nan)))
    ):
        overrides = {each: job.overrides.get(each) for each in keys}
        settings.setdefault(tuple(overrides.values()) if by_seed else job.run, Setting(overrides, [])).jobs.append(job)

    def place(setting: Setting) -> tuple[bool, float]:
        spread = setting.spread(key)
        return spread is None, badness(spread.mean) if spread else 0

    return Ranking(sorted(settings.values(), key=place), key)
