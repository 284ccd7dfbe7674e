"""The texts of the warnings about a run's scores. The console and the report both take them from here.

In each function, `metrics` are one evaluator's, without `eval/<name>/` before their names.
"""

from collections.abc import Mapping

from genexp.evaluation.presentation import ALERT_FROM_SHARE, Presentation
from genexp.evaluation.unanswered import FAILED, UNANSWERED_ROWS


def about_scores(name: str, metrics: Mapping[str, float], presentation: Presentation) -> dict[str, str]:
    """Return the warnings of one evaluation, each under the metric that set it off."""
    warnings = {}
    for metric, description in presentation.all_alerts.items():
        if metrics.get(metric, 0) >= ALERT_FROM_SHARE:
            warnings[metric] = f"eval.{name}: {metrics[metric]:.0%} {description}"
    if unanswered := metrics.get(UNANSWERED_ROWS):
        warnings[FAILED] = (
            f"eval.{name}: the server failed on {unanswered:,.0f} of the {metrics['n']:,.0f} rows, which are left out "
            "of its scores. The samples have the errors."
        )
    if metrics.get("too_long", 0) >= ALERT_FROM_SHARE * metrics.get("n", 1):
        warnings["too_long"] = (
            f"eval.{name}: {metrics['too_long']:,.0f} rows are over the length limit and were cut or left out, and "
            f"{metrics['n']:,.0f} are scored. Its scores are not those of the whole data."
        )
    return warnings


def about_ceiling(name: str, metrics: Mapping[str, float]) -> list[str]:
    if metrics.get("ceiling", 1) == 1:
        return []
    return [
        f"eval.{name}: a model that wrote every reference would score {metrics['ceiling']:.4g}. "
        "`mode=preview` shows which step loses the rest."
    ]


def about_overlap(name: str, metrics: Mapping[str, float]) -> list[str]:
    seen = metrics.get("seen_in_training")
    if not seen:
        return []
    consequence = "Its `unseen/` metrics leave them out." if seen < metrics["n"] else "Nothing is held out."
    return [f"eval.{name}: {seen:,.0f} of its {metrics['n']:,.0f} rows occur in the training data. {consequence}"]


def about_training_data(counts: Mapping[str, int]) -> list[str]:
    if counts.get("train_too_long", 0) < ALERT_FROM_SHARE * counts.get("train_rows", 1):
        return []
    return [
        f"data: {counts['train_too_long']:,} rows don't fit `max_length` and were cut or left out, which is a large "
        f"share: {counts['train_rows']:,} sequences are trained on."
    ]
