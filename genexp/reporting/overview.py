"""The data that report.html shows for one run, apart from its samples. The scripts in page/ read these keys."""

import math
from dataclasses import replace
from typing import Any

from genexp.core import files
from genexp.reporting.pairing import compare_metrics
from genexp.reporting.saved_evaluation import SavedEvaluation, selected_evaluations
from genexp.reporting.summary import RunSummary
from genexp.runs import score_warnings
from genexp.runs.records import Event

_MOST_POINTS = 5_000
_CURVE_PARTS = (("value", ""), ("low", "_ci_low"), ("high", "_ci_high"))


def overview(summary: RunSummary) -> dict[str, Any]:
    run, manifest = summary.run, summary.manifest
    declared = {key: better for key, better in summary.declared.items() if "/by/" not in key}
    results = run.results()
    evaluations = list(selected_evaluations(summary).values())
    return {
        "name": manifest["name"],
        "overrides": summary.overrides,
        "status": summary.status,
        "error": manifest.get("error"),
        "step": summary.step,
        "bestStep": summary.best_step,
        "worldSize": manifest.get("world_size"),
        "sharded": results.get("sharded") if results else None,
        "metrics": declared,
        "selected": {key: value for key, value in summary.selected.items() if "/by/" not in key},
        "warnings": _warnings(summary, evaluations),
        "changes": [change for evaluation in evaluations for change in _changes(evaluation)],
        "curves": {key: _curve(summary.events, key) for key in ("train/loss", *declared)},
        "evaluators": {evaluation.name: _breakdowns_by_step(summary, evaluation.name) for evaluation in evaluations},
        "config": (run / "config.yaml").read_text(encoding="utf-8"),
    }


def _warnings(summary: RunSummary, evaluations: list[SavedEvaluation]) -> list[str]:
    warnings = score_warnings.about_training_data(summary.manifest.get("training_data", {}))
    return warnings + [warning for evaluation in evaluations for warning in evaluation.warnings()]


def _changes(selected: SavedEvaluation) -> list[dict[str, Any]]:
    """Return how each metric changed from the evaluator's first evaluation, usually at step 0, to the selected one."""
    steps = selected.summary.run.sample_steps(selected.name)
    before = replace(selected, step=steps[0])
    # If the first evaluation is the selected one, only the last can show what training did.
    after = replace(selected, step=steps[-1]) if selected.step == before.step else selected
    differences = compare_metrics([before], [before if after.step == before.step else after])
    return [
        {"key": f"eval/{selected.name}/{metric}", "from": before.weights_step, "to": after.weights_step, **difference}
        for metric, difference in differences.items()
        if not metric.startswith("by/")
    ]


def _curve(events: list[Event], key: str) -> dict[str, Any]:
    points = [event for event in events if key in event]
    kept = _thinned(points, key) if len(points) > _MOST_POINTS else points
    return {
        "step": [event.weights_step for event in kept],
        **{name: [event.get(key + suffix) for event in kept] for name, suffix in _CURVE_PARTS},
        "total": len(points),
    }


def _thinned(points: list[Event], key: str) -> list[Event]:
    """Downsample a curve without hiding spikes: each bucket keeps its minimum, its maximum and its first NaN or inf."""
    values = [point[key] for point in points]
    bucket_size = math.ceil(2 * len(points) / _MOST_POINTS)
    kept = {0, len(points) - 1}
    for start in range(0, len(points), bucket_size):
        bucket = range(start, min(start + bucket_size, len(points)))
        finite = sorted((index for index in bucket if math.isfinite(values[index])), key=lambda index: values[index])
        not_finite = [index for index in bucket if not math.isfinite(values[index])]
        kept.update(finite[:1], finite[-1:], not_finite[:1])
    return [points[index] for index in sorted(kept)]


def _breakdowns_by_step(summary: RunSummary, name: str) -> dict[int, dict[str, Any]]:
    return {
        weights_step: _breakdown(SavedEvaluation(summary, name, file_step))
        for weights_step, file_step in summary.scored_steps(name).items()
    }


def _breakdown(evaluation: SavedEvaluation) -> dict[str, Any]:
    """Return the evaluation's tables, and for each group [name, size, [value, low, high] of each metric]."""
    values = evaluation.metrics()
    group_metrics = []
    for key, metric in evaluation.declared.items():
        if key.startswith("macro/") and metric["better"]:
            group_metrics.append(key.removeprefix("macro/"))
    groups = []
    for key in values:
        if key.startswith("by/") and key.endswith("/n"):
            group = key.removeprefix("by/").removesuffix("/n")
            scores = []
            for name in group_metrics:
                scores.append([values.get(f"by/{group}/{name}{suffix}") for _, suffix in _CURVE_PARTS])
            groups.append([group, values[f"by/{group}/n"], scores])
    path = evaluation.summary.run.tables_path(evaluation.name, evaluation.step)
    return {"tables": files.read_json(path) if path.exists() else {}, "groups": groups, "groupMetrics": group_metrics}
