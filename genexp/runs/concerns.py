"""What a reader must know before trusting a run's scores. The console and the report say the same."""

from collections.abc import Mapping

_LARGE_SHARE = 0.1


def about_evaluator(name: str, metrics: Mapping[str, float]) -> list[str]:
    """`metrics` go by their own names, without the evaluator's."""
    concerns = []
    if (share := metrics.get("truncated", 0)) >= _LARGE_SHARE:
        concerns.append(
            f"eval.{name}: {share:.0%} of the answers were cut off at `generate.max_new_tokens`, "
            "so its scores may understate the model. Raise it, or set `generate.stop`."
        )
    if (count := metrics.get("too_long", 0)) >= _LARGE_SHARE * metrics.get("n", 1):
        concerns.append(
            f"eval.{name}: {count:,.0f} rows don't fit the model and were cut or left out, and {metrics['n']:,.0f} "
            "are scored. Its scores are not those of the whole data."
        )
    if metrics.get("unparsed", 0) >= _LARGE_SHARE:
        concerns.append(
            f"eval.{name}: {metrics['unparsed']:.0%} of the verdicts can't be read, and the score is without them."
        )
    return concerns


def about_overlap(name: str, metrics: Mapping[str, float]) -> list[str]:
    if not (seen := metrics.get("seen_in_training")):
        return []
    rest = "Its `unseen/` metrics leave them out." if seen < metrics["n"] else "Nothing is held out."
    return [f"eval.{name}: {seen:,.0f} of its {metrics['n']:,.0f} rows occur in the training data. {rest}"]


def about_training_data(counts: Mapping[str, int]) -> list[str]:
    if counts.get("train_too_long", 0) < _LARGE_SHARE * counts.get("train_rows", 1):
        return []
    return [
        f"data: {counts['train_too_long']:,} rows don't fit `max_length` and were cut or left out, which is a large "
        f"share: {counts['train_rows']:,} sequences are trained on."
    ]


def lacks_verdicts(metrics: Mapping[str, float], prefix: str = "") -> bool:
    """Then a NaN score is the judge's fault, and says nothing about the model."""
    return any(metrics.get(prefix + cause) for cause in ("failed", "unparsed"))
