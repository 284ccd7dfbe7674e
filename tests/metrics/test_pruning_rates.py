"""How often pruning's test finds a gap, in seeded simulations. Pruning's other conditions can only spare a job."""

import numpy as np
import pytest

from genexp.metrics.differences import difference_of_means, pooled_variance
from genexp.metrics.pruning import significance_level, with_assumed_seed_noise
from genexp.metrics.row_mean import RowMean

pytestmark = pytest.mark.reference

ROWS, RIVALS, STEPS, LAST_STEP = 500, 3, range(10, 100, 10), 100


def row_scores(generator, metric, seeds, seed_deviation, handicap):
    """Return scores by evaluation, setting, seed and row. The first setting's are lower by `handicap`."""
    shape = (len(STEPS), 1 + RIVALS, seeds, ROWS)
    levels = 0.5 + generator.normal(scale=seed_deviation, size=(1 + RIVALS, seeds, 1))
    levels[0] -= handicap
    if metric == "smooth":  # As with a loss, rows differ far more from each other than from run to run.
        return levels + generator.normal(scale=0.5, size=ROWS) + generator.normal(scale=0.05, size=shape)
    # One row in five gets a new difficulty in each evaluation.
    difficulty = np.where(generator.random(shape) < 0.2, generator.random(shape), generator.random(ROWS))
    return (difficulty < levels).astype(float)


def is_behind(scores, step, scale):
    """Test the first setting against each other one, given one evaluation's scores by setting, seed and row."""
    own, *rivals = (RowMean.of(setting.mean(axis=0), range(ROWS)) for setting in scores)
    variance, degrees_of_freedom = pooled_variance(scores.mean(axis=2).tolist())
    for rival in rivals:
        if rival.value <= own.value:
            continue
        difference = difference_of_means(own, rival, scale)
        if degrees_of_freedom:
            difference = difference.with_seeds(2 * variance / scores.shape[1], degrees_of_freedom)
        else:
            difference = with_assumed_seed_noise(difference, [own.variance**0.5, rival.variance**0.5])
        if difference.p_value < significance_level(step - STEPS.step, step, LAST_STEP, RIVALS):
            return True
    return False


def share_found_behind(sweeps, metric, seeds, seed_deviation, handicap=0):
    generator, scale = np.random.default_rng(0), (0, 1) if metric == "accuracy" else None
    count = 0
    for _ in range(sweeps):
        evaluations = row_scores(generator, metric, seeds, seed_deviation, handicap)
        count += any(is_behind(scores, step, scale) for scores, step in zip(evaluations, STEPS, strict=True))
    print(f"{metric}, {seeds} seeds with deviation {seed_deviation}, {handicap} behind: {count / sweeps:.1%}")
    return count / sweeps


@pytest.mark.parametrize("metric", ["accuracy", "smooth"])
@pytest.mark.parametrize(("seeds", "seed_deviation"), [(1, 0), (1, 0.015), (2, 0.015), (2, 0.1)])
def test_an_equal_setting_is_seldom_found_behind(metric, seeds, seed_deviation):
    assert share_found_behind(400, metric, seeds, seed_deviation) <= 0.05


@pytest.mark.parametrize("seeds", [1, 2])
@pytest.mark.parametrize(("handicap", "least_share"), [(0.05, 0.05), (0.1, 0.7), (0.15, 0.95)])
def test_a_worse_setting_is_found_behind(seeds, handicap, least_share):
    assert share_found_behind(100, "accuracy", seeds, 0.01, handicap) >= least_share
