"""What a sweep ends with: a ranked table on the console, summary.csv, summary.md, summary.tex and report.html."""

from pathlib import Path

from genexp.core import files
from genexp.core.errors import GenexpError
from genexp.evaluation.base import Table
from genexp.reporting import tables
from genexp.reporting.ranking import Ranking, Setting, rank
from genexp.reporting.report import write_report, write_run_report
from genexp.reporting.summary import RunSummary, summarise_jobs, varying_overrides
from genexp.tracking import console

_NOTE = "Written by genexp. Each cell is the mean and the standard deviation over seeds."
# genexp replaces a file only if it wrote it, which it tells by a signature near the file's start.
_SIGNATURE_WITHIN_BYTES = 4096
# Somebody else's file under one of these names stops the sweep.
_SIGNATURES = {"summary.csv": '"job","rank","status"', "report.html": " | genexp</title>"}
_HYDRA_SIGNATURES = {"multirun.yaml": "genexp"}
# Somebody else's file under one of these names is left as it is. Here the signature is the first line.
_OPTIONAL_FILE_HEADERS = {"summary.md": f"<!-- {_NOTE} -->\n\n", "summary.tex": f"% {_NOTE}\n"}


def check_sweep_folder(folder: Path, starting: bool = False) -> None:
    """Refuse a folder in which a sweep would replace a file that genexp didn't write."""
    signatures = _SIGNATURES | _HYDRA_SIGNATURES if starting else _SIGNATURES
    for name, signature in signatures.items():
        if not _is_replaceable(folder / name, signature):
            raise GenexpError(f"{folder / name} is not genexp's, and a sweep would replace it. Move it first.")


def summarise_sweep(folder: Path) -> None:
    check_sweep_folder(folder)
    ranking = rank(summarise_jobs(folder))
    files.write_text(folder / "summary.csv", tables.as_csv(_jobs_table(folder, ranking)))
    settings = _settings_table(ranking)
    verdict = ranking.verdict()
    texts = {
        "summary.md": f"{tables.as_markdown(settings)}\n{tables.markdown_text(verdict)}\n",
        "summary.tex": tables.as_latex(settings, len(ranking.settings[0].overrides)),
    }
    for name, header in _OPTIONAL_FILE_HEADERS.items():
        if _is_replaceable(folder / name, header):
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
    console.say(f"{verdict}\nSummary: {folder / 'summary.csv'}, and as .md and .tex\nReport: {report}".lstrip())


def _is_replaceable(path: Path, signature: str) -> bool:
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


def _settings_table(ranking: Ranking) -> Table:
    """Return a row for each setting, with its main metrics' mean and deviation over seeds."""
    keys = _main_metrics(ranking)
    columns = [*ranking.settings[0].overrides, "seeds", *(key.removeprefix("eval/") for key in keys)]
    rows = []
    for setting in ranking.settings:
        cells = [_cell(setting, key) for key in keys]
        rows.append([*setting.overrides.values(), len(setting.finished), *cells])
    return Table(columns, rows)


def _main_metrics(ranking: Ranking) -> list[str]:
    """Return the metric that ranks the sweep, then the first metric of each evaluator and of each headline."""
    declared = [key for job in ranking.jobs for key in job.declared]
    evaluator_prefixes = [f"eval/{key.split('/')[1]}/" for key in declared]
    first_metrics = set()
    for prefix in {*evaluator_prefixes, *_headlines(ranking.jobs[0])}:
        first_metrics.add(next((key for key in declared if key.startswith(prefix)), None))
    keys = [ranking.key] if ranking.key else []
    keys += [key for key in declared if key in first_metrics]
    return list(dict.fromkeys(keys))


def _cell(setting: Setting, key: str) -> str:
    """Return "mean ± deviation", followed in brackets by anything that makes it less comparable."""
    spread = setting.spread(key) or ()
    text = " ± ".join(console.number(figure) for figure in spread if figure is not None)
    scored = [job for job in setting.finished if key in job.selected]
    caveats = []
    if 0 < len(scored) < len(setting.finished):
        caveats.append(f"{len(scored)} of {len(setting.finished)} seeds")
    if any(job.best and key not in job.best for job in scored):
        caveats.append("not at the selected step")
    return f"{text} ({', '.join(caveats)})" if caveats else text


def _headlines(job: RunSummary) -> list[str]:
    """Return the prefixes of the logged metrics that the evaluators want in the table."""
    return [f"eval/{name}/{prefix}" for name, shown in job.presentations.items() for prefix in shown.headlines]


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
            **job.final,
            **{f"best/{key.removeprefix('eval/')}": value for key, value in job.best.items()},
        }
        rows.append(row)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    return Table(columns, [[row.get(column) for column in columns] for row in rows])


def _job_name(job: RunSummary, folder: Path) -> str:
    return job.run.path.relative_to(folder).as_posix()
