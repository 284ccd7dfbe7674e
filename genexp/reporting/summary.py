"""A run in a few figures, whether or not it has finished."""

import math
from dataclasses import dataclass
from typing import Any

from genexp.core.errors import GenexpError
from genexp.runs.config import EarlyStopping, Objective
from genexp.runs.folder import RunFolder
from genexp.runs.selection import Selection


@dataclass(frozen=True)
class RunSummary:
    run: RunFolder
    manifest: dict[str, Any]
    status: str
    step: int | None
    final: dict[str, float]
    best_step: int | None
    best: dict[str, float]
    """Every metric at the selected step."""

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


def summarise(run: RunFolder) -> RunSummary:
    manifest, results, events = run.manifest(), run.results(), run.events()
    status = manifest.get("status", "running")
    if status == "running" and not _is_locked(run):
        status = "finished" if results else "killed"
    best_step = None
    if results and results["best"]:
        best_step = results["best"]["step"]
    elif select := manifest["select"]:
        _, instance, metric = select["metric"].split("/", 2)
        selection = Selection(Objective(instance, metric, select["better"]), EarlyStopping())
        for event in events:
            selection.update(event["step"], event)
        best_step = selection.best_step
    step = results["step"] if results else events[-1]["step"] if events else None
    best = {} if best_step is None else run.latest_metrics(best_step)
    return RunSummary(run, manifest, status, step, run.latest_metrics(), best_step, best)


def ranked(summaries: list[RunSummary]) -> tuple[list[RunSummary], str | None]:
    """Finished runs first, best first, and the metric that decided: `select`, or else the first one declared."""
    selects = [each.manifest["select"] for each in summaries if each.manifest["select"]]
    declared = [(key, better) for each in summaries for key, better in each.declared.items()]
    if not declared:
        return summaries, None
    key, better = (selects[0]["metric"], selects[0]["better"]) if selects else declared[0]

    def place(summary: RunSummary) -> tuple[bool, float]:
        value = (summary.best or summary.final).get(key, math.nan)
        return summary.status != "finished", math.inf if math.isnan(value) else -value if better == "higher" else value

    return sorted(summaries, key=place), key


def varying_overrides(summaries: list[RunSummary]) -> list[str]:
    keys = dict.fromkeys(key for each in summaries for key in each.overrides)
    return [key for key in keys if len({each.overrides.get(key) for each in summaries}) > 1]


def _is_locked(run: RunFolder) -> bool:
    if not (run / ".lock").exists():
        return False
    try:
        with run.lock():
            return False
    except GenexpError:
        return True
