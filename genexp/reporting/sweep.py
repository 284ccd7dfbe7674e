"""Closing a sweep: the ranked table, its summaries and the report."""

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
_MARKS = {"summary.csv": '"job","rank","status"', "report.html": " | genexp</title>"}
_HYDRAS_RECORD = "multirun.yaml"
_NEWER_MARKS = {"summary.md": f"<!-- {_NOTE} -->\n\n", "summary.tex": f"% {_NOTE}\n"}


def check_sweep_folder(folder: Path, starting: bool = False) -> None:
    """A sweep replaces these files, so any that is there must be an earlier sweep's."""
    for name, mark in (_MARKS | ({_HYDRAS_RECORD: "genexp"} if starting else {})).items():
        if not _is_replaceable(folder / name, mark):
            raise GenexpError(f"{folder / name} is not genexp's, and a sweep would replace it. Move it first.")


def summarise_sweep(folder: Path) -> None:
    check_sweep_folder(folder)
    ranking = rank(summarise_jobs(folder))
    files.write_text(folder / "summary.csv", tables.as_csv(_every_job(folder, ranking)))
    settings, verdict = _every_setting(ranking), ranking.verdict()
    texts = {
        "summary.md": f"{tables.as_markdown(settings)}\n{tables.markdown_text(verdict)}\n",
        "summary.tex": tables.as_latex(settings, len(ranking.settings[0].overrides)),
    }
    for name, mark in _NEWER_MARKS.items():
        if _is_replaceable(folder / name, mark):
            files.write_text(folder / name, mark + texts[name])
        else:
            console.say(f"{folder / name} is not genexp's, so it stays as it is.")
    for job in ranking.jobs:  # the sweep's report links to each one's
        if job.status in ("killed", "running") or not (job.run / "report.html").exists():
            write_run_report(job.run)
    report = write_report(folder, ranking)
    _print_jobs(folder, ranking)
    if len(ranking.settings) < len(ranking.jobs):
        console.table(*settings)
    console.say(f"{verdict}\nSummary: {folder / 'summary.csv'}, and as .md and .tex\nReport: {report}".lstrip())


def _is_replaceable(path: Path, mark: str) -> bool:
    if not path.exists():
        return True
    with path.open("rb") as stream:
        return mark.strip().encode() in stream.read(4096)


def _placed(ranking: Ranking) -> list[tuple[int, Setting, RunSummary]]:
    return [(place, setting, job) for place, setting in enumerate(ranking.settings, 1) for job in setting.jobs]


def _print_jobs(folder: Path, ranking: Ranking) -> None:
    varying, key, rows = varying_overrides(ranking.jobs), ranking.key or "", []
    for place, _, job in _placed(ranking):
        low, high = job.selected.get(f"{key}_ci_low"), job.selected.get(f"{key}_ci_high")
        interval = None if low is None else f"{console.number(low)} to {console.number(high)}"
        step = job.step if job.best_step is None else job.best_step
        overrides = [job.overrides.get(name) for name in varying]
        rows.append([place, _name(job, folder), *overrides, job.status, job.selected.get(key), interval, step])
    console.table(["rank", "job", *varying, "status", key.removeprefix("eval/"), "95% interval", "step"], rows)


def _every_setting(ranking: Ranking) -> Table:
    """With the deciding metric, and the first of each evaluator and of each task that one names."""
    declared = [key for job in ranking.jobs for key in job.declared]
    firsts = {next((key for key in declared if key.startswith(each)), None) for each in _headlines(ranking.jobs[0])}
    firsts |= set({key.split("/")[1]: key for key in reversed(declared)}.values())
    keys = [key for key in dict.fromkeys([ranking.key, *declared]) if key and (key == ranking.key or key in firsts)]
    rows = [
        [*each.overrides.values(), len(each.finished), *(_cell(each, key) for key in keys)] for each in ranking.settings
    ]
    return Table([*ranking.settings[0].overrides, "seeds", *(key.removeprefix("eval/") for key in keys)], rows)


def _cell(setting: Setting, key: str) -> str:
    figures = " ± ".join(console.number(each) for each in setting.spread(key) or () if each is not None)
    scored = [job for job in setting.finished if key in job.selected]
    caveats = {
        f"{len(scored)} of {len(setting.finished)} seeds": 0 < len(scored) < len(setting.finished),
        "not at the selected step": any(job.best and key not in job.best for job in scored),
    }
    return f"{figures} ({', '.join(filter(caveats.get, caveats))})" if any(caveats.values()) else figures


def _headlines(job: RunSummary) -> list[str]:
    """Return the prefixes of the logged metrics that the evaluators want in the table."""
    return [f"eval/{name}/{prefix}" for name, shown in job.presentations.items() for prefix in shown.headlines]


def _every_job(folder: Path, ranking: Ranking) -> Table:
    varying = varying_overrides(ranking.jobs)
    rows = [
        {
            "job": _name(job, folder),
            "rank": place,
            "status": job.status,
            "overrides": " ".join(job.manifest["overrides"]),
            **{key: job.overrides.get(key) for key in varying},
            "objective": job.objective,
            **dict(
                zip(("setting_mean", "setting_deviation"), setting.spread(ranking.key) or (None, None), strict=True)
            ),
            "step": job.step,
            "best_step": job.best_step,
            "error": (job.manifest.get("error") or "").partition("\n")[0],
            **job.final,
            **{f"best/{key.removeprefix('eval/')}": value for key, value in job.best.items()},
        }
        for place, setting, job in _placed(ranking)
    ]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    return Table(columns, [[row.get(column) for column in columns] for row in rows])


def _name(job: RunSummary, folder: Path) -> str:
    return job.run.path.relative_to(folder).as_posix()
