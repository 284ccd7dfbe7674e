"""The data that report.html shows for one run, apart from its samples. The scripts in page/ read these keys."""

import math
from dataclasses import replace
from typing import Any

from genexp.core import files
from genexp.evaluation.headlines import headline_metrics
from genexp.reporting.pairing import compare_metrics
from genexp.reporting.saved_evaluation import SavedEvaluation, selected_evaluations
from genexp.reporting.summary import RunSummary
from genexp.runs import score_warnings
from genexp.runs.records import Event

_MOST_HEADLINES = 6
_MOST_POINTS = 5_000
# TRL logs some thirty figures at every step, and all but the loss are thinned further.
_MOST_POINTS_OF_OTHER_FIGURES = 500
_CURVE_PARTS = (("value", ""), ("low", "_ci_low"), ("high", "_ci_high"))


def overview(summary: RunSummary) -> dict[str, Any]:
    run, manifest = summary.run, summary.manifest
    declared = {key: better for key, better in summary.declared.items() if "/by/" not in key}
    results = run.results()
    evaluations = list(selected_evaluations(summary).values())
    changes = [change for evaluation in evaluations for change in _changes(evaluation)]
    training_keys = dict.fromkeys(key for event in summary.events for key in event if key.startswith("train/"))
    return {
        "name": manifest["name"],
        "overrides": summary.overrides,
        "status": summary.status,
        "error": manifest.get("error"),
        "pruned": manifest.get("pruned"),
        "step": summary.step,
        "bestStep": summary.best_step,
        "worldSize": manifest.get("world_size"),
        "sharded": results.get("sharded") if results else None,
        "metrics": declared,
        "headlines": _headlines(summary),
        "selected": {key: value for key, value in summary.selected.items() if "/by/" not in key},
        "warnings": _warnings(summary, evaluations),
        "changes": [change for change in changes if "/by/" not in change["key"]],
        "groupChanges": {change["key"]: change for change in changes if "/by/" in change["key"]},
        "curves": {key: _curve(summary.events, key) for key in (*training_keys, *declared)},
        "evaluators": {evaluation.name: _breakdowns_by_step(summary, evaluation.name) for evaluation in evaluations},
        "config": (run / "config.yaml").read_text(encoding="utf-8"),
    }


def _headlines(summary: RunSummary) -> list[str]:
    headlines = []
    for name, declared in summary.manifest["evaluators"].items():
        scores = [metric for metric in declared if declared[metric]["better"]]
        own_headlines = headline_metrics(scores, summary.presentations[name])
        headlines += [f"eval/{name}/{metric}" for metric in own_headlines[:_MOST_HEADLINES]]
    return headlines


def _warnings(summary: RunSummary, evaluations: list[SavedEvaluation]) -> list[str]:
    warnings = score_warnings.about_training_data(summary.manifest.get("training_data", {}))
    warnings += summary.manifest.get("overlap_gaps", [])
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
    ]


def _curve(events: list[Event], key: str) -> dict[str, Any]:
    points = [event for event in events if key in event]
    is_other_figure = key.startswith("train/") and key != "train/loss"
    most_points = _MOST_POINTS_OF_OTHER_FIGURES if is_other_figure else _MOST_POINTS
    kept = _thinned(points, key, most_points) if len(points) > most_points else points
    curve: dict[str, Any] = {"step": [event.weights_step for event in kept], "total": len(points)}
    for name, suffix in _CURVE_PARTS:
        values = [event.get(key + suffix) for event in kept]
        curve[name] = values if any(value is not None for value in values) else []
    return curve


def _thinned(points: list[Event], key: str, most_points: int) -> list[Event]:
    """Downsample a curve without hiding spikes: each bucket keeps its minimum, its maximum and its first NaN or inf."""
    values = [point[key] for point in points]
    bucket_size = math.ceil(2 * len(points) / most_points)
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
