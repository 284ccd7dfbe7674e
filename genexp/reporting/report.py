"""Writing report.html for a run or a sweep: one file with its data, its scripts and plotly.js inside."""

import base64
import hashlib
import html
import importlib.util
import json
import math
from importlib import resources
from pathlib import Path
from typing import Any

from genexp.core import files
from genexp.reporting.overview import overview
from genexp.reporting.pictures import Pictures
from genexp.reporting.ranking import Ranking, rank
from genexp.reporting.samples import samples_of
from genexp.reporting.summary import summarise, varying_overrides
from genexp.reporting.verdict import verdict_of
from genexp.runs.folder import RunFolder

_MOST_RUNS_WITH_SAMPLES = 8
_SCRIPTS = (
    "shared.js",
    "tables.js",
    "state.js",
    "charts.js",
    "overview.js",
    "stages.js",
    "curves.js",
    "breakdowns.js",
    "sample_data.js",
    "marks.js",
    "views.js",
    "example.js",
    "controls.js",
    "samples.js",
    "report.js",
)


def write_run_report(run: RunFolder) -> Path:
    return write_report(run.path, rank([summarise(run)]))


def write_report(
    folder: Path, ranking: Ranking, ids: list[str] | None = None, more_data: dict[str, Any] | None = None
) -> Path:
    """The page calls the jobs by `ids`, which are by default their paths within `folder`."""
    jobs = ranking.jobs
    ids = ids or [job.run.path.relative_to(folder).as_posix() for job in jobs]
    pictures = Pictures()
    sources = [
        (place, name) for place, job in enumerate(jobs[:_MOST_RUNS_WITH_SAMPLES]) for name in job.manifest["evaluators"]
    ]
    # Each evaluator's samples get their own HTML element, so that the page parses only those that it shows.
    samples = {}
    for place, name in sources:
        if packed := samples_of(jobs[place], name, 1 / len(sources), pictures):
            samples[f"samples-{place}-{name}"] = packed
    settings = [
        {"overrides": setting.overrides, "seeds": len(setting.finished), "spread": setting.spread(ranking.key)}
        for setting in ranking.settings
    ]
    data = {
        "title": folder.resolve().name,
        "isSweep": jobs[0].run.path != folder,
        "rankedBy": ranking.key,
        "varying": varying_overrides(jobs),
        "settings": settings,
        "verdict": verdict_of(ranking),
        "runs": [overview(job) | {"id": job_id} for job, job_id in zip(jobs, ids, strict=True)],
        "runsWithSamples": _MOST_RUNS_WITH_SAMPLES,
        "pictures": pictures.encoded,
        **(more_data or {}),
    }
    files.write_text(folder / "report.html", _page(data["title"], {"data": _finite(data), **samples}), contended=True)
    return folder / "report.html"


def _page(title: Any, parts: dict[str, Any]) -> str:
    assets = resources.files(__package__) / "page"
    plotly: Any = importlib.util.find_spec("plotly")
    scripts = [
        (Path(plotly.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
        *((assets / name).read_text(encoding="utf-8") for name in _SCRIPTS),
    ]
    # Only these scripts may run, and the page may request nothing.
    hashes = " ".join(
        f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'" for script in scripts
    )
    policy = f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; img-src data: blob:"
    style = (assets / "report.css").read_text(encoding="utf-8")
    payloads = "".join(
        f'<script type="application/json" id="{html.escape(name)}">{_as_script_text(part)}</script>'
        for name, part in parts.items()
    )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}"><link rel="icon" href="data:,">'
        f"<title>{html.escape(title)} | genexp</title><style>{style}</style>"
        f'</head><body><main id="report"></main>{payloads}'
        + "".join(f"<script>{script}</script>" for script in scripts)
        + "</body></html>\n"
    )


def _as_script_text(value: Any) -> str:
    """Return JSON in which no text can close the <script> element that holds it."""
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).replace("<", "\\u003c")


def _finite(value: Any) -> Any:
    """Return the value with every NaN and infinity in it as text, because JSON has neither."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
