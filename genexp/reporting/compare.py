"""The `compare` command: how runs' scores differ, with paired confidence intervals and the examples that changed."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from genexp import compat
from genexp.core.errors import GenexpError
from genexp.evaluation.sample import Sample
from genexp.metrics.intervals import NoInterval
from genexp.reporting.pairing import ComparedMetric, compare_metrics, paired_difference
from genexp.reporting.ranking import rank, seed_keys
from genexp.reporting.saved_evaluation import SavedEvaluation, ScoreColumn, score_column
from genexp.reporting.shared_rows import on_shared_rows
from genexp.reporting.summary import RunSummary, summarise, summarise_jobs, varying_overrides
from genexp.reporting.verdict import describe_sensitivity, was_trained
from genexp.runs.folder import RunFolder
from genexp.runs.records import DeclaredMetric
from genexp.runs.same_rows import have_same_rows
from genexp.tracking import console

_LONGEST_SHOWN = 120
# A smaller change in an example's score is rounding.
_SCORE_TOLERANCE = 1e-9
# For each column that divides the samples into subsets, how the names of those subsets' metrics start.
_SUBSET_PREFIXES = {"seen_in_training": ("unseen/",), "group": ("by/", "macro/")}
_ABOUT_THESE_WEIGHTS = (
    "These verdicts are about these two sets of weights. To learn whether their settings differ, sweep over `seed` "
    "too, and compare the sweep."
)
_ONE_SEED = "One seed doesn't show how much training varies by chance. Sweep over `seed` too."
_OTHER_CODE = "These runs were scored by different versions of the metric's code. `rescore` brings them level."
_OTHER_OPPONENT = "These win rates are `against` different answers, so their difference is not that of the two runs."
_MAY_BE_CHANCE = '"may be chance": among this many groups, some intervals miss 0 by chance alone.'


class ComparedRun(TypedDict):
    run: str
    step: int
    differs_by: list[str]
    """This run's overrides that the other run doesn't share."""
    seeds: int
    """How many jobs of this setting are averaged. `run` is the one whose examples are shown."""


class Flip(TypedDict):
    """An example whose score differs between the runs. `a` and `b` are their predictions."""

    index: int
    better: Literal["a", "b"]
    prompt: str | None
    references: list[str] | list[dict[str, Any]]
    a: Any
    b: Any


class Comparison(TypedDict):
    """One evaluator's scores in the baseline A and in run B. `compare --json` prints a list of these."""

    evaluator: str
    n: int
    a: ComparedRun
    b: ComparedRun
    metrics: dict[str, ComparedMetric]
    notes: list[str]
    """What the verdicts rest on, and how small a difference these rows can show."""
    flipped_by: str | None
    """The column of the samples whose change makes a flip."""
    flips: list[Flip]


class RunAtStep(NamedTuple):
    summary: RunSummary
    step: int | None = None
    """The step, if the user wrote RUN@STEP."""

    def has_samples_of(self, evaluator: str) -> bool:
        steps = self.summary.scored_steps(evaluator)
        return bool(steps) if self.step is None else self.step in steps

    def check_step_was_evaluated(self) -> None:
        run = self.summary.run
        steps = sorted({step for name in self.summary.manifest["evaluators"] for step in run.sample_steps(name)})
        if self.step is not None and self.step not in steps:
            raise GenexpError(f"{run.path} was evaluated at steps {steps}, not {self.step}")

    def evaluation(self, name: str, default_step: int | None, trust_code: bool) -> SavedEvaluation:
        """Return the evaluation at the step that was asked for, or else at the selected step, or else the last."""
        asked = default_step if self.step is None else self.step
        file_steps = self.summary.scored_steps(name)
        if asked is not None and asked not in file_steps and len(file_steps) > 1:
            raise GenexpError(f"{self.summary.run.path} has eval.{name} at steps {list(file_steps)}, not {asked}")
        weights_step = self.summary.best_step if asked is None else asked
        if weights_step is None or weights_step not in file_steps:
            weights_step = max(file_steps)
        return SavedEvaluation(self.summary, name, file_steps[weights_step], trust_code)


def compare_runs(folders: Sequence[Path], step: int | None, trust_code: bool = False) -> list[Comparison]:
    """Compare each later run with the first. A single folder is a sweep, whose two best settings are compared.

    An evaluator class that a run's config names is imported only with `trust_code`.
    """
    if len(folders) == 1:
        return _compare_in_sweep(folders[0], step, trust_code)
    baseline, *candidates = map(open_run_at_step, folders)
    comparisons = []
    for candidate in candidates:
        for name in _comparable_evaluators(baseline, candidate):
            a, b = baseline.evaluation(name, step, trust_code), candidate.evaluation(name, step, trust_code)
            comparisons.append(compare_evaluations([a], [b]))
            if a.summary.run != b.summary.run and (was_trained(a.summary) or was_trained(b.summary)):
                comparisons[-1]["notes"].append(_ABOUT_THESE_WEIGHTS)
    return comparisons


