"""Which of an evaluator's metrics stand for it as a whole, where there is room for only a few."""

from collections.abc import Sequence

from genexp.evaluation.presentation import Presentation
from genexp.evaluation.subsets import GROUP, MACRO, UNSEEN


def headline_metrics(scores: Sequence[str], presentation: Presentation) -> list[str]:
    """Return the evaluator's first score, or the first of each of its headlines, such as lm-eval's groups.

    `scores` are the names of its metrics that have a direction. Where no headline has a score of its own, as under an
    lm-eval tag, every task stands for itself.
    """
    of_all_rows = [name for name in scores if not name.startswith((GROUP, MACRO, UNSEEN))]
    if not presentation.headlines:
        return of_all_rows[:1]
    prefixes = [prefix for prefix in presentation.headlines if any(name.startswith(prefix) for name in of_all_rows)]
    if not prefixes:
        prefixes = list(dict.fromkeys("".join(name.partition("/")[:2]) for name in of_all_rows))
    return [next(name for name in of_all_rows if name.startswith(prefix)) for prefix in prefixes]


def is_of_a_part(name: str, presentation: Presentation) -> bool:
    """Whether the metric is of one group, or of one of the subtasks that make up a headline's score."""
    if name.startswith(GROUP):
        return True
    headlines = tuple(presentation.headlines)
    return bool(headlines) and not name.removeprefix(MACRO).removeprefix(UNSEEN).startswith(headlines)
