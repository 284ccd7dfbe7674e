"""What a row of the samples file holds, however the evaluation was started."""

from dataclasses import dataclass

import pytest
import torch

from genexp import GenerationEvaluator, Metric, Sum
from tests.support.models import causal_model, evaluated


@pytest.mark.parametrize("header", ["id", "ID", " Id "])
@pytest.mark.parametrize(("given", "kept"), [("q7", "q7"), (2, 2), (2.0, 2), (2.5, 2.5), (0, 0), (float("nan"), None)])
def test_a_rows_id_is_kept_however_it_is_spelled(header, given, kept):
    rows = [{header: given, "prediction": "a", "references": ["a"]}]
    (sample,) = evaluated(None, {"type": "exact_match", "data": {"rows": rows}}).samples
    assert repr(sample.get("id")) == repr(kept)


@dataclass(frozen=True, kw_only=True)
class Product(GenerationEvaluator):
    reduce = {"product": Sum()}
    metrics = {"product": Metric(mean_of="product"), "again": Metric(interval=False)}

    def score(self, example, prediction):
        return {"product": float(torch.tensor([[257.0]]) @ torch.tensor([[1.0]]))}

    def compute(self, totals):
        return {"again": self.score(None, None)["product"]}


def test_scoring_is_not_rounded_by_the_autocast_that_training_uses():
    evaluator = Product(data={"rows": [{"q": "a"}], "prompt": "q"}, generate={"max_new_tokens": 1})
    with torch.autocast("cpu", torch.bfloat16):  # which has no 257
        metrics = evaluated(causal_model(), evaluator).metrics
    assert (metrics["product"], metrics["again"]) == (257, 257)
