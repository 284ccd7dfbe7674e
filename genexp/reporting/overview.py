"""What the report shows of one run, apart from its samples."""

import math
from typing import Any

from genexp.core import files
from genexp.reporting.pairing import Side, paired
from genexp.reporting.summary import RunSummary
from genexp.runs import score_warnings
from genexp.runs.records import Event

_MOST_POINTS = 5_000
_RESAMPLES = 500
_CURVE_PARTS = (("value", ""), ("low", "_ci_low"), ("high", "_ci_high"))


def overview(summary: RunSummary) -> dict[str, Any]:
    run, manifest = summary.run, summary.manifest
    declared = {key: better for key, better in summary.declared.items() if "/by/" not in key}
    steps = {name: run.sample_steps(name) for name in manifest["evaluators"]}
    chosen = {name: [step for step in each if step == summary.best_step] or each for name, each in steps.items()}
    shown = {name: Side(summary, name, each[-1]) for name, each in chosen.items() if each}
    return {
        "name": manifest["name"],
        "overrides": summary.overrides,
        "status": summary.status,
        "error": manifest.get("error"),
        "step": summary.step,
        "bestStep": summary.best_step,
        "worldSize": manifest.get("world_size"),
        "sharded": results.get("sharded") if (results := run.results()) else None,
        "metrics": declared,
        "selected": {key: value for key, value in summary.selected.items() if "/by/" not in key},
        "warnings": _warnings(summary, list(shown.values())),
        "changes": [change for side in shown.values() for change in _changes(side, steps[side.name][0])],
        "curves": {key: _curve(summary.events, key) for key in ("train/loss", *declared)},
        "evaluators": {
            name: {step: _breakdown(Side(summary, name, saved)) for step, saved in summary.scored_steps(name).items()}
            for name in shown
        },
        "config": (run / "config.yaml").read_text(encoding="utf-8"),
    }


def _warnings(summary: RunSummary, sides: list[Side]) -> list[str]:
    warnings = score_warnings.about_training_data(summary.manifest.get("training_data", {}))
    for side in sides:
        if metrics := side.values():
            warnings += score_warnings.about_overlap(side.name, metrics)
            if "ceiling" not in summary.manifest["evaluators"][side.name]:  # or it is a user's own metric
                warnings += score_warnings.about_ceiling(side.name, metrics)
            warnings += score_warnings.about_scores(side.name, metrics, summary.presentations[side.name]).values()
    return warnings


def _changes(side: Side, first_step: int) -> list[dict[str, Any]]:
    """From the evaluator's first step, which is 0 unless it was added later or that step was skipped."""
    if side.step == first_step:  # the selected step is the first, so the last one shows what training did
        side = side._replace(step=side.summary.run.sample_steps(side.name)[-1])
    first = side._replace(step=first_step)
    draws = (first.any_draws(_RESAMPLES), side.any_draws(_RESAMPLES)) if first != side else ({}, {})
    return [
        {"key": f"eval/{side.name}/{metric}", "from": first.weights_step, "to": side.weights_step, **each}
        for metric, each in paired(first, side, draws).items()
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
    """Each stretch keeps its lowest point, its highest, and its first that is no number."""
    length, kept = math.ceil(2 * len(points) / _MOST_POINTS), {0, len(points) - 1}
    for start in range(0, len(points), length):
        stretch = range(start, min(start + length, len(points)))
        finite = sorted((at for at in stretch if math.isfinite(points[at][key])), key=lambda at: points[at][key])
        kept.update(finite[:1], finite[-1:], [at for at in stretch if not math.isfinite(points[at][key])][:1])
    return [points[at] for at in sorted(kept)]


def _breakdown(side: Side) -> dict[str, Any]:
    """The tables, and for each group its size and each metric's value and interval."""
    declared, values = side.summary.manifest["evaluators"][side.name], side.values()
    names = [
        key.removeprefix("by/").removesuffix("/n") for key in values if key.startswith("by/") and key.endswith("/n")
    ]
    metrics = [
        key.removeprefix("macro/") for key, each in declared.items() if key.startswith("macro/") and each["better"]
    ]
    groups = [
        [
            name,
            values[f"by/{name}/n"],
            [[values.get(f"by/{name}/{metric}{part}") for _, part in _CURVE_PARTS] for metric in metrics],
        ]
        for name in names
    ]
    path = side.summary.run.tables_path(side.name, side.step)
    return {"tables": files.read_json(path) if path.exists() else {}, "groups": groups, "groupMetrics": metrics}
