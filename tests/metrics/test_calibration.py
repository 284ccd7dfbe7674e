"""Seeded simulations of how often intervals cover the truth, and how often a winner is called."""

import numpy as np
import pytest
import scipy.stats

from genexp.metrics.differences import difference_of_means, pooled_variance, significant_together, typical_difference
from genexp.metrics.intervals import SHARE, NoInterval, interval_of_mean, interval_of_resamples
from genexp.metrics.row_mean import RowMean
from genexp.metrics.variation import Variation, paired

TRIALS = 600
SCORES = (0.02, 0.15, 0.5, 0.98)


def plain(values, first_row=0):
    return RowMean.of(values, first_row + np.arange(len(values)))


def macro(random, sizes, chances):
    chances = np.broadcast_to(chances, len(sizes))
    groups = [plain(random.random(size) < chances[number], 1000 * number) for number, size in enumerate(sizes)]
    return RowMean.stratified(groups, [1 / len(sizes)] * len(sizes))


def right_or_wrong(rows):
    return lambda random, score: interval_of_mean(plain(random.random(rows) < score), SHARE)


def partial_credit(random, score):
    return interval_of_mean(plain(random.beta(score, 1 - score, 20)), SHARE)


def clustered(random, score):
    right = random.random(60) < np.repeat(random.beta(score, 1 - score, 15), 4)
    return interval_of_mean(RowMean.of(right, np.arange(60) // 4), SHARE)


def resampled(random, score):
    right = random.random(20) < score
    return interval_of_resamples(right.mean(), right[random.integers(20, size=(500, 20))].mean(axis=1), 20, SHARE)


def groups_of(*sizes):
    return lambda random, score: interval_of_mean(macro(random, sizes, score), SHARE)


def unlike_groups(random, score):
    room = 0.9 * min(score, 1 - score)
    return interval_of_mean(macro(random, (10, 10), (score - room, score + room)), SHARE)


def gain(rows, lost):
    """B wins a share `score` more of the rows than it loses."""

    def interval(random, score):
        draw, losses = random.random(rows), lost * (1 - score)
        return difference_of_means(plain(draw > 1 - losses), plain(draw < score + losses), SHARE).interval

    return interval


def gain_in_groups(random, score):
    sizes = (1, 1, 2, 6, 10)
    return difference_of_means(macro(random, sizes, 0), macro(random, sizes, score), SHARE).interval


INTERVALS = {
    "20 rows": right_or_wrong(20),
    "100 rows": right_or_wrong(100),
    "partial credit": partial_credit,
    "clusters": clustered,
    "resampled": resampled,
    "groups of one": groups_of(*[1] * 20),
    "unequal groups": groups_of(2, 8, 10),
    "unlike groups": unlike_groups,
    "gain on 20 rows": gain(20, 0.3),
    "gain on 100 rows": gain(100, 0.02),
    "gain in groups": gain_in_groups,
}


@pytest.mark.parametrize("kind", INTERVALS)
def test_an_interval_covers_the_truth(kind):
    random, rates = np.random.default_rng(0), []
    for centre in SCORES:
        truths = random.uniform(centre - 0.01, centre + 0.01, TRIALS)
        intervals = [INTERVALS[kind](random, truth) for truth in truths]
        assert min(high - low for low, high in intervals) > 0.02
        rates.append(np.mean([low <= truth <= high for truth, (low, high) in zip(truths, intervals, strict=True)]))
    print(kind, np.round(rates, 3))
    assert min(rates) >= 0.92


def test_a_skewed_mean_with_no_scale_is_covered():
    random = np.random.default_rng(0)
    intervals = [interval_of_mean(plain(random.normal(size=20) ** 2), None) for _ in range(2000)]
    assert np.mean([low <= 1 <= high for low, high in intervals]) >= 0.92


@pytest.mark.parametrize(("right", "rows"), [(0, 6), (1, 20), (37, 100), (96, 96)])
def test_right_or_wrong_rows_get_scipys_wilson_interval(right, rows):
    expected = scipy.stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert interval_of_mean(plain(np.arange(rows) < right), SHARE) == pytest.approx(tuple(expected))


def test_an_interval_of_many_varied_rows_is_no_wider_than_students():
    values = np.random.default_rng(0).beta(2, 3, 400)
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert interval_of_mean(plain(values), SHARE) == pytest.approx(tuple(expected), abs=0.001)
    other = values + np.random.default_rng(1).normal(0.1, 0.3, 400)
    expected = scipy.stats.ttest_rel(other, values).confidence_interval()
    assert difference_of_means(plain(values), plain(other), None).interval == pytest.approx(tuple(expected))


def test_rows_that_agree_on_no_known_scale_get_no_interval():
    with pytest.raises(NoInterval, match="all agree"):
        interval_of_mean(plain([7.0] * 5), None)
    with pytest.raises(NoInterval, match="all agree"):
        interval_of_resamples(7.0, np.full(500, 7.0), 5, None)
    with pytest.raises(NoInterval, match="all agree"):
        difference_of_means(plain([1.0, 2.0, 3.0]), plain([3.0, 4.0, 5.0]), None)


def winner_is_called(random, lifts, seeds, rows, seed_spread):
    """Simulate a sweep whose settings raise the odds of each row by `lifts`, and decide as its verdict does."""
    difficulty, settings = random.normal(0, 2, rows), []
    for lift in lifts:
        # A setting suits some rows better than others, whatever the seed.
        odds = difficulty + lift + random.normal(0, 1, rows)
        jobs = [plain(random.logistic(size=rows) < odds + random.normal(0, seed_spread)) for _ in range(seeds)]
        settings.append([Variation(value=job.value, draws=rows, scale=SHARE, mean=job) for job in jobs])
    scores = [[job.value for job in jobs] for jobs in settings]
    *_, runner_up, best = np.argsort(np.mean(scores, axis=1))
    difference = paired(settings[runner_up], settings[best])
    if seeds > 1:
        variance, degrees_of_freedom = pooled_variance(scores)
        difference = difference.with_seeds(variance * 2 / seeds, degrees_of_freedom)
    return difference.is_significant


@pytest.mark.parametrize(
    ("settings", "seeds", "rows", "seed_spread"),
    [
        (2, 1, 200, 0),
        (2, 2, 50, 0),
        (2, 2, 200, 0.3),
        (2, 2, 1000, 0.2),
        (2, 2, 1000, 0.5),
        (2, 3, 200, 1),
        (8, 2, 200, 0.3),
    ],
)
def test_equal_settings_rarely_have_a_winner(settings, seeds, rows, seed_spread):
    random = np.random.default_rng(0)
    rate = np.mean([winner_is_called(random, [0] * settings, seeds, rows, seed_spread) for _ in range(1500)])
    print(settings, seeds, rows, seed_spread, rate)
    assert rate <= 0.06


@pytest.mark.parametrize(("lift", "seeds", "least"), [(0.36, 2, 0.15), (0.72, 2, 0.6), (0.72, 3, 0.85), (1.5, 2, 0.95)])
def test_a_clear_win_is_called(lift, seeds, least):
    """These lifts are worth about 5, 10 and 20 points, and a seed's spread about 1.5."""
    random = np.random.default_rng(0)
    rate = np.mean([winner_is_called(random, [0, lift], seeds, 500, 0.1) for _ in range(400)])
    print(lift, seeds, rate)
    assert rate >= least


def test_among_many_equal_groups_a_finding_is_as_rare_as_in_one():
    random, findings = np.random.default_rng(0), []
    for _ in range(300):
        pairs = random.random((20, 2, 50)) < 0.5
        p_values = {group: difference_of_means(plain(a), plain(b), SHARE).p_value for group, (a, b) in enumerate(pairs)}
        findings.append(bool(significant_together(p_values)))
    print(np.mean(findings))
    assert np.mean(findings) <= 0.06
    assert significant_together({"clear": 0.001, "chance": 0.04, "none": 0.5}) == {"clear"}


def test_the_rows_needed_for_a_difference_find_it_four_times_in_five():
    rows = typical_difference(1000).rows_needed(0.02, 1000)
    assert typical_difference(rows).smallest_detectable == pytest.approx(0.02, rel=0.01)
    random, found = np.random.default_rng(0), []
    for _ in range(400):
        draw = random.random(rows)  # a fifth of the rows change, 11% for the better
        found.append(difference_of_means(plain(draw > 0.91), plain(draw < 0.11), SHARE).is_significant)
    assert np.mean(found) == pytest.approx(0.8, abs=0.06)
