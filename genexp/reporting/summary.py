"""A run's status, steps and metrics, read from its folder, whether or not the run has finished."""

import functools
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from genexp.core.files import DamagedError
from genexp.evaluation.presentation import Presentation
from genexp.runs.added_scores import all_events, whole_manifest
from genexp.runs.folder import RunFolder, runs_in
from genexp.runs.manifest import saved_presentations
from genexp.runs.records import Event, Manifest, metrics_in
from genexp.runs.results import selection_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunSummary:
    run: RunFolder
    manifest: Manifest
    status: str
    step: int | None
    final: dict[str, float]
    """Every metric's last value."""
    best_step: int | None
    best: dict[str, float]
    """Every metric at the selected step."""
    events: list[Event]
    """The run's events, and those that the `evaluate` command added."""

    @functools.cached_property
    def presentations(self) -> dict[str, Presentation]:
        return saved_presentations(self.run)

    @functools.cached_property
    def is_of_a_script(self) -> bool:
        """Whether a user's own Trainer script made the run. Such a run has no overrides to tell it by."""
        with suppress(DamagedError):
            return not self.manifest["overrides"] and self.run.config().get("mode") == "script"
        return False

    @property
    def selected(self) -> dict[str, float]:
        """Every metric at the selected step, or its last value if it wasn't measured there."""
        return self.final | self.best

    @property
    def objective(self) -> float | None:
        select = self.manifest["select"]
        return self.best.get(select["metric"]) if select else None

    @property
    def overrides(self) -> dict[str, str]:
        overrides = {}
        for override in self.manifest["overrides"]:
            key, _, value = override.partition("=")
            overrides[key] = value
        return overrides

    @property
    def declared(self) -> dict[str, str]:
        """The logged names of the metrics that have a direction, with that direction."""
        return {
            f"eval/{instance}/{name}": metric["better"]
            for instance, metrics in self.manifest["evaluators"].items()
            for name, metric in metrics.items()
            if metric["better"]
        }

    def rows_fingerprint(self, name: str) -> str | None:
        """Return a hash of an evaluator's rows. Two runs' scores can be paired only if theirs are equal."""
        return self.manifest["fingerprints"].get(f"eval.{name}.data", {}).get("rows")

    def scored_steps(self, name: str) -> dict[int, int]:
        """For each step of the weights, the step that names its files. They differ under `every: end`."""
        of_weights = {event.step: event.weights_step for event in self.events if f"eval/{name}/n" in event}
        return {of_weights.get(step, step): step for step in self.run.sample_steps(name)}


def summarise(run: RunFolder) -> RunSummary:
    manifest, results, events = whole_manifest(run), run.results(), all_events(run)
    status: str = manifest.get("status", "running")
    if status == "running" and not run.is_locked():
        status = "finished" if results else "killed"
    best_step = results["best"]["step"] if results and results["best"] else selection_of(run).best_step
    step = events[-1].step if events else None
    if results:
        step = results["step"]
    best = {} if best_step is None else metrics_in(events, best_step)
    return RunSummary(run, manifest, status, step, metrics_in(events), best_step, best, events)


def summarise_jobs(sweep: Path) -> list[RunSummary]:
    """Summarise a sweep's jobs. A damaged one is left out with a warning, so that it doesn't cost the others."""
    summaries, problems = [], []
    for run in runs_in(sweep):
        try:
            summaries.append(summarise(run))
        except DamagedError as error:
            problems.append(error)
    if not summaries:
        raise problems[0]
    for problem in problems:
        log.warning("%s. That job is left out.", problem)
    return summaries


def deciding_metric(summaries: list[RunSummary]) -> tuple[str, str] | None:
    """Return the metric to rank by, and its direction: the one that `select` names, or else the first declared."""
    for summary in summaries:
        if select := summary.manifest["select"]:
            return select["metric"], select["better"]
    for summary in summaries:
        if summary.declared:
            return next(iter(summary.declared.items()))
    return None


def run_names(runs: list[RunFolder]) -> dict[RunFolder, str]:
    """Return a name for each run: as much of its path as tells it from the others."""
    paths = {run: run.path.resolve() for run in runs}
    common = os.path.commonpath([path.parent for path in paths.values()])
    if len({path.name for path in paths.values() if not path.name.isdecimal()}) == len(paths):
        return {run: path.name for run, path in paths.items()}
    return {run: path.relative_to(common).as_posix() for run, path in paths.items()}


def varying_overrides(summaries: list[RunSummary]) -> list[str]:
    """Return the keys of the overrides that are not the same in all the runs of the command line."""
    summaries = [summary for summary in summaries if not summary.is_of_a_script]
    keys = dict.fromkeys(key for summary in summaries for key in summary.overrides)
    return [key for key in keys if len({summary.overrides.get(key) for summary in summaries}) > 1]
