"""Is the difference between two runs real? Paired bootstrap intervals, and the examples that flipped."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from genexp.core.errors import GenexpError
from genexp.core.files import DamagedError
from genexp.evaluation import statistics
from genexp.evaluation.base import Evaluator, Samples
from genexp.evaluation.registry import build_evaluators
from genexp.reporting.summary import RunSummary, ranked, summarise, varying_overrides
from genexp.runs.folder import RunFolder, runs_in
from genexp.runs.resume import saved_config
from genexp.tracking import console

_RESAMPLES = 2000
_LONGEST_SHOWN = 120


def compare_runs(folders: Sequence[Path], step: int | None) -> list[dict[str, Any]]:
    """Each later run against the first. A sweep folder stands for its second-best run and its best."""
    if len(folders) == 1:
        jobs = [job for job in ranked([summarise(run) for run in runs_in(folders[0])])[0] if job.status == "finished"]
        if len(jobs) < 2:
            raise GenexpError("give two run folders, or a sweep with two finished jobs")
        baseline, others = jobs[1], [jobs[0]]
    else:
        baseline, *others = (summarise(RunFolder(folder)) for folder in folders)
    return [each for other in others for each in _compare(baseline, other, step)]


def print_comparison(comparison: dict[str, Any], most_flips: int) -> None:
    console.say(f"\n{comparison['evaluator']}, {comparison['n']} paired examples")
    for label, side in (("A", comparison["a"]), ("B", comparison["b"])):
        console.say(f"  {label}: {side['run']} at step {side['step']}  {' '.join(side['differs_by'])}".rstrip())
    rows = [
        [
            name,
            each["a"],
            each["b"],
            each["difference"],
            None if each["ci_low"] is None else f"{each['ci_low']:+.4f} to {each['ci_high']:+.4f}",
            each["verdict"],
        ]
        for name, each in comparison["metrics"].items()
    ]
    console.table(["metric", "A", "B", "B - A", "95% interval", "verdict"], rows)
    if flips := comparison["flips"]:
        gains = sum(flip["better"] == "b" for flip in flips)
        console.say(
            f"By {comparison['flipped_by']}, B does better on {gains} examples and worse on {len(flips) - gains}."
        )
        for flip in flips[:most_flips]:
            console.say(f"\n  #{flip['index']} ({flip['better'].upper()} is better) {_short(flip['prompt'], end=True)}")
            for label, key in (("reference", "references"), ("A", "a"), ("B", "b")):
                if flip[key] is not None:
                    console.say(f"    {label}: {_short(flip[key])}")


def _compare(a: RunSummary, b: RunSummary, step: int | None) -> list[dict[str, Any]]:
    shared = [name for name in a.manifest["evaluators"] if a.run.sample_steps(name) and b.run.sample_steps(name)]
    if not shared:
        raise GenexpError(f"{a.run.path} and {b.run.path} have no evaluator's samples in common")
    evaluators = build_evaluators({name: saved_config(a.run)["eval"][name] for name in shared})
    for name in shared:
        rows_a, rows_b = (each.manifest["fingerprints"][f"eval.{name}.data"]["rows"] for each in (a, b))
        if rows_a != rows_b:
            raise GenexpError(
                f"eval.{name} has other data in {a.run.path} than in {b.run.path}, so they can't be paired"
            )
        if a.manifest["evaluators"][name] != b.manifest["evaluators"][name]:
            raise GenexpError(f"eval.{name} has other metrics in {a.run.path} than in {b.run.path}")
    return [_compare_evaluator(name, evaluators[name], a, b, step) for name in shared]


def _compare_evaluator(
    name: str, evaluator: Evaluator, a: RunSummary, b: RunSummary, step: int | None
) -> dict[str, Any]:
    steps = [_step_to_compare(each, name, step) for each in (a, b)]
    rows = [_all_samples(each.run, name, at) for each, at in zip((a, b), steps, strict=True)]
    values_a, values_b = (statistics.metrics_of_rows(evaluator, each) for each in rows)
    draws_a, draws_b = (statistics.bootstrap(evaluator, each, _RESAMPLES) for each in rows)
    metrics = {}
    for metric, declared in evaluator.metrics.items():
        if declared.better:
            difference = values_b[metric] - values_a[metric]
            paired = metric in draws_a and metric in draws_b
            low, high = statistics.interval(draws_b[metric] - draws_a[metric]) if paired else (None, None)
            metrics[metric] = {
                "a": values_a[metric],
                "b": values_b[metric],
                "difference": difference,
                "ci_low": low,
                "ci_high": high,
                "verdict": _verdict(difference, low, high, declared.better),
            }
    deciding = next((each for each in evaluator.metrics.values() if each.mean_of and each.better), None)
    return {
        "evaluator": name,
        "n": len(rows[0]),
        **{
            side: {"run": str(each.run.path), "step": at, "differs_by": _own_overrides(each, [a, b])}
            for side, each, at in zip("ab", (a, b), steps, strict=True)
        },
        "metrics": metrics,
        "flipped_by": deciding and deciding.mean_of,
        "flips": _flips(rows[0], rows[1], str(deciding.mean_of), deciding.better == "higher") if deciding else [],
    }


def _all_samples(run: RunFolder, name: str, step: int) -> list[dict[str, Any]]:
    rows = run.samples(name, step)
    counts = [event[f"eval/{name}/n"] for event in run.events() if f"eval/{name}/n" in event]
    if counts and len(rows) != counts[-1]:
        raise DamagedError(run.samples_path(name, step), f"is damaged: it has {len(rows)} of {counts[-1]} rows")
    return rows


def _verdict(difference: float, low: float | None, high: float | None, better: str) -> str:
    if math.isnan(difference):
        return "not a number"
    if low is None or high is None or math.isnan(low + high):
        return "no interval"
    if low <= 0 <= high:
        return "within noise"
    return "B is better" if (low > 0) == (better == "higher") else "A is better"


def _own_overrides(summary: RunSummary, both: list[RunSummary]) -> list[str]:
    return [f"{key}={summary.overrides[key]}" for key in varying_overrides(both) if key in summary.overrides]


def _step_to_compare(summary: RunSummary, name: str, asked: int | None) -> int:
    steps = summary.run.sample_steps(name)
    if asked is not None and asked not in steps and len(steps) > 1:
        raise GenexpError(f"{summary.run.path} has eval.{name} at steps {steps}, not {asked}")
    wanted = summary.best_step if asked is None else asked
    return wanted if wanted is not None and wanted in steps else steps[-1]


def _flips(rows_a: Samples, rows_b: Samples, field: str, higher: bool) -> list[dict[str, Any]]:
    """The examples whose score changed, the largest change first."""
    changed = [(a, b) for a, b in zip(rows_a, rows_b, strict=True) if abs(a[field] - b[field]) > 1e-9]
    return [
        {
            "index": a["index"],
            "better": "b" if (b[field] > a[field]) == higher else "a",
            "prompt": a["prompt"],
            "references": a["references"],
            "a": a["prediction"],
            "b": b["prediction"],
        }
        for a, b in sorted(changed, key=lambda pair: -abs(pair[0][field] - pair[1][field]))
    ]


def _short(value: Any, end: bool = False) -> str:
    text = (" | ".join(map(str, value)) if isinstance(value, list) else str(value or "")).replace("\n", "\\n")
    if len(text) <= _LONGEST_SHOWN:
        return text
    return f"...{text[-_LONGEST_SHOWN:]}" if end else f"{text[:_LONGEST_SHOWN]}..."
