"""What one evaluator gives at one step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from genexp.evaluation.base import Table
from genexp.evaluation.metric import Metric
from genexp.evaluation.presentation import Presentation
from genexp.evaluation.sample import Sample


@dataclass(frozen=True, kw_only=True)
class Result:
    """The same on every rank, except that only rank 0 holds the samples."""

    metrics: dict[str, float]
    samples: list[Sample]
    tables: dict[str, Table]
    path: str
    """How the weights were held and which code path ran."""
    declared: dict[str, Metric] = field(default_factory=dict)
    """The evaluator's metrics, with those of its groups and any that only the samples revealed."""
    saved_variation: dict[str, Any] = field(default_factory=dict)
    """On rank 0, what a later comparison needs besides the samples, such as the bootstrap's resamples."""
    no_interval: dict[str, str] = field(default_factory=dict)
    """Why a metric that should have an interval has none."""
    presentation: Presentation = field(default_factory=Presentation)
    write_log: Callable[[Path], None] | None = None
    """On rank 0, this saves the evaluator's own log, if it has one."""


def logged_metrics(results: Mapping[str, Result], prefix: str = "eval/") -> dict[str, float]:
    """Return all the metrics under the names that they are logged by, such as `eval/dev/exact_match`."""
    metrics = {}
    for name, result in results.items():
        for metric, value in result.metrics.items():
            metrics[f"{prefix}{name}/{metric}"] = value
    return metrics
