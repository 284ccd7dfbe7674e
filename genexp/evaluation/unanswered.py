"""Rows that the back end gave no answer to. They count as failed, and are left out of every score."""

from collections.abc import Mapping
from typing import Any, NamedTuple

FAILED = "failed"
"""The metric that is the share of such rows. An evaluator may count failures of its own in it."""
UNANSWERED_ROWS = "unanswered_rows"
"""The metric that is their number. It is there only if there are any."""


class Unanswered(NamedTuple):
    """It stands in for an example's prediction. The evaluator's `score` and `show` never get one."""

    error: str

    def columns(self) -> dict[str, Any]:
        return {"error": self.error, "unanswered": True}


def is_unanswered(sample: Mapping[str, Any]) -> bool:
    """`error` alone doesn't tell, since an evaluator or the data may have a column of that name."""
    return (
        sample.get("unanswered") is True and sample.get("prediction") is None and isinstance(sample.get("error"), str)
    )
