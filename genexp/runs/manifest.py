"""Starting run.json, and what it says of the evaluators."""

import datetime
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from genexp.evaluation.base import Metric
from genexp.runs.config import Objective, RunConfig
from genexp.runs.folder import RunFolder

TODAY = datetime.date.today().isoformat()
"""Taken once, so that a sweep's jobs share it."""


def start_manifest(
    run: RunFolder, config: RunConfig | None, overrides: Sequence[str] = (), sweep: str | None = None
) -> None:
    run.write_manifest(
        name=",".join(overrides) or run.path.name,
        overrides=list(overrides),
        sweep=sweep,
        working_folder=str(Path.cwd()),
        wandb_id=new_wandb_id(),
        exported=False,
        date=TODAY,
        select=described(config.objective if config else None),
        evaluators={name: declarations(each.metrics) for name, each in (config.evaluators if config else {}).items()},
    )


def new_wandb_id() -> str:
    return uuid.uuid4().hex[:12]


def described(objective: Objective | None) -> dict[str, str] | None:
    return {"metric": objective.key, "better": objective.better} if objective else None


def declarations(metrics: Mapping[str, Metric]) -> dict[str, Any]:
    return {name: {"better": each.better, "mean_of": each.mean_of} for name, each in metrics.items()}
