"""Whether a sweep has a winner, and how small a difference it could have shown. docs/sweeps.md has the method."""

import math
import statistics

from genexp.metrics.differences import POWER, Difference
from genexp.metrics.intervals import NoInterval
from genexp.reporting.pairing import is_tie, paired_difference
from genexp.reporting.ranking import Ranking, Setting
from genexp.reporting.shared_rows import on_shared_rows
from genexp.reporting.summary import RunSummary


def verdict_of(ranking: Ranking) -> str:
    """Test the best setting against the runner-up, weighing the rows and the seeds together, and say what follows."""
    means = {}
    for position, setting in enumerate(ranking.settings):
        spread = setting.spread(ranking.key)
        if spread and not math.isnan(spread.mean):
            means[position] = spread.mean
    if len(means) == 1 and any(job.status == "pruned" for job in ranking.jobs if job not in ranking.settings[0].jobs):
        return f"Only {ranking.settings[0].label} finished. Pruned jobs were clearly behind when they stopped."
    if ranking.key is None or len(means) < 2:
        return ""
    best, runner_up, *others = (ranking.settings[position] for position in means)
    best_mean, second_mean, *_ = means.values()
    _, evaluator, metric = ranking.key.split("/", 2)
    sides = on_shared_rows(best.evaluations.get(evaluator, []), runner_up.evaluations.get(evaluator, []))
    left_out = len(sides[0][0].unanswered) if all(sides) else 0
    if left_out:
        best_is_higher = best.finished[0].declared[ranking.key] == "higher"
        best_mean, second_mean = (statistics.fmean(seed.metrics()[metric] for seed in side) for side in sides)
        if not (is_tie(best_mean - second_mean) or (best_mean > second_mean) == best_is_higher):
            return (
                f"No winner: {best.label} is first, but not on the rows that {runner_up.label} has answers to as well."
            )
    lead = abs(best_mean - second_mean)

    tie = f"No winner: {best.label} and {runner_up.label} tie, at {best_mean:.4g}." if is_tie(lead) else ""
    try:
        difference = _lead_with_uncertainty(best, runner_up, others, ranking.key)
    except NoInterval as reason:
        return tie or f"No winner is called: {best.label} leads, but its lead has no interval, since {reason}."
    rows = int(best.evaluations[evaluator][0].metrics()["n"]) - left_out
    sensitivity = describe_sensitivity(metric, difference, rows)
    if tie:
        return f"{tie} {sensitivity}"

    low, high = sorted(bound if best_mean > second_mean else -bound for bound in difference.interval)
    margin = f"it leads {runner_up.label} by {lead:.4g} (95% interval {low:+.4g} to {high:+.4g})."
    knows_seeds = any(len(setting.finished) > 1 for setting in (best, runner_up, *others))
    if was_trained(best.finished[0]) and not knows_seeds:
        advice = "One seed doesn't show how much training varies by chance. Sweep over `seed` too."
        return f"No winner is called: {best.label} is first, and on these rows {margin} {advice} {sensitivity}"
    if difference.is_significant:
        return f"{best.label} wins: {margin} {sensitivity}"
    return f"No winner: {best.label} is first, but {margin} {sensitivity}"


def _lead_with_uncertainty(best: Setting, runner_up: Setting, others: list[Setting], key: str) -> Difference:
    _, evaluator, metric = key.split("/", 2)
    sides = [setting.evaluations.get(evaluator, []) for setting in (runner_up, best)]
    if not all(sides):
        raise NoInterval("a setting has no samples")
    jobs = [evaluation.summary for side in sides for evaluation in side]
    if len({job.rows_fingerprint(evaluator) for job in jobs}) > 1:
        raise NoInterval("the settings were scored on different rows")
    other_scores = [[job.selected[key] for job in setting.finished if key in job.selected] for setting in others]
    return paired_difference(sides[0], sides[1], metric, other_scores)


def was_trained(job: RunSummary) -> bool:
    """Whether a seed matters beyond what the rows show. Sampling alone varies row by row, so the rows cover that."""
    return job.run.config().get("mode", "train") not in ("eval", "score")


def describe_sensitivity(metric: str, difference: Difference, rows: int) -> str:
    """Say which difference these rows can detect, and how many rows one and two points would take."""
    seeds = " and seeds" if difference.seed_variance else ""
    smallest = difference.smallest_detectable
    text = (
        f"These {rows:,} rows{seeds} can detect a difference of {smallest:.3g} in {metric} ({POWER:.0%} of the time)."
    )
    if difference.span is None:
        return text
    # On a scale of 0 to 1, or of -1 to 1, a point is a hundredth. On one of 0 to 100 it is 1.
    point = 1 if difference.span == 100 else 0.01
    if difference.rows_needed(2 * point, rows) is None:
        return f"{text} A difference of {point:g} or {2 * point:g} needs more seeds."
    needs = []
    for size in (point, 2 * point):
        count = difference.rows_needed(size, rows)
        needs.append(f"{size:g} needs {'more seeds' if count is None else f'about {count:,} rows'}")
    return f"{text} A difference of {needs[0]}, and one of {needs[1]}."
