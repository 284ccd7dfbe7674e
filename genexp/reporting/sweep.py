"""Closing a sweep: summary.csv, the ranked table and the report."""

import csv
import io
import re
from pathlib import Path

from genexp.core import files
from genexp.core.errors import GenexpError
from genexp.reporting.report import write_report
from genexp.reporting.summary import RunSummary, ranked, summarise, varying_overrides
from genexp.runs.folder import runs_in
from genexp.tracking import console

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_MARKS = {"summary.csv": b'"job","rank","status"', "report.html": b" | genexp</title>"}


def check_sweep_folder(folder: Path) -> None:
    """A sweep replaces these files, so any that is there must be an earlier sweep's."""
    for name, mark in _MARKS.items():
        if (folder / name).exists():
            with (folder / name).open("rb") as stream:
                if mark not in stream.read(4096):
                    raise GenexpError(f"{folder / name} is not genexp's, and a sweep would replace it. Move it first.")


def summarise_sweep(folder: Path) -> None:
    check_sweep_folder(folder)
    jobs, key = ranked([summarise(run) for run in runs_in(folder)])
    _write_csv(folder, jobs)
    report = write_report(folder, jobs)
    varying = varying_overrides(jobs)
    rows = []
    for place, job in enumerate(jobs, 1):
        metrics = job.best or job.final
        low, high = metrics.get(f"{key}_ci_low"), metrics.get(f"{key}_ci_high")
        interval = None if low is None else f"{console.number(low)} to {console.number(high)}"
        step = job.step if job.best_step is None else job.best_step
        overrides = [job.overrides.get(name) for name in varying]
        rows.append([place, _name(job, folder), *overrides, job.status, metrics.get(key or ""), interval, step])
    console.table(["rank", "job", *varying, "status", (key or "").removeprefix("eval/"), "95% interval", "step"], rows)
    console.say(f"Summary: {folder / 'summary.csv'}\nReport: {report}")


def as_spreadsheet_text(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula. A leading apostrophe keeps it text."""
    if not isinstance(value, str) or _NUMBER.fullmatch(value):
        return value
    text = console.printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith("\t") else text


def _write_csv(folder: Path, jobs: list[RunSummary]) -> None:
    varying = varying_overrides(jobs)
    rows = [
        {
            "job": _name(job, folder),
            "rank": place,
            "status": job.status,
            "overrides": " ".join(job.manifest["overrides"]),
            **{key: job.overrides.get(key) for key in varying},
            "objective": job.objective,
            "step": job.step,
            "best_step": job.best_step,
            "error": (job.manifest.get("error") or "").partition("\n")[0],
            **job.final,
            **{f"best/{key.removeprefix('eval/')}": value for key, value in job.best.items()},
        }
        for place, job in enumerate(jobs, 1)
    ]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    # Quoted, or a spreadsheet that splits on semicolons could find a formula inside a cell.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(as_spreadsheet_text, columns))
    writer.writerows([as_spreadsheet_text(row.get(column)) for column in columns] for row in rows)
    files.write_text(folder / "summary.csv", text.getvalue())


def _name(job: RunSummary, folder: Path) -> str:
    return job.run.path.relative_to(folder).as_posix()
