"""When is a setting so clearly behind a rival that it should stop training? docs/pruning.md has the error rates.

A "gap" here is how far the rival is ahead, whichever way the metric is better.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from genexp.metrics.differences import SIGNIFICANCE, Difference


def significance_level(previous_step: int, step: int, last_step: int, rival_count: int) -> float:
    """Return the p-value below which a gap counts, at one evaluation and against one rival.

    A job is tested again and again, so all its tests share one error rate, as in Bonferroni's correction. Each
    evaluation gets the share of the training steps since the one before, and divides it among the rivals.
    """
    return SIGNIFICANCE * (step - previous_step) / last_step / rival_count


def with_assumed_seed_noise(difference: Difference, standard_errors: Sequence[float]) -> Difference:
    """Widen the difference of two scores where no setting has several seeds, so that their spread can't be measured.

    Paired rows alone would tell any two seeds of one setting apart. So a seed is assumed to move each score by that
    score's own standard error.
    """
    assumed_variance = sum(error**2 for error in standard_errors)
    # The paired rows' variance already holds what a seed changes in single rows.
    return replace(difference, seed_variance=max(0.0, assumed_variance - difference.row_variance))


def is_catching_up(gap_by_step: Mapping[int, float], step: int, last_step: int) -> bool:
    """Whether the gap would be closed by the last step, if it kept shrinking as over the latter half of the steps.

    Learning slows down, so the gap is extrapolated against the logarithm of the step.
    """
    earlier_steps = [earlier for earlier in gap_by_step if 0 < earlier < step]
    if not earlier_steps:
        return False
    start = min(earlier_steps, key=lambda earlier: abs(earlier - step / 2))
    pace = (gap_by_step[start] - gap_by_step[step]) / math.log(step / start)
    return pace * math.log(last_step / step) >= gap_by_step[step]
