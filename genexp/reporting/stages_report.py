"""`report RUN RUN ...`: the stages on the console, as CSV, Markdown and LaTeX, and as one report.html."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from genexp.core import files
from genexp.core.errors import GenexpError
from genexp.evaluation.base import Table
from genexp.reporting import tables
from genexp.reporting.ranking import Ranking, Setting
from genexp.reporting.report import write_report
from genexp.reporting.stages import Score, Stage, stages_of
from genexp.reporting.sweep import is_replaceable
from genexp.tracking import console

_NOTE = "Written by genexp. Each score has its 95% confidence interval, and each change its paired one."
_CAVEAT = "The intervals cover the choice of rows, and not how much training varies with its seed."
# genexp replaces a file only if it finds this text near the file's start.
_SIGNATURES = {
    "stages.csv": '"stage","evaluator","metric"',
    "stages.md": "Written by genexp.",
    "stages.tex": "Written by genexp.",
    "report.html": " | genexp</title>",
}
_MOST_NAMED = 4
_MARK = "†"
_OTHER_ROWS = f"{_MARK} Scored on other rows than the first score in its line."


def report_stages(folders: Sequence[Path], output: Path | None) -> None:
    """Write the files into `output`, or by default into `stages/` in the last stage's folder."""
    stages = stages_of(folders)
    output = output or stages[-1].summary.run / "stages"
    _check_output(output)
    files.write_text(output / "stages.csv", tables.as_csv(_all_scores(stages)))
    files.write_text(output / "stages.md", f"<!-- {_NOTE} -->\n\n{_markdown(stages)}")
    side_by_side, footnotes = _side_by_side(stages)
    files.write_text(output / "stages.tex", f"% {_NOTE}\n{tables.as_latex(side_by_side, 1, footnotes)}")
    report = _write_page(stages, output)
    console.table(*_overview(stages))
    for stage in stages:
        if (changes := _changes(stage)).rows:
            console.table(*changes, title=_title(stage))
    for sentence in (*_notes(stages), *map(_outcome, stages), _CAVEAT):
        console.say(sentence)
    console.say(f"Tables: {output / 'stages.csv'}, and as .md and .tex\nReport: {report}")


def _check_output(output: Path) -> None:
    if output.exists() and not output.is_dir():
        raise GenexpError(f"--output is a folder to write into, and {output} is a file")
    if (output / "run.json").exists() or (output / "summary.csv").exists():
        raise GenexpError(f"{output} has the report of a run or a sweep. Choose another --output.")
    for name, signature in _SIGNATURES.items():
        if not is_replaceable(output / name, signature):
            raise GenexpError(f"{output / name} is not genexp's, and would be replaced. Choose another --output.")


def _overview(stages: list[Stage]) -> Table:
    rows = [[stage.name, stage.method, stage.started_from, stage.step, stage.summary.status] for stage in stages]
    return Table(["stage", "method", "started from", "step", "status"], rows)


def _title(stage: Stage) -> str:
    baselines = list(dict.fromkeys(score.baseline for score in stage.scores if score.baseline))
    return f"{stage.name}: change from {' or '.join(baselines)}" if baselines else stage.name


def _changes(stage: Stage) -> Table:
    rows = []
    for score in filter(lambda score: score.is_shown, stage.scores):
        change = score.change
        before, difference = (change["a"], console.signed(change["difference"])) if change else (None, None)
        rows.append([score.name, before, score.value, difference, _change_interval(score), score.verdict])
    return Table(["metric", "before", "after", "change", "95% interval", "verdict"], rows)


def _change_interval(score: Score) -> str:
    low, high = (score.change["ci_low"], score.change["ci_high"]) if score.change else (None, None)
    return "" if low is None or high is None else f"{console.signed(low)} to {console.signed(high)}"


def _outcome(stage: Stage) -> str:
    """Say in a sentence what the stage made worse, and what better, beyond noise."""
    return f"{stage.name}: {'; '.join(' in '.join(filter(None, finding)) for finding in _findings(stage))}."


