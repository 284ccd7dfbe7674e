"""report.html: one file with its data, its script and plotly.js inside, for a run or for a sweep."""

import base64
import hashlib
import html
import importlib.util
import io
import json
import math
from importlib import resources
from pathlib import Path
from typing import Any

from genexp.core import files
from genexp.core.errors import GenexpError
from genexp.data.images import load_image
from genexp.reporting.summary import RunSummary, ranked, summarise, varying_overrides
from genexp.runs.folder import RunFolder

# These keep the page quick to open. It says so wherever it shows a subset.
_MOST_ANSWERS = 40_000
_MOST_SAMPLE_BYTES = 16_000_000
_MOST_IMAGES = 300
_MOST_POINTS = 2_000
_MOST_RUNS_WITH_SAMPLES = 4
_LONGEST_TEXT = 1_200
_THUMBNAIL_SIDE = 224

_CURVE_PARTS = (("value", ""), ("low", "_ci_low"), ("high", "_ci_high"))


def write_run_report(run: RunFolder) -> Path:
    return write_report(run.path, [summarise(run)])


def write_report(folder: Path, summaries: list[RunSummary]) -> Path:
    summaries, key = ranked(summaries)
    with_samples = summaries[:_MOST_RUNS_WITH_SAMPLES]
    share = 1 / max(1, sum(len(each.manifest["evaluators"]) for each in with_samples))
    images: dict[str, str] = {}
    runs = [
        _run_data(summary, folder)
        | {"samples": _all_samples(summary, share, images) if summary in with_samples else {}}
        for summary in summaries
    ]
    title = folder.resolve().name
    data = {
        "title": title,
        "isSweep": summaries[0].run.path != folder,
        "rankedBy": key,
        "varying": varying_overrides(summaries),
        "runs": runs,
        "images": images,
    }
    files.write_text(folder / "report.html", _page(title, data))
    return folder / "report.html"


def _run_data(summary: RunSummary, folder: Path) -> dict[str, Any]:
    run, manifest, events = summary.run, summary.manifest, summary.run.events()
    results = run.results() or {}
    curves = {}
    for key in ("train/loss", *summary.declared):
        points = [event for event in events if key in event]
        points = points[:: math.ceil(len(points) / _MOST_POINTS) or 1]
        curves[key] = {
            "step": [event.get("selected_step", event["step"]) for event in points],
            **{name: [event.get(key + suffix) for event in points] for name, suffix in _CURVE_PARTS},
        }
    tables = {}
    for instance in manifest["evaluators"]:
        steps = run.sample_steps(instance)
        step = summary.best_step if summary.best_step in steps else steps[-1] if steps else None
        if step is not None and run.tables_path(instance, step).exists():
            tables[instance] = {"step": step, "tables": files.read_json(run.tables_path(instance, step))}
    return {
        "id": run.path.relative_to(folder).as_posix(),
        "name": manifest["name"],
        "overrides": summary.overrides,
        "status": summary.status,
        "error": manifest.get("error"),
        "step": summary.step,
        "bestStep": summary.best_step,
        "worldSize": manifest.get("world_size"),
        "sharded": results.get("sharded"),
        "metrics": summary.declared,
        "final": summary.final,
        "best": summary.best,
        "curves": curves,
        "tables": tables,
        "config": (run / "config.yaml").read_text(encoding="utf-8"),
    }


def _all_samples(summary: RunSummary, share: float, images: dict[str, str]) -> dict[str, Any]:
    found = {name: _samples(summary, name, share, images) for name in summary.manifest["evaluators"]}
    return {name: samples for name, samples in found.items() if samples}


def _samples(summary: RunSummary, instance: str, share: float, images: dict[str, str]) -> dict[str, Any] | None:
    """Evenly spaced examples, each with its answer at every step."""
    run, steps = summary.run, summary.run.sample_steps(instance)
    rows = run.samples(instance, steps[-1]) if steps else []
    if not rows or rows[0]["prediction"] is None:
        return None
    size = sum(len(_text(row["prompt"])) + len(steps) * (8 + len(_text(row["prediction"]))) for row in rows)
    loads = [len(rows) * len(steps) / _MOST_ANSWERS / share, size / _MOST_SAMPLE_BYTES / share]
    every = math.ceil(max(*loads, sum("image" in row for row in rows) / _MOST_IMAGES))
    metrics = summary.manifest["evaluators"][instance].values()
    deciding = next((metric for metric in metrics if metric["mean_of"] and metric["better"]), None)
    score: Any = deciding and deciding["mean_of"]
    return {
        "total": len(rows),
        "steps": steps,
        "score": score,
        "higherIsBetter": not deciding or deciding["better"] == "higher",
        "examples": [
            {
                "index": row["index"],
                "prompt": _text(row["prompt"], keep_end=True),
                "references": [_text(each) for each in row["references"]],
                "image": _thumbnail(row["image"], images) if "image" in row else None,
            }
            for row in rows[::every]
        ],
        "answers": [
            [[_text(row["prediction"]), row.get(score)] for row in run.samples(instance, step, every)] for step in steps
        ],
    }


def _text(value: Any, keep_end: bool = False) -> str:
    text = ", ".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"[...] {text[-_LONGEST_TEXT:]}" if keep_end else f"{text[:_LONGEST_TEXT]} [...]"


def _thumbnail(path: str, images: dict[str, str]) -> str | None:
    key = hashlib.sha256(path.encode(errors="replace")).hexdigest()[:12]
    if key not in images:
        encoded = io.BytesIO()
        try:
            load_image(Path(path), "report", at_most=_THUMBNAIL_SIDE).save(encoded, "JPEG", quality=80)
        except GenexpError:
            return None  # the run folder has moved away from its data
        images[key] = "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
    return key


def _page(title: str, data: dict[str, Any]) -> str:
    assets = resources.files(__package__) / "page"
    plotly: Any = importlib.util.find_spec("plotly")
    scripts = [
        (Path(plotly.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
        *(
            (assets / name).read_text(encoding="utf-8")
            for name in ("shared.js", "charts.js", "samples.js", "report.js")
        ),
    ]
    # Only these scripts may run, and the page may request nothing.
    hashes = " ".join(
        f"'sha256-{base64.b64encode(hashlib.sha256(each.encode()).digest()).decode()}'" for each in scripts
    )
    policy = f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; img-src data: blob:"
    style = (assets / "report.css").read_text(encoding="utf-8")
    payload = json.dumps(_finite(data), separators=(",", ":")).replace("<", "\\u003c")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}"><link rel="icon" href="data:,">'
        f"<title>{html.escape(title)} | genexp</title><style>{style}</style>"
        f'</head><body><main id="report"></main><script type="application/json" id="data">{payload}</script>'
        + "".join(f"<script>{script}</script>" for script in scripts)
        + "</body></html>\n"
    )


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so those go as text."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_finite(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
