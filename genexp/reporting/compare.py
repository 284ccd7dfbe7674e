"""Is the difference between two runs real? Paired bootstrap intervals, and the examples that flipped."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from genexp import compat
from genexp.core.errors import GenexpError
from genexp.evaluation.sample import Sample
from genexp.reporting.pairing import Side, paired, row_score
from genexp.reporting.ranking import rank, seed_keys
from genexp.reporting.summary import RunSummary, summarise, summarise_jobs, varying_overrides
from genexp.runs.folder import RunFolder
from genexp.runs.records import DeclaredMetric
from genexp.tracking import console

_RESAMPLES = 2000
_LONGEST_SHOWN = 120


class _Chosen(NamedTuple):
    summary: RunSummary
    step: int | None = None
    """If it was named with the run."""


def compare_runs(folders: Sequence[Path], step: int | None, trust_code: bool = False) -> list[dict[str, Any]]:
    """Each later run against the first. A sweep folder stands for its second-best setting and its best.

    Only with `trust_code` is an evaluator class imported that a run's config names.
    """
    baseline, *others = _two_best(folders[0]) if len(folders) == 1 else map(_chosen, folders)
    return [each for other in others for each in _compare(baseline, other, step, trust_code)]


def _chosen(folder: Path) -> _Chosen:
    path, _, step = str(folder).rpartition("@")
    if path and step.isdecimal() and not folder.exists():
        return _Chosen(summarise(RunFolder(Path(path))), int(step))
    return _Chosen(summarise(RunFolder(folder)))


def _two_best(sweep: Path) -> list[_Chosen]:
    """With the same seed, if both settings have one in common."""
    settings = [each.finished for each in rank(summarise_jobs(sweep)).settings if each.finished]
    settings = [[job] for job in settings[0]] if len(settings) == 1 else settings
    if len(settings) < 2:
        raise GenexpError("give two run folders, or a sweep with two finished jobs")
    best, seeds = settings[0][0], seed_keys([*settings[0], *settings[1]])
    alike = (job for job in settings[1] if all(job.overrides.get(key) == best.overrides.get(key) for key in seeds))
    return [_Chosen(next(alike, settings[1][0])), _Chosen(best)]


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


def _compare(a: _Chosen, b: _Chosen, step: int | None, trust_code: bool) -> list[dict[str, Any]]:
    def has(chosen: _Chosen, name: str) -> bool:
        steps = chosen.summary.scored_steps(name)
        return bool(steps) if chosen.step is None else chosen.step in steps

    paths, manifests = [each.summary.run.path for each in (a, b)], [each.summary.manifest for each in (a, b)]
    shared = [name for name in manifests[0]["evaluators"] if has(a, name) and has(b, name)]
    if not shared:
        for run, named, declared in (
            (each.summary.run, each.step, each.summary.manifest["evaluators"]) for each in (a, b)
        ):
            steps = sorted({each for name in declared for each in run.sample_steps(name)})
            if named is not None and named not in steps:
                raise GenexpError(f"{run.path} was evaluated at steps {steps}, not {named}")
        raise GenexpError(f"{paths[0]} and {paths[1]} have no evaluator's samples in common")
    for name in shared:
        if len({each["fingerprints"][f"eval.{name}.data"]["rows"] for each in manifests}) > 1:
            raise GenexpError(f"eval.{name} has other data in {paths[0]} than in {paths[1]}, so they can't be paired")
        if len({_own_metrics(each["evaluators"][name]) for each in manifests}) > 1:
            raise GenexpError(f"eval.{name} has other metrics in {paths[0]} than in {paths[1]}")
    sides = (
        [
            Side(each.summary, name, _step_to_compare(each.summary, name, step if each.step is None else each.step))
            for each in (a, b)
        ]
        for name in shared
    )
    return [_compare_sides(side_a, side_b, trust_code) for side_a, side_b in sides]


def _own_metrics(declared: dict[str, DeclaredMetric]) -> frozenset[str]:
    """Return the metrics that two runs must both have: not those of subsets, which depend on the data."""
    of_all_rows = frozenset(name for name in declared if not name.startswith(("by/", "macro/", "unseen/")))
    return of_all_rows.difference(compat.METRICS_ADDED_SINCE_0_1)


def _compare_sides(a: Side, b: Side, trust_code: bool) -> dict[str, Any]:
    rows, evaluator = [a.rows(), b.rows()], a.evaluator(plugins=trust_code)
    if evaluator:
        draws_a, draws_b = ({**side.saved_draws(), **side.fresh_draws(evaluator, _RESAMPLES)} for side in (a, b))
    else:
        draws_a, draws_b = ({**side.saved_draws(), **side.draws_of_means(_RESAMPLES)} for side in (a, b))
    metrics = paired(a, b, (draws_a, draws_b))
    for mark, prefixes in (("seen_in_training", ("unseen/",)), ("group", ("by/", "macro/"))):
        if any(
            row_a.get(mark) != row_b.get(mark) for row_a, row_b in zip(*rows, strict=True)
        ):  # then those are other rows
            metrics = {name: each for name, each in metrics.items() if not name.startswith(prefixes)}
    score = row_score(a.summary.manifest["evaluators"][a.name], rows[0][0])
    both = [a.summary, b.summary]
    return {
        "evaluator": a.name,
        "n": len(rows[0]),
        **{
            label: {
                "run": str(side.summary.run.path),
                "step": side.weights_step,
                "differs_by": _own_overrides(side.summary, both),
            }
            for label, side in zip("ab", (a, b), strict=True)
        },
        "metrics": metrics,
        "flipped_by": score and score[0],
        "flips": _flips(rows[0], rows[1], *score) if score else [],
    }


def _own_overrides(summary: RunSummary, both: list[RunSummary]) -> list[str]:
    return [f"{key}={summary.overrides[key]}" for key in varying_overrides(both) if key in summary.overrides]


def _step_to_compare(summary: RunSummary, name: str, asked: int | None) -> int:
    steps = summary.scored_steps(name)
    if asked is not None and asked not in steps and len(steps) > 1:
        raise GenexpError(f"{summary.run.path} has eval.{name} at steps {list(steps)}, not {asked}")
    wanted = summary.best_step if asked is None else asked
    return steps[wanted if wanted is not None and wanted in steps else max(steps)]


def _flips(rows_a: list[Sample], rows_b: list[Sample], field: str, higher: bool) -> list[dict[str, Any]]:
    """The examples whose score changed, the largest change first."""
    scored = ((a, b) for a, b in zip(rows_a, rows_b, strict=True) if None not in (a[field], b[field]))
    changed = [(a, b) for a, b in scored if abs(a[field] - b[field]) > 1e-9]
    return [
        {
            "index": a.index,
            "better": "b" if (b[field] > a[field]) == higher else "a",
            "prompt": a.prompt,
            "references": a.reference_calls or a.references,
            "a": a.predicted_calls or a.prediction,
            "b": b.predicted_calls or b.prediction,
        }
        for a, b in sorted(changed, key=lambda pair: -abs(pair[0][field] - pair[1][field]))
    ]


def _short(value: Any, end: bool = False) -> str:
    text = (" | ".join(map(str, value)) if isinstance(value, list) else str(value or "")).replace("\n", "\\n")
    if len(text) <= _LONGEST_SHOWN:
        return text
    return f"...{text[-_LONGEST_SHOWN:]}" if end else f"{text[:_LONGEST_SHOWN]}..."
