"""Step 3: from scored rows to metrics, intervals and tables. It needs neither ranks nor a model."""

from typing import NamedTuple

from genexp.evaluation.base import Samples, Summarises, Table
from genexp.evaluation.statistics import metrics_of, totals_of, uncertainty


class Summary(NamedTuple):
    metrics: dict[str, float]
    tables: dict[str, Table]


def summarise(evaluator: Summarises, samples: Samples) -> Summary:
    totals = totals_of(evaluator, samples)
    metrics = metrics_of(evaluator, totals) | uncertainty(evaluator, samples) | {"n": len(samples)}
    return Summary(metrics, dict(evaluator.tables(totals)))
