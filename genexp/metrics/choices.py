"""What the scores of a question's choices say of their probabilities."""

import math
from collections.abc import Sequence


def are_loglikelihoods(scores: Sequence[float]) -> bool:
    """False for saved scores above 0, such as probabilities, and for the stand-ins of a pick: one 0, and -1 else."""
    are_stand_ins = sorted(scores) == [-1.0] * (len(scores) - 1) + [0.0]
    return max(scores) <= 0 and not are_stand_ins


def choice_probabilities(scores: Sequence[float]) -> list[float] | None:
    """Return each choice's probability among these choices, or None if the scores don't tell it."""
    if not scores or any(map(math.isnan, scores)) or not math.isfinite(max(scores)):
        return None
    if are_loglikelihoods(scores):
        weights = [math.exp(score - max(scores)) for score in scores]
        total = sum(weights)
        return [weight / total for weight in weights]
    are_probabilities = min(scores) >= 0 and math.isclose(sum(scores), 1, abs_tol=0.01)
    return list(scores) if are_probabilities else None