def _compare_in_sweep(sweep: Path, step: int | None, trust_code: bool) -> list[Comparison]:
    """Compare the runner-up, A, with the best setting, B. Each counts by the average over its seeds."""
    best, runner_up, *others = _jobs_by_setting(sweep)
    comparisons = []
    for name in _comparable_evaluators(runner_up[0], best[0]):
        sides = []
        for jobs in (runner_up, best, *others):
            sides.append([job.evaluation(name, step, trust_code) for job in jobs if job.has_samples_of(name)])
        for evaluation in (*sides[0], *sides[1]):
            check_comparable(name, evaluation.summary, best[0].summary)
        comparison = compare_evaluations(sides[0], sides[1], sides[2:])
        if max(map(len, sides)) == 1 and was_trained(best[0].summary):
            for metric in comparison["metrics"].values():
                metric["verdict"] = metric["verdict"].replace("is better", "leads on one seed")
            comparison["notes"].append(_ONE_SEED)
        comparisons.append(comparison)
    return comparisons


def open_run_at_step(folder: Path) -> RunAtStep:
    """Open RUN or RUN@STEP. A folder that really has such an @ in its name is taken as it is."""
    path, _, step = str(folder).rpartition("@")
    if path and step.isdecimal() and not folder.exists():
        return RunAtStep(summarise(RunFolder(Path(path))), int(step))
    return RunAtStep(summarise(RunFolder(folder)))


def _jobs_by_setting(sweep: Path) -> list[list[RunAtStep]]:
    """Return the finished jobs of each setting, best first. The first two start with the same seed if they can."""
    settings = [setting.finished for setting in rank(summarise_jobs(sweep)).settings if setting.finished]
    if len(settings) == 1:  # Only the seed varies, so the two best seeds are compared.
        settings = [[job] for job in settings[0]]
    if len(settings) < 2:
        raise GenexpError("give two run folders, or a sweep with two finished jobs. For a pruned job, name its folder.")
    best, keys = settings[0][0], seed_keys(settings[0] + settings[1])
    settings[1].sort(key=lambda job: any(job.overrides.get(key) != best.overrides.get(key) for key in keys))
    return [[RunAtStep(job) for job in jobs] for jobs in settings]


def print_comparison(comparison: Comparison, most_flips: int) -> None:
    console.say(f"\n{comparison['evaluator']}, {comparison['n']} paired examples")
    for label, run in (("A", comparison["a"]), ("B", comparison["b"])):
        seeds = f", and {run['seeds'] - 1} more with other seeds" if run["seeds"] > 1 else ""
        console.say(f"  {label}: {run['run']} at step {run['step']}{seeds}  {' '.join(run['differs_by'])}".rstrip())
    rows = []
    for name, metric in comparison["metrics"].items():
        if metric["ci_low"] is None:
            interval = f"none: {metric['why_no_interval']}"
        else:
            interval = f"{metric['ci_low']:+.4f} to {metric['ci_high']:+.4f}"
        rows.append([name, metric["a"], metric["b"], metric["difference"], interval, metric["verdict"]])
    console.table(["metric", "A", "B", "B - A", "95% interval", "verdict"], rows)
    for note in comparison["notes"]:
        console.say(note)
    if flips := comparison["flips"]:
        gains = sum(flip["better"] == "b" for flip in flips)
        losses = len(flips) - gains
        console.say(f"By {comparison['flipped_by']}, B does better on {gains} examples and worse on {losses}.")
        for flip in flips[:most_flips]:
            _print_flip(flip)


def _print_flip(flip: Flip) -> None:
    prompt = _shortened(flip["prompt"], keep_end=True)
    console.say(f"\n  #{flip['index']} ({flip['better'].upper()} is better) {prompt}")
    for label, value in (("reference", flip["references"]), ("A", flip["a"]), ("B", flip["b"])):
        if value is not None:
            console.say(f"    {label}: {_shortened(value)}")


def _comparable_evaluators(a: RunAtStep, b: RunAtStep) -> list[str]:
    """Return the evaluators that both runs have samples of. Raise if there is none, or if one differs."""
    names = [name for name in a.summary.manifest["evaluators"] if a.has_samples_of(name) and b.has_samples_of(name)]
    if not names:
        a.check_step_was_evaluated()
        b.check_step_was_evaluated()
        raise GenexpError(f"{a.summary.run.path} and {b.summary.run.path} have no evaluator's samples in common")
    for name in names:
        check_comparable(name, a.summary, b.summary)
    return names


def check_comparable(name: str, a: RunSummary, b: RunSummary) -> None:
    if not have_same_rows(name, a.run, b.run):
        raise GenexpError(f"eval.{name} has other data in {a.run.path} than in {b.run.path}, so they can't be paired")
    if _required_metrics(a.manifest["evaluators"][name]) != _required_metrics(b.manifest["evaluators"][name]):
        raise GenexpError(f"eval.{name} has other metrics in {a.run.path} than in {b.run.path}")


