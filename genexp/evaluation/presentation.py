"""How an evaluator's results are shown. A run saves this, so that its report needs none of the evaluator's code."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

ALERT_FROM_SHARE = 0.1
"""A warning is given once it concerns this share of the rows."""

_TRUNCATED = (
    "of the answers were cut off at `generate.max_new_tokens`, so its scores may understate the model. "
    "Raise it, or set `generate.stop`."
)


def _usual_details() -> dict[str, str]:
    return {"reasoning": "reasoning", "answer": "extracted", "reason": "reason"}


@dataclass(frozen=True, kw_only=True)
class Presentation:
    view: Literal["answer", "choices", "transcript", "pairwise"] = "answer"
    """The kind of row, which decides how the report shows a sample."""
    has_answers: bool = True
    """False if the samples hold only figures, so that there is no text to browse."""
    graded: bool = False
    """True if a row's score is a matter of degree, so that even a 0 or a 1 isn't shown as wrong or right."""
    details: Mapping[str, str] = field(default_factory=_usual_details)
    """The columns of a sample that are shown below its answer, each with its label."""
    group_column: str | None = None
    """The column that samples are filtered by where the config has no `group_by`."""
    headlines: tuple[str, ...] = ()
    """Prefixes of metric names. A sweep's table shows the first metric with each, besides the evaluator's first."""
    alerts: Mapping[str, str] = field(default_factory=dict)
    """Metrics that are the share of rows with some problem, each with the words that follow "25%" in its warning."""
    no_score_when: tuple[str, ...] = ()
    """If one of these metrics is above 0, a NaN score is not the model's fault, and selection skips that step."""

    @property
    def all_alerts(self) -> dict[str, str]:
        """The declared alerts and the one for `truncated`, which every evaluator that generates may report."""
        return {"truncated": _TRUNCATED, **self.alerts}
