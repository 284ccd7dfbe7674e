"""What a sweep ends with: a ranked table on the console, summary.csv, summary.md, summary.tex and report.html."""

from pathlib import Path

from genexp.core import files
from genexp.core.errors import GenexpError
from genexp.evaluation.base import Table
from genexp.reporting import tables
from genexp.reporting.ranking import Ranking, Setting, rank
from genexp.reporting.report import write_report, write_run_report
from genexp.reporting.settings_table import settings_table
from genexp.reporting.summary import RunSummary, summarise_jobs, varying_overrides
from genexp.reporting.verdict import verdict_of
from genexp.runs.provenance import commit_columns
from genexp.tracking import console

_SIGNATURE = "Written by genexp."
_NOTE = f"{_SIGNATURE} Each cell is the mean over seeds, their standard deviation, and the 95% confidence interval."
# genexp replaces a file only if it wrote it, which it tells by a signature near the file's start.
_SIGNATURE_WITHIN_BYTES = 4096
# Somebody else's file under one of these names stops the sweep.
_SIGNATURES = {"summary.csv": '"job","rank","status"', "report.html": " | genexp</title>"}
_HYDRA_SIGNATURES = {"multirun.yaml": "genexp"}
# Somebody else's file under one of these names is left as it is.
_OPTIONAL_FILE_HEADERS = {"summary.md": f"<!-- {_NOTE} -->\n\n", "summary.tex": f"% {_NOTE}\n"}


def check_sweep_folder(folder: Path, starting: bool = False) -> None:
    """Refuse a folder in which a sweep would replace a file that genexp didn't write."""
    signatures = _SIGNATURES | _HYDRA_SIGNATURES if starting else _SIGNATURES
    for name, signature in signatures.items():
        if not is_replaceable(folder / name, signature):
            raise GenexpError(f"{folder / name} is not genexp's, and a sweep would replace it. Move it first.")


def summarise_sweep(folder: Path) -> None:
    check_sweep_folder(folder)
    ranking = rank(summarise_jobs(folder))
    files.write_text(folder / "summary.csv", tables.as_csv(_jobs_table(folder, ranking)))
    settings, footnotes = settings_table(ranking)
    verdict = verdict_of(ranking)
    paragraphs = "".join(f"\n{tables.markdown_text(text)}\n" for text in (*footnotes, verdict) if text)
    texts = {
        "summary.md": tables.as_markdown(settings) + paragraphs,
        "summary.tex": tables.as_latex(settings, len(ranking.settings[0].overrides), footnotes),
    }
    for name, header in _OPTIONAL_FILE_HEADERS.items():
        if is_replaceable(folder / name, _SIGNATURE):
            files.write_text(folder / name, header + texts[name])
        else:
            console.say(f"{folder / name} is not genexp's, so it stays as it is.")
    for job in ranking.jobs:  # The sweep's report links to each job's report.
        if job.status in ("killed", "running") or not (job.run / "report.html").exists():
            write_run_report(job.run)
    report = write_report(folder, ranking)
    _print_jobs(folder, ranking)
    if len(ranking.settings) < len(ranking.jobs):
        console.table(*settings)
    for footnote in footnotes:
        console.say(footnote)
    console.say(f"{verdict}\nSummary: {folder / 'summary.csv'}, and as .md and .tex\nReport: {report}".lstrip())


def is_replaceable(path: Path, signature: str) -> bool:
    if not path.exists():
        return True
    with path.open("rb") as stream:
        return signature.strip().encode() in stream.read(_SIGNATURE_WITHIN_BYTES)


def _ranked_jobs(ranking: Ranking) -> list[tuple[int, Setting, RunSummary]]:
    """Return every job with its setting and that setting's place, counted from 1."""
    return [(place, setting, job) for place, setting in enumerate(ranking.settings, 1) for job in setting.jobs]


def _print_jobs(folder: Path, ranking: Ranking) -> None:
    varying = varying_overrides(ranking.jobs)
    key = ranking.key or ""
    rows = []
    for place, _, job in _ranked_jobs(ranking):
        low, high = job.selected.get(f"{key}_ci_low"), job.selected.get(f"{key}_ci_high")
        interval = None if low is None else f"{console.number(low)} to {console.number(high)}"
        step = job.step if job.best_step is None else job.best_step
        overrides = [job.overrides.get(name) for name in varying]
        rows.append([place, _job_name(job, folder), *overrides, job.status, job.selected.get(key), interval, step])
    console.table(["rank", "job", *varying, "status", key.removeprefix("eval/"), "95% interval", "step"], rows)


def _jobs_table(folder: Path, ranking: Ranking) -> Table:
    """Return a row for each job, with all its metrics at the last step and at the selected step."""
    varying = varying_overrides(ranking.jobs)
    rows = []
    for place, setting, job in _ranked_jobs(ranking):
        spread = setting.spread(ranking.key)
        row = {
            "job": _job_name(job, folder),
            "rank": place,
            "status": job.status,
            "overrides": " ".join(job.manifest["overrides"]),
            **{key: job.overrides.get(key) for key in varying},
            "objective": job.objective,
            "setting_mean": spread.mean if spread else None,
            "setting_deviation": spread.deviation if spread else None,
            "step": job.step,
            "best_step": job.best_step,
            "error": (job.manifest.get("error") or "").partition("\n")[0],
            **commit_columns(job.run),
            **job.final,
            **{f"best/{key.removeprefix('eval/')}": value for key, value in job.best.items()},
        }
        rows.append(row)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    return Table(columns, [[row.get(column) for column in columns] for row in rows])


def _job_name(job: RunSummary, folder: Path) -> str:
    return job.run.path.relative_to(folder).as_posix()
