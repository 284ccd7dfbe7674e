"""Scores as the console shows them: a line for each evaluation, and a table at the end."""

import itertools
import math
from collections.abc import Iterable, Mapping

from genexp.evaluation.headlines import headline_metrics, is_of_a_part
from genexp.evaluation.presentation import Presentation
from genexp.evaluation.result import Result
from genexp.runs.folder import RunFolder
from genexp.runs.manifest import saved_presentations
from genexp.runs.records import DeclaredMetric, Event, Results, metrics_in
from genexp.tracking import console

_MOST_SCORES_IN_A_LINE = 3
# With its head and its last line, a table of so many rows fits a terminal of 24 lines.
_MOST_TABLE_ROWS = 16


def first_scores(events: Iterable[Event], name: str) -> Event | None:
    """Return the evaluator's earliest evaluation, which later ones are compared with."""
    return min((event for event in events if f"eval/{name}/n" in event), key=lambda event: event.step, default=None)


def evaluation_line(step: int, name: str, result: Result, selected_metric: str | None, first: Event | None) -> str:
    """The metric that selects the checkpoint comes first, if it is this evaluator's. `first` is from `first_scores`."""
    metrics = result.metrics
    scores = [metric for metric, declared in result.declared.items() if declared.better and metric in metrics]
    headlines = headline_metrics(scores, result.presentation)
    shown, left_out = headlines, ""
    if len(headlines) > _MOST_SCORES_IN_A_LINE:
        # The tasks that the user listed come in their order. A few of a tag's tasks would be an arbitrary choice.
        are_listed = not is_of_a_part(headlines[0], result.presentation)
        shown = headlines[:_MOST_SCORES_IN_A_LINE] if are_listed else []
        count = len(headlines) - len(shown)
        left_out = f"{count} more in the report" if are_listed else f"{count} tasks with no overall score"
    parts = []
    for metric in dict.fromkeys([selected_metric, *shown] if selected_metric else shown):
        text = f"{metric} {console.number(metrics[metric])}"
        if interval := _interval(metrics, metric):
            text += f" [{interval}]"
        if first and first.step < step:
            change = metrics[metric] - first.metrics_of(name).get(metric, math.nan)
            if math.isfinite(change):
                text += f", {console.signed(change)} from step {first.step}"
        parts.append(text)
    text = "; ".join(filter(None, [*parts, left_out]))
    return f"step {step}: {name}: {text} ({metrics['n']} rows, {metrics['seconds']:.1f} s)"


def print_final_table(
    run: RunFolder, results: Results, has_trained: bool, no_interval: Mapping[str, Mapping[str, str]]
) -> None:
    """`no_interval` says, by evaluator and metric, why a last score has no interval."""
    metrics = results["metrics"]
    keys, left_out = _table_keys(run, metrics)
    if not keys:
        return
    best = results["best"] if has_trained else None
    at_start = metrics_in(run.events(), step=0) if has_trained else {}
    rows = []
    for key in keys:
        _, evaluator, name = key.split("/", 2)
        reason = no_interval.get(evaluator, {}).get(name)
        row: dict[str, object] = {"metric": f"{evaluator}/{name}"}
        if at_start:
            row["step 0"] = at_start.get(key)
        row["final"] = metrics[key]
        row["95% interval"] = f"none: {reason}" if reason else _interval(metrics, key)
        if best:
            row[f"selected (step {best['step']})"] = best["metrics"].get(key)
        row["n"] = metrics.get(f"{key.rpartition('/')[0]}/n", metrics.get(f"eval/{evaluator}/n"))
        rows.append(row)
    console.table(list(rows[0]), [list(row.values()) for row in rows])
    if left_out:
        console.say(f"{left_out} more metrics, such as those of groups, are in report.html and results.json.")


def _interval(metrics: Mapping[str, float], key: str) -> str:
    low, high = metrics.get(f"{key}_ci_low"), metrics.get(f"{key}_ci_high")
    return "" if low is None or high is None else f"{console.number(low)} to {console.number(high)}"


def _table_keys(run: RunFolder, metrics: Mapping[str, float]) -> tuple[list[str], int]:
    """Return the logged names of the table's metrics, and how many are left out. The evaluators share the rows."""
    manifest, presentations = run.manifest(), saved_presentations(run)
    selected = manifest["select"]["metric"] if manifest["select"] else None
    wishes, count = [], 0
    for evaluator, declared in manifest["evaluators"].items():
        prefix = f"eval/{evaluator}/"
        measured = {name: metric for name, metric in declared.items() if prefix + name in metrics}
        keys = [prefix + name for name in _by_importance(measured, presentations[evaluator])]
        count += len(measured)
        for name in ("failed", "ceiling"):  # genexp adds these to the metrics that an evaluator declares.
            if prefix + name in metrics and name not in measured:
                keys.append(prefix + name)
                count += 1
        if selected and selected.startswith(prefix) and selected in metrics:
            keys = list(dict.fromkeys([selected, *keys]))
        wishes.append(keys)
    in_turns = [key for turn in itertools.zip_longest(*wishes) for key in turn if key]
    kept = set(in_turns[: max(_MOST_TABLE_ROWS, len(wishes))])
    return [key for keys in wishes for key in keys if key in kept], count - len(kept)


def _by_importance(declared: Mapping[str, DeclaredMetric], presentation: Presentation) -> list[str]:
    """Return the headlines, the same for subsets such as `unseen/`, the other scores, and then the other figures."""
    scores = [name for name, metric in declared.items() if metric["better"]]
    headlines = headline_metrics(scores, presentation)
    of_subsets = [f"{prefix}{name}" for name in headlines for prefix in ("unseen/", "macro/")]
    others = [name for name in (*scores, *declared) if not name.startswith(("unseen/", "macro/"))]
    others = [name for name in others if not is_of_a_part(name, presentation)]
    return [name for name in dict.fromkeys((*headlines, *of_subsets, *others)) if name in declared]
