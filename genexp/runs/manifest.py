"""A run's manifest, run.json: creating it, and writing and reading its entries about the evaluators."""

import dataclasses
import datetime
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from genexp import compat
from genexp.evaluation.base import presentation_of
from genexp.evaluation.metric import Metric
from genexp.evaluation.presentation import Presentation
from genexp.evaluation.selection import Objective
from genexp.runs.added_scores import AddedScores, whole_manifest
from genexp.runs.config import RunConfig
from genexp.runs.folder import RunFolder
from genexp.runs.records import DeclaredMetric, SelectedMetric

TODAY = datetime.date.today().isoformat()
"""The date is read once, so that all the jobs of a sweep get the same one."""


def start_manifest(
    run: RunFolder, config: RunConfig | None, overrides: Sequence[str] = (), sweep: str | None = None
) -> None:
    """`config` is None for a sweep's job whose config was refused."""
    evaluators = config.evaluators if config else {}
    run.write_manifest(
        name=",".join(overrides) or run.path.name,
        overrides=list(overrides),
        sweep=sweep,
        working_folder=str(Path.cwd()),
        wandb_id=new_wandb_id(),
        exported=False,
        date=TODAY,
        select=selected_metric(config.objective if config else None),
        evaluators={name: _declared(evaluator.metrics) for name, evaluator in evaluators.items()},
        presentations={name: dataclasses.asdict(presentation_of(evaluator)) for name, evaluator in evaluators.items()},
    )


def new_wandb_id() -> str:
    return uuid.uuid4().hex[:12]


def selected_metric(objective: Objective | None) -> SelectedMetric | None:
    return {"metric": objective.key, "better": objective.better} if objective else None


def note_evaluator(run: RunFolder, name: str, metrics: Mapping[str, Metric], presentation: Presentation) -> None:
    """Bring the manifest up to date with an evaluator, whose data or samples may have revealed more metrics."""
    manifest, declared = run.manifest(), _declared(metrics)
    evaluators, presentations = manifest.get("evaluators", {}), manifest.get("presentations", {})
    if evaluators.get(name) != declared or name not in presentations:
        run.update_manifest(
            evaluators=evaluators | {name: declared},
            presentations=presentations | {name: dataclasses.asdict(presentation)},
        )


def saved_presentations(run: RunFolder) -> dict[str, Presentation]:
    """Return each evaluator's presentation, also for those that the `evaluate` command added."""
    manifest = whole_manifest(run)
    presentations = {}
    known_fields = {field.name for field in dataclasses.fields(Presentation)}
    for name, metrics in manifest["evaluators"].items():
        fields = manifest["presentations"].get(name)
        if fields is None:
            configs = run.config().get("eval", {}) | AddedScores.of(run).configs()
            fields = compat.presentation_of(list(metrics), configs.get(name))
        presentations[name] = Presentation(**{key: value for key, value in fields.items() if key in known_fields})
    return presentations


def objective_of(run: RunFolder) -> Objective | None:
    select = run.manifest()["select"]
    if select is None:
        return None
    _, evaluator, metric = select["metric"].split("/", 2)
    presentation = saved_presentations(run).get(evaluator, Presentation())
    return Objective(evaluator, metric, select["better"], tuple(presentation.no_score_when))


def _declared(metrics: Mapping[str, Metric]) -> dict[str, DeclaredMetric]:
    return {name: {"better": metric.better, "mean_of": metric.mean_of} for name, metric in metrics.items()}
