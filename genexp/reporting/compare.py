"""The `compare` command: how runs' scores differ, with paired confidence intervals and the examples that changed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from genexp import compat
from genexp.core.errors import GenexpError
from genexp.evaluation.base import Evaluator
from genexp.evaluation.sample import Sample
from genexp.reporting.pairing import Difference, Draws, SavedEvaluation, ScoreColumn, paired_differences, score_column
from genexp.reporting.ranking import rank, seed_keys
from genexp.reporting.summary import RunSummary, summarise, summarise_jobs, varying_overrides
from genexp.runs.folder import RunFolder
from genexp.runs.records import DeclaredMetric
from genexp.tracking import console

_RESAMPLES = 2000
_LONGEST_SHOWN = 120
# A smaller change in an example's score is rounding.
_SCORE_TOLERANCE = 1e-9
# For each column that divides the samples into subsets, how the names of those subsets' metrics start.
_SUBSET_PREFIXES = {"seen_in_training": ("unseen/",), "group": ("by/", "macro/")}


class ComparedRun(TypedDict):
    run: str
    step: int
    differs_by: list[str]
    """This run's overrides that the other run doesn't share."""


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
    metrics: dict[str, Difference]
    flipped_by: str | None
    """The column of the samples whose change makes a flip."""
    flips: list[Flip]


class _RunAtStep(NamedTuple):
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

    def evaluation(self, name: str, default_step: int | None) -> SavedEvaluation:
        """Return the evaluation at the step that was asked for, or else at the selected step, or else the last."""
        asked = default_step if self.step is None else self.step
        file_steps = self.summary.scored_steps(name)
        if asked is not None and asked not in file_steps and len(file_steps) > 1:
            raise GenexpError(f"{self.summary.run.path} has eval.{name} at steps {list(file_steps)}, not {asked}")
        weights_step = self.summary.best_step if asked is None else asked
        if weights_step is None or weights_step not in file_steps:
            weights_step = max(file_steps)
        return SavedEvaluation(self.summary, name, file_steps[weights_step])


def compare_runs(folders: Sequence[Path], step: int | None, trust_code: bool = False) -> list[Comparison]:
    """Compare each later run with the first. A single folder is a sweep, whose two best settings are compared.

    An evaluator class that a run's config names is imported only with `trust_code`.
    """
    baseline, *candidates = _runner_up_and_best(folders[0]) if len(folders) == 1 else map(_open_run, folders)
    comparisons = []
    for candidate in candidates:
        names = _shared_evaluators(baseline, candidate)
        for name in names:
            _check_comparable(name, baseline.summary, candidate.summary)
        for name in names:
            comparisons.append(_compare(baseline.evaluation(name, step), candidate.evaluation(name, step), trust_code))
    return comparisons


def _open_run(folder: Path) -> _RunAtStep:
    """Open RUN or RUN@STEP. A folder that really has such an @ in its name is taken as it is."""
    path, _, step = str(folder).rpartition("@")
    if path and step.isdecimal() and not folder.exists():
        return _RunAtStep(summarise(RunFolder(Path(path))), int(step))
    return _RunAtStep(summarise(RunFolder(folder)))


def _runner_up_and_best(sweep: Path) -> list[_RunAtStep]:
    """Return a job of the second-best setting and the best job of the best one, with the same seed if possible."""
    jobs_by_setting = [setting.finished for setting in rank(summarise_jobs(sweep)).settings if setting.finished]
    if len(jobs_by_setting) == 1:  # Only the seed varies, so the two best seeds are compared.
        jobs_by_setting = [[job] for job in jobs_by_setting[0]]
    if len(jobs_by_setting) < 2:
        raise GenexpError("give two run folders, or a sweep with two finished jobs")
    best_jobs, runner_up_jobs = jobs_by_setting[:2]
    best = best_jobs[0]
    keys = seed_keys(best_jobs + runner_up_jobs)
    for job in runner_up_jobs:
        if all(job.overrides.get(key) == best.overrides.get(key) for key in keys):
            return [_RunAtStep(job), _RunAtStep(best)]
    return [_RunAtStep(runner_up_jobs[0]), _RunAtStep(best)]


def print_comparison(comparison: Comparison, most_flips: int) -> None:
    console.say(f"\n{comparison['evaluator']}, {comparison['n']} paired examples")
    for label, run in (("A", comparison["a"]), ("B", comparison["b"])):
        console.say(f"  {label}: {run['run']} at step {run['step']}  {' '.join(run['differs_by'])}".rstrip())
    rows = []
    for name, metric in comparison["metrics"].items():
        interval = None if metric["ci_low"] is None else f"{metric['ci_low']:+.4f} to {metric['ci_high']:+.4f}"
        rows.append([name, metric["a"], metric["b"], metric["difference"], interval, metric["verdict"]])
    console.table(["metric", "A", "B", "B - A", "95% interval", "verdict"], rows)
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


def _shared_evaluators(a: _RunAtStep, b: _RunAtStep) -> list[str]:
    """Return the evaluators that both runs have samples of. It is an error if there is none."""
    names = [name for name in a.summary.manifest["evaluators"] if a.has_samples_of(name) and b.has_samples_of(name)]
    if not names:
        a.check_step_was_evaluated()
        b.check_step_was_evaluated()
        raise GenexpError(f"{a.summary.run.path} and {b.summary.run.path} have no evaluator's samples in common")
    return names


def _check_comparable(name: str, a: RunSummary, b: RunSummary) -> None:
    data_key = f"eval.{name}.data"
    if a.manifest["fingerprints"][data_key]["rows"] != b.manifest["fingerprints"][data_key]["rows"]:
        raise GenexpError(f"eval.{name} has other data in {a.run.path} than in {b.run.path}, so they can't be paired")
    if _required_metrics(a.manifest["evaluators"][name]) != _required_metrics(b.manifest["evaluators"][name]):
        raise GenexpError(f"eval.{name} has other metrics in {a.run.path} than in {b.run.path}")


def _required_metrics(declared: dict[str, DeclaredMetric]) -> frozenset[str]:
    """Return the metrics that two runs must both have: not those of subsets, which depend on the data."""
    of_all_rows = frozenset(name for name in declared if not name.startswith(("by/", "macro/", "unseen/")))
    return of_all_rows.difference(compat.METRICS_ADDED_SINCE_0_1)


def _compare(a: SavedEvaluation, b: SavedEvaluation, trust_code: bool) -> Comparison:
    samples_a, samples_b = a.samples(), b.samples()
    evaluator = a.rebuild_evaluator(trust_code)
    metrics = paired_differences(a, b, _draws(a, evaluator), _draws(b, evaluator))

    # A subset's metrics can be paired only if the subset holds the same rows in both runs.
    for column, prefixes in _SUBSET_PREFIXES.items():
        pairs = zip(samples_a, samples_b, strict=True)
        if any(sample_a.get(column) != sample_b.get(column) for sample_a, sample_b in pairs):
            metrics = {name: metric for name, metric in metrics.items() if not name.startswith(prefixes)}

    score = score_column(a.declared, samples_a[0])
    varying_keys = varying_overrides([a.summary, b.summary])
    return {
        "evaluator": a.name,
        "n": len(samples_a),
        "a": _describe_run(a, varying_keys),
        "b": _describe_run(b, varying_keys),
        "metrics": metrics,
        "flipped_by": score.name if score else None,
        "flips": _flips(samples_a, samples_b, score) if score else [],
    }


def _draws(evaluation: SavedEvaluation, evaluator: Evaluator | None) -> Draws:
    """Resample with the evaluator. Without one, use the saved resamples, or else resample the plain means."""
    saved = evaluation.saved_draws()
    if evaluator:
        return {**saved, **evaluation.fresh_draws(evaluator, _RESAMPLES)}
    return saved or evaluation.draws_of_means(_RESAMPLES)


def _describe_run(evaluation: SavedEvaluation, varying_keys: list[str]) -> ComparedRun:
    overrides = evaluation.summary.overrides
    return {
        "run": str(evaluation.summary.run.path),
        "step": evaluation.weights_step,
        "differs_by": [f"{key}={overrides[key]}" for key in varying_keys if key in overrides],
    }


def _flips(samples_a: list[Sample], samples_b: list[Sample], score: ScoreColumn) -> list[Flip]:
    """Return the examples whose score changed, the largest change first."""
    flips_by_size: list[tuple[float, Flip]] = []
    for a, b in zip(samples_a, samples_b, strict=True):
        if a[score.name] is None or b[score.name] is None:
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