def _required_metrics(declared: dict[str, DeclaredMetric]) -> frozenset[str]:
    """Return the metrics that two runs must both have: not those of subsets, which depend on the data."""
    of_all_rows = frozenset(name for name in declared if not name.startswith(("by/", "macro/", "unseen/")))
    return frozenset(name for name in of_all_rows if name.rpartition("/")[2] not in compat.METRICS_ADDED_SINCE_0_1)


def compare_evaluations(
    all_a: Sequence[SavedEvaluation], all_b: Sequence[SavedEvaluation], others: Sequence[Sequence[SavedEvaluation]] = ()
) -> Comparison:
    """Each side has an evaluation for each of its seeds. The examples that flipped are those of the first."""
    all_a, all_b = on_shared_rows(all_a, all_b)
    a, b = all_a[0], all_b[0]
    samples_a, samples_b = a.samples(), b.samples()
    metrics = compare_metrics(all_a, all_b, others)

    # A subset's metrics can be paired only if the subset holds the same rows in both runs.
    for column, prefixes in _SUBSET_PREFIXES.items():
        pairs = zip(samples_a, samples_b, strict=True)
        if any(sample_a.get(column) != sample_b.get(column) for sample_a, sample_b in pairs):
            metrics = {name: metric for name, metric in metrics.items() if not name.startswith(prefixes)}

    score = score_column(a.declared, samples_a[0])
    varying_keys = varying_overrides([a.summary, b.summary])
    return {
        "evaluator": a.name,
        "n": len(samples_a) - len(a.unanswered),
        "a": _describe_run(all_a, varying_keys),
        "b": _describe_run(all_b, varying_keys),
        "metrics": metrics,
        "notes": _notes(all_a, all_b, others, metrics),
        "flipped_by": score.name if score else None,
        "flips": _flips(samples_a, samples_b, score) if score else [],
    }


def _notes(
    a: Sequence[SavedEvaluation],
    b: Sequence[SavedEvaluation],
    others: Sequence[Sequence[SavedEvaluation]],
    metrics: dict[str, ComparedMetric],
) -> list[str]:
    notes = []
    if left_out := len(a[0].unanswered):
        notes.append(f"{left_out:,} rows are left out on both sides, since a server failed on them.")
    with suppress(NoInterval, StopIteration):
        name = next(iter(metrics))
        other_scores = [[evaluation.metrics().get(name, math.nan) for evaluation in side] for side in others]
        rows = int(a[0].metrics()["n"]) - left_out
        notes.append(describe_sensitivity(name, paired_difference(a, b, name, other_scores), rows))
    hashes = [evaluation.summary.manifest.get("scoring_code", {}).get(evaluation.name) for evaluation in (*a, *b)]
    if len({frozenset(by_file.values()) for by_file in hashes if by_file}) > 1:
        notes.append(_OTHER_CODE)
    opponents = [side.summary.manifest["fingerprints"].get(f"eval.{side.name}.against") for side in (*a, *b)]
    if any(opponent != opponents[0] for opponent in opponents):
        notes.append(_OTHER_OPPONENT)
    if any(metric["verdict"] == "may be chance" for metric in metrics.values()):
        notes.append(_MAY_BE_CHANCE)
    return notes


def _describe_run(evaluations: Sequence[SavedEvaluation], varying_keys: list[str]) -> ComparedRun:
    evaluation = evaluations[0]
    overrides = evaluation.summary.overrides
    return {
        "run": str(evaluation.summary.run.path),
        "step": evaluation.weights_step,
        "differs_by": [f"{key}={overrides[key]}" for key in varying_keys if key in overrides],
        "seeds": len(evaluations),
    }


def _flips(samples_a: list[Sample], samples_b: list[Sample], score: ScoreColumn) -> list[Flip]:
    """Return the examples whose score changed, the largest change first."""
    flips_by_size: list[tuple[float, Flip]] = []
    for a, b in zip(samples_a, samples_b, strict=True):
        if a.get(score.name) is None or b.get(score.name) is None:
            continue
        change = b[score.name] - a[score.name]
        if abs(change) > _SCORE_TOLERANCE:
            flip: Flip = {
                "index": a.index,
                "better": "b" if (change > 0) == score.higher_is_better else "a",
                "prompt": a.prompt,
                "references": a.reference_calls or a.references,
                "a": a.predicted_calls or a.prediction,
                "b": b.predicted_calls or b.prediction,
            }
            flips_by_size.append((abs(change), flip))
    flips_by_size.sort(key=lambda pair: pair[0], reverse=True)
    return [flip for _, flip in flips_by_size]


def _shortened(value: Any, keep_end: bool = False) -> str:
    text = " | ".join(map(str, value)) if isinstance(value, list) else str(value or "")
    text = text.replace("\n", "\\n")
    if len(text) <= _LONGEST_SHOWN:
        return text
    return f"...{text[-_LONGEST_SHOWN:]}" if keep_end else f"{text[:_LONGEST_SHOWN]}..."
