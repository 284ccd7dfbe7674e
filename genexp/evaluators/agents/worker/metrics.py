"""Inspect's own metrics and epoch reducers, applied to the samples of all ranks, and what their intervals need."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from inspect_ai import Task
from inspect_ai.log import EvalResults, EvalSampleReductions
from inspect_ai.scorer import SampleScore, Score, value_to_float

from genexp.evaluation.statistics import draws_of
from genexp.evaluators.agents.protocol import Measured, MetricKind
from genexp.evaluators.agents.worker import upstream

Scores = dict[str, SampleScore]
"""One episode's, by the scorer's name."""

_MEANS = ("accuracy", "mean")
_SPREADS = ("stderr", "bootstrap_stderr", "std", "var", "ci", "ci_wilson")


def results_of(task: Task, episodes: Sequence[Scores]) -> tuple[EvalResults, list[EvalSampleReductions] | None]:
    scored = [scores for scores in episodes if scores]
    return upstream.eval_results(
        len(episodes),
        scored,
        task.epochs_reducer,
        task.scorer,
        task.metrics,
        scorer_names=_scorer_names(task),
        headline_metric=task.headline_metric,
    )


def sample_scores(scores: Mapping[str, Score], sample_id: int | str, metadata: dict[str, Any]) -> Scores:
    return {
        name: SampleScore(score=score, sample_id=sample_id, sample_metadata=metadata) for name, score in scores.items()
    }


def expected(task: Task) -> dict[str, MetricKind]:
    """Return the metrics as far as they can be named before any sample is scored, for `select`.

    Made-up scores bring out names that come from the samples' metadata, as `grouped`'s do. Names that come from the
    scores themselves, as `frequency`'s do, differ between two such trials, and so get a pattern.
    """
    patterns: dict[str, MetricKind] = {f"{name}/*": "other" for name in _scorer_names(task)}
    try:
        if_wrong, if_right = (_values(task, _made_up_scores(task, value)) for value in (0.0, 1.0))
    except Exception:  # The task's own metric needs more of a score than its value.
        return {name: kind for name, (_, kind) in _values(task, []).items()} | patterns
    certain = {name: kind for name, (_, kind) in if_wrong.items() if name in if_right}
    return certain if if_wrong.keys() == if_right.keys() else certain | patterns


def _made_up_scores(task: Task, value: float) -> list[Scores]:
    scores = {}
    for name, scorer in zip(_scorer_names(task), task.scorer or (), strict=True):
        metrics = upstream.ScorerInfo.from_scorer(scorer).metrics
        keys: list[str] = []
        for item in metrics if isinstance(metrics, list) else [metrics]:
            keys += item if isinstance(item, dict) else []
        scores[name] = Score(value=dict.fromkeys(keys, value) if keys else value)
    episodes = [sample_scores(scores, sample.id or 0, sample.metadata or {}) for sample in task.dataset]
    return episodes * (task.epochs or 1)


def main_score(scores: Mapping[str, Score], metrics: Mapping[str, MetricKind]) -> dict[str, Any]:
    """Return the columns by which the report calls an episode right or wrong: those of its first scorer."""
    for name, score in scores.items():
        value: Any = score.value
        if isinstance(value, Mapping):
            key, value = next(iter(value.items()), ("", None))
            name = f"{name}/{key}"
        columns: dict[str, Any] = {"reason": score.explanation} if score.explanation else {}
        if isinstance(value, str | int | float) and math.isfinite(number := value_to_float()(value)):
            own_metrics = [metric for metric in metrics if metric.startswith(f"{name}/") and "*" not in metric]
            columns |= {"score": number, "score_metric": own_metrics[0] if own_metrics else name}
        return columns
    return {}


def measure(task: Task, rows: Sequence[Mapping[str, Any]], resamples: int) -> dict[str, Measured]:
    """Return each metric of these rows. A sample with all its epochs is one draw, unless it is part of a cluster."""
    by_id: dict[Any, list[Scores]] = defaultdict(list)
    cluster_by_id: dict[Any, int] = {}
    for row in rows:
        scores = {name: Score.model_validate(score) for name, score in row["scores"].items()}
        by_id[row["id"]].append(sample_scores(scores, row["id"], row["metadata"]))
        cluster_by_id.setdefault(row["id"], row["cluster"])
    samples, clusters = list(by_id.values()), list(cluster_by_id.values())
    named = _values(task, [scores for epochs in samples for scores in epochs])
    measured = {name: Measured(value, kind) for name, (value, kind) in named.items()}
    if not resamples or len(set(clusters)) < 2:
        return measured

    draws = list(draws_of(len(samples), resamples, clusters))
    alone = [_values(task, epochs) if any(epochs) else {} for epochs in samples] if _has_kind(measured, "mean") else []
    others = []
    for name, (value, kind) in named.items():
        if kind == "spread" or not math.isfinite(value):
            continue
        by_sample = np.array([values.get(name, (math.nan,))[0] for values in alone if kind == "mean"])
        is_scored = ~np.isnan(by_sample)
        if not (is_scored.any() and math.isclose(by_sample[is_scored].mean(), value, abs_tol=1e-9)):
            others.append(name)
        elif is_scored.all():
            measured[name] = measured[name]._replace(by_sample=by_sample.tolist())
        elif is_scored.sum() > 1:
            # Unscored samples keep their places in the draws, so that two runs can still be compared pair by pair.
            counts = np.array(draws)[:, is_scored]
            totals = counts.sum(axis=1)
            means = np.where(totals > 0, counts @ by_sample[is_scored] / totals.clip(min=1), value)
            measured[name] = measured[name]._replace(resampled=means.tolist())
    if others:
        with suppress(Exception):  # If resampling fails, the metrics are still reported, without intervals.
            measured |= _bootstrapped(task, samples, draws, {name: measured[name] for name in others})
    return measured


def _has_kind(measured: Mapping[str, Measured], kind: MetricKind) -> bool:
    return any(item.kind == kind for item in measured.values())


def _bootstrapped(
    task: Task, samples: Sequence[list[Scores]], draws: Sequence[np.ndarray], wanted: Mapping[str, Measured]
) -> dict[str, Measured]:
    series: dict[str, list[float]] = {name: [] for name in wanted}
    for counts in draws:
        values = _values(task, list(_drawn(samples, counts)))
        for name in wanted:
            series[name].append(values.get(name, (math.nan,))[0])
    bootstrapped = {}
    for name, measured in wanted.items():
        low, high = np.percentile(series[name], [2.5, 97.5])
        # Resamples repeat samples, which shifts a metric such as a count of distinct answers. It gets no interval.
        if low - 1e-9 <= measured.value <= high + 1e-9:
            bootstrapped[name] = measured._replace(resampled=series[name])
    return bootstrapped


def _drawn(samples: Sequence[list[Scores]], counts: np.ndarray) -> Iterator[Scores]:
    """Each copy of a sample needs an id of its own, or a reducer would take the copies for its epochs."""
    for position, number in enumerate(np.repeat(np.arange(len(samples)), counts).tolist()):
        for scores in samples[number]:
            yield {name: score.model_copy(update={"sample_id": position}) for name, score in scores.items()}


def _values(task: Task, episodes: Sequence[Scores]) -> dict[str, tuple[float, MetricKind]]:
    """Return the metrics as `<scorer>[/<key>][/<reducer>]/<metric>`. A reducer is named only if there are several."""
    results, _ = results_of(task, episodes)
    named: dict[str, tuple[float, MetricKind]] = {}
    for score in results.scores:
        path = [score.scorer] if score.name == score.scorer else [score.scorer, score.name]
        if score.reducer and len(task.epochs_reducer or ()) > 1:
            path.append(score.reducer)
        for key, metric in score.metrics.items():
            function = (metric.group or metric.name).rpartition("/")[2]
            kind: MetricKind = "mean" if function in _MEANS else "spread" if function in _SPREADS else "other"
            value = math.nan if metric.value is None else float(metric.value)
            named.setdefault("/".join([*path, key]), (value, kind))
    return named


def _scorer_names(task: Task) -> list[str]:
    names: list[str] = []
    for scorer in task.scorer or ():
        names.append(upstream.unique_scorer_name(scorer, names))
    return names
