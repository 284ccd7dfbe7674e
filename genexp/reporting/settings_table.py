"""A sweep's table for a paper: a row for each setting, with its main metrics, their intervals and any warning."""

import math
import statistics

from genexp.core.errors import GenexpError
from genexp.evaluation.base import Table
from genexp.evaluation.unanswered import UNANSWERED_ROWS
from genexp.metrics.differences import pooled_variance
from genexp.metrics.intervals import Interval, NoInterval, t_95
from genexp.reporting.ranking import Ranking, Setting
from genexp.reporting.summary import RunSummary
from genexp.tracking import console

_MARK = "†"


def settings_table(ranking: Ranking) -> tuple[Table, list[str]]:
    """Return the table, and a footnote for each warning that a cell is marked with."""
    keys = _main_metrics(ranking)
    columns = [*ranking.settings[0].overrides, "seeds", *(key.removeprefix("eval/") for key in keys)]
    footnotes: list[str] = []
    rows = []
    for setting in ranking.settings:
        cells = []
        for key in keys:
            warnings = _warnings(setting, key)
            cells.append(_cell(ranking, setting, key) + (f" {_MARK}" if warnings else ""))
            footnotes += [f"{_MARK} {setting.label}: {warning}" for warning in warnings]
        rows.append([*setting.overrides.values(), len(setting.finished), *cells])
    return Table(columns, rows), list(dict.fromkeys(footnotes))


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


def _headlines(job: RunSummary) -> list[str]:
    """Return the prefixes of the logged metrics that the evaluators want in the table."""
    return [f"eval/{name}/{prefix}" for name, shown in job.presentations.items() for prefix in shown.headlines]


def _warnings(setting: Setting, key: str) -> list[str]:
    """Return the warnings of the first seed that has any. The other seeds' would differ only in their figures."""
    for evaluation in setting.evaluations.get(key.split("/")[1], []):
        if warnings := evaluation.warnings():
            return warnings
    return []


def _cell(ranking: Ranking, setting: Setting, key: str) -> str:
    """Return "mean ± deviation [low, high] n=rows", and then in brackets whatever makes it less comparable."""
    spread = setting.spread(key)
    if spread is None:
        return ", ".join(sorted({job.status for job in setting.jobs} - {"finished"}))
    parts = [" ± ".join(console.number(figure) for figure in spread if figure is not None)]
    interval, rows = _interval_and_rows(ranking, setting, key)
    if interval:
        parts.append(f"[{console.number(interval.low)}, {console.number(interval.high)}]")
    if rows:
        parts.append(f"n={rows}")

    scored = [job for job in setting.finished if key in job.selected]
    caveats = []
    if len(scored) < len(setting.finished):
        caveats.append(f"{len(scored)} of {len(setting.finished)} seeds")
    if any(job.best and key not in job.best for job in scored):
        caveats.append("not at the selected step")
    if pruned := sum(job.status == "pruned" for job in setting.jobs):
        caveats.append(f"{pruned} pruned")
    return " ".join([*parts, f"({', '.join(caveats)})"] if caveats else parts)


def _interval_and_rows(ranking: Ranking, setting: Setting, key: str) -> tuple[Interval | None, int]:
    """Return the interval of the mean over seeds, and the number of rows behind the metric.

    The interval is computed afresh, so that an older run's is calibrated too.
    """
    _, evaluator, metric = key.split("/", 2)
    evaluations = setting.evaluations.get(evaluator, [])
    counts = evaluations[0].metrics() if evaluations else {}
    rows = int(counts.get("n", 0) - counts.get(UNANSWERED_ROWS, 0))
    try:
        variations = [evaluation.variations[metric] for evaluation in evaluations]
        if variations and variations[0].mean:
            rows = len(variations[0].mean.values)
        intervals = [variation.interval() for variation in variations]
    except (NoInterval, KeyError, GenexpError):
        intervals = []
    if not intervals:
        return None, rows

    # The seeds share their rows, so averaging doesn't shrink what the rows leave open. Their spread adds to it.
    mean = statistics.fmean(variation.value for variation in variations)
    below = mean - statistics.fmean(interval.low for interval in intervals)
    above = statistics.fmean(interval.high for interval in intervals) - mean
    scores = [[job.selected[key] for job in other.finished if key in job.selected] for other in ranking.settings]
    variance, degrees_of_freedom = pooled_variance(scores)
    from_seeds = t_95(degrees_of_freedom) * math.sqrt(variance / len(variations)) if degrees_of_freedom else 0
    lowest, highest = variations[0].scale or (-math.inf, math.inf)
    low, high = mean - math.hypot(below, from_seeds), mean + math.hypot(above, from_seeds)
    return Interval(max(lowest, low), min(highest, high)), rows
