"""A run in a few figures, whether or not it has finished."""

import functools
import itertools
import logging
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
    best_step: int | None
    best: dict[str, float]
    """Every metric at the selected step."""
    events: list[Event]
    """Also those of `evaluate`."""

    @functools.cached_property
    def presentations(self) -> dict[str, Presentation]:
        return saved_presentations(self.run)

    @property
    def selected(self) -> dict[str, float]:
        """At the selected step where it was measured there, and otherwise the last."""
        return self.final | self.best

    @property
    def objective(self) -> float | None:
        select = self.manifest["select"]
        return self.best.get(select["metric"]) if select else None

    @property
    def overrides(self) -> dict[str, str]:
        return {key: value for key, _, value in (each.partition("=") for each in self.manifest["overrides"])}

    @property
    def declared(self) -> dict[str, str]:
        """The logged names of the metrics that have a direction, with that direction."""
        return {
            f"eval/{instance}/{name}": metric["better"]
            for instance, metrics in self.manifest["evaluators"].items()
            for name, metric in metrics.items()
            if metric["better"]
        }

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
    step = results["step"] if results else events[-1].step if events else None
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
    """With its direction: `select`, or else the first one declared."""
    selects = ((each["metric"], each["better"]) for summary in summaries if (each := summary.manifest["select"]))
    return next(itertools.chain(selects, *(each.declared.items() for each in summaries)), None)


def varying_overrides(summaries: list[RunSummary]) -> list[str]:
    keys = dict.fromkeys(key for each in summaries for key in each.overrides)
    return [key for key in keys if len({each.overrides.get(key) for each in summaries}) > 1]
