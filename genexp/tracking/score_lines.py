"""Scores as the console shows them: a line for each evaluation, and a table at the end."""

from collections.abc import Mapping

from genexp.evaluation.result import Result
from genexp.runs.records import Manifest, Results
from genexp.tracking import console

_METRICS_IN_A_LINE = 2
# For an evaluator with more metrics than this, the final table leaves out its groups. The report has them.
_MOST_TABLE_ROWS = 30


def evaluation_line(step: int, name: str, result: Result, selected_metric: str | None) -> str:
    """The metric that selects the checkpoint comes first, if it is this evaluator's."""
    metrics = result.metrics
    names = [selected_metric] if selected_metric else []
    names += [metric for metric, declared in result.declared.items() if declared.better and metric != selected_metric]
    scores = ", ".join(f"{metric} {console.number(metrics[metric])}" for metric in names[:_METRICS_IN_A_LINE])
    return f"step {step}: {name}: {scores} ({metrics['n']} rows, {metrics['seconds']:.1f} s)"


def print_final_table(
    manifest: Manifest, results: Results, has_trained: bool, no_interval: Mapping[str, Mapping[str, str]]
) -> None:
    """`no_interval` says, by evaluator and metric, why a last score has no interval."""
    metrics = results["metrics"]
    best = results["best"] if has_trained else None
    rows: list[list[object]] = []
    for evaluator, declared in manifest["evaluators"].items():
        shows_groups = len(declared) <= _MOST_TABLE_ROWS
        for name in dict.fromkeys((*declared, "failed", "ceiling", "n")):
            key = f"eval/{evaluator}/{name}"
            if key not in metrics or (name.startswith("by/") and not shows_groups):
                continue
            low, high = metrics.get(f"{key}_ci_low"), metrics.get(f"{key}_ci_high")
            interval = "" if low is None or high is None else f"{console.number(low)} to {console.number(high)}"
            if reason := no_interval.get(evaluator, {}).get(name):
                interval = f"none: {reason}"
            rows.append([f"{evaluator}/{name}", metrics[key], interval])
            if best:
                rows[-1].append(best["metrics"].get(key))
    columns = ["metric", "final", "95% interval"]
    if best:
        columns.append(f"selected (step {best['step']})")
    if rows:
        console.table(columns, rows)