def _findings(stage: Stage) -> list[tuple[str, str]]:
    """Return pairs such as ("worse", "dev (loss, accuracy)"), or one pair that says why there are none."""
    findings = []
    for verdict in ("worse", "better"):
        by_evaluator = defaultdict(list)
        for score in stage.scores:
            if score.is_shown and score.verdict == verdict:
                by_evaluator[score.evaluator].append(score.metric)
        if by_evaluator:
            findings.append((verdict, ", ".join(f"{name} ({_some_of(found)})" for name, found in by_evaluator.items())))
    if findings:
        return findings
    if any(score.verdict in ("no interval", "not a number") for score in stage.scores):
        return [("no clear change, but some changes have no interval", "")]
    return [
        ("no change beyond noise" if any(score.change for score in stage.scores) else "nothing to compare with", "")
    ]


def _some_of(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _notes(stages: list[Stage]) -> list[str]:
    return [f"{stage.name}: {note}" for stage in stages for note in stage.notes]


def _shown_names(stages: list[Stage]) -> list[str]:
    """Return the metrics that any stage shows, the headlines first."""
    scores = [score for stage in stages for score in stage.scores if score.is_shown]
    return list(dict.fromkeys(score.name for score in sorted(scores, key=lambda score: not score.is_headline)))


def _starting_scores(stages: list[Stage]) -> dict[str, float]:
    """Return the scores of the model that the first stage started from."""
    return {score.name: score.change["a"] for score in stages[0].scores if score.change}


def _side_by_side(stages: list[Stage]) -> tuple[Table, list[str]]:
    """Return a table with a row for each metric and a column for each stage, and its footnotes."""
    at_start = _starting_scores(stages)
    by_stage = [{score.name: score for score in stage.scores} for stage in stages]
    rows = []
    for name in _shown_names(stages):
        cells = [_with_interval(scores[name]) if name in scores else "" for scores in by_stage]
        rows.append([name, *([at_start.get(name)] if at_start else []), *cells])
    columns = ["metric", *(["start"] if at_start else []), *(stage.name for stage in stages)]
    has_marks = any(score.is_of_other_rows for stage in stages for score in stage.scores if score.is_shown)
    return Table(columns, rows), [_OTHER_ROWS] if has_marks else []


def _with_interval(score: Score) -> str:
    interval = "" if score.ci_low is None else f" [{console.number(score.ci_low)}, {console.number(score.ci_high)}]"
    return console.number(score.value) + interval + (f" {_MARK}" if score.is_of_other_rows else "")


def _markdown(stages: list[Stage]) -> str:
    side_by_side, footnotes = _side_by_side(stages)
    parts = [tables.as_markdown(_overview(stages)), tables.as_markdown(side_by_side)]
    parts += [f"{footnote}\n" for footnote in footnotes]
    for stage in stages:
        parts += [f"## {tables.markdown_text(_title(stage))}\n", tables.as_markdown(_changes(stage))]
        parts += [f"{tables.markdown_text(sentence)}\n" for sentence in (_outcome(stage), *stage.notes)]
    return "\n".join([*parts, f"{_CAVEAT}\n"])


def _all_scores(stages: list[Stage]) -> Table:
    columns = ["stage", "evaluator", "metric", "step", "value", "ci_low", "ci_high", "compared_with", "before"]
    rows = []
    for stage in stages:
        for score in stage.scores:
            change: Any = score.change or {}
            own = [score.evaluator, score.metric, score.step, score.value, score.ci_low, score.ci_high]
            paired = [change.get(key) for key in ("a", "difference", "ci_low", "ci_high")]
            rows.append([stage.name, *own, score.baseline, *paired, score.verdict])
    return Table([*columns, "change", "change_ci_low", "change_ci_high", "verdict"], rows)


def _write_page(stages: list[Stage], output: Path) -> Path:
    """page/stages.js reads these keys. The rest of the page shows the stages as it shows a sweep's jobs."""
    shown = _shown_names(stages)
    described = [
        {
            "name": stage.name,
            "method": stage.method,
            "startedFrom": stage.started_from,
            "step": stage.step,
            "report": os.path.relpath((stage.summary.run / "report.html").resolve(), output.resolve()),
            "findings": _findings(stage),
            "notes": stage.notes,
            "scores": {score.name: score._asdict() for score in stage.scores if score.name in shown},
        }
        for stage in stages
    ]
    data = {
        "title": ", ".join(stage.name for stage in stages),
        "varying": [],
        "stages": {"list": described, "metrics": shown, "start": _starting_scores(stages), "caveat": _CAVEAT},
    }
    ranking = Ranking([Setting({}, [stage.summary]) for stage in stages], key=None)
    return write_report(output, ranking, [stage.name for stage in stages], data)
