"""Ranking a sweep's jobs by one metric. Jobs that differ only in their seed are grouped as one setting."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from genexp.reporting.saved_evaluation import SavedEvaluation, selected_evaluations
from genexp.reporting.summary import RunSummary, deciding_metric, run_names, varying_overrides

_SEED_KEYS = ("seed", "trainer.seed", "trainer.data_seed")


class Spread(NamedTuple):
    mean: float
    deviation: float | None
    """The sample standard deviation over seeds, if there are several."""


@dataclass(frozen=True)
class Setting:
    """One combination of the swept overrides, with its job for each seed. None marks an override that it lacks."""

    overrides: dict[str, str | None]
    jobs: list[RunSummary]

    @property
    def finished(self) -> list[RunSummary]:
        return [job for job in self.jobs if job.status == "finished"]

    @cached_property
    def evaluations(self) -> dict[str, list[SavedEvaluation]]:
        """By evaluator, each finished job's evaluation at its selected step."""
        by_evaluator = defaultdict(list)
        for job in self.finished:
            for name, evaluation in selected_evaluations(job).items():
                by_evaluator[name].append(evaluation)
        return dict(by_evaluator)

    @property
    def label(self) -> str:
        overrides = [f"{key}={value}" for key, value in self.overrides.items() if value is not None]
        return " ".join(overrides) or "the defaults"

    def spread(self, key: str | None) -> Spread | None:
        """Return a metric's mean and deviation over the finished jobs, each at its selected step."""
        values = [job.selected[key] for job in self.finished if key in job.selected]
        if not values:
            return None
        if not all(map(math.isfinite, values)):
            return Spread(sum(values), None)  # The sum is the same infinity or NaN as the mean.
        deviation = statistics.stdev(values) if len(values) > 1 else None
        return Spread(statistics.fmean(values), deviation)


@dataclass(frozen=True)
class Ranking:
    """The settings, best first, and the logged name of the metric that they are ranked by."""

    settings: list[Setting]
    key: str | None

    @property
    def jobs(self) -> list[RunSummary]:
        return [job for setting in self.settings for job in setting.jobs]


def seed_keys(summaries: list[RunSummary]) -> list[str]:
    """Return the varying overrides that set the seed. A `vars.` key counts if it equals the seed in every job."""

    def is_the_seed(key: str) -> bool:
        return key.startswith("vars.") and all(
            job.overrides.get(key) == str(job.run.config().get("seed")) for job in summaries
        )

    return [key for key in varying_overrides(summaries) if key in _SEED_KEYS or is_the_seed(key)]


def rank(summaries: list[RunSummary]) -> Ranking:
    """Group the jobs into settings, and sort both the settings and each one's jobs from best to worst."""
    metric, better = deciding_metric(summaries) or (None, None)

    def lower_is_better(value: float) -> float:
        if math.isnan(value):
            return math.inf
        return -value if better == "higher" else value

    def job_order(job: RunSummary) -> tuple[bool, float]:
        return job.status != "finished", lower_is_better(job.selected.get(metric or "", math.nan))

    def setting_order(setting: Setting) -> tuple[bool, float]:
        spread = setting.spread(metric)
        if spread is None:
            return True, 0
        return False, lower_is_better(spread.mean)

    swept_seed_keys = seed_keys(summaries)
    setting_keys = [key for key in varying_overrides(summaries) if key not in swept_seed_keys]
    settings: dict[object, Setting] = {}
    for job in sorted(summaries, key=job_order):
        overrides = {key: job.overrides.get(key) for key in setting_keys}
        # Unless the seed is swept, every job is a setting by itself, even if another has the same overrides.
        identity = tuple(overrides.values()) if swept_seed_keys and not job.is_of_a_script else job.run
        settings.setdefault(identity, Setting(overrides, [])).jobs.append(job)
    return Ranking(_named_if_need_be(sorted(settings.values(), key=setting_order)), metric)


def _named_if_need_be(settings: list[Setting]) -> list[Setting]:
    """Give the settings a first key, `run`, where overrides don't tell them apart, as with scripts' runs."""
    jobs = [job for setting in settings for job in setting.jobs]
    has_twins = len({setting.label for setting in settings}) < len(settings)
    is_one_sweep = all(job.manifest.get("sweep") for job in jobs)
    if not any(job.is_of_a_script for job in jobs) and (is_one_sweep or not has_twins):
        return settings
    names = run_names([job.run for job in jobs])
    return [
        Setting({"run": ", ".join(names[job.run] for job in setting.jobs), **setting.overrides}, setting.jobs)
        for setting in settings
    ]
