"""Two evaluators with the same data and `generate` share one pass of generation."""

from dataclasses import dataclass

import pytest

from genexp import Generation
from genexp.evaluation.api import results_of
from genexp.evaluators.exact_match import ExactMatch
from tests.support.models import causal_model, generation_of, predictions, sharded, texts, tiny_tokenizer
from tests.support.ranks import on_ranks

PROMPTS = texts([3, 9, 5])
FIRST = generation_of(PROMPTS, max_new_tokens=4, do_sample=True)


@dataclass(frozen=True, kw_only=True)
class Shouting(ExactMatch):
    def predict(self, model, requests):
        return [Generation((generation.text.upper(),)) for generation in super().predict(model, requests)]


def counted(evaluators, wrap=lambda model: model):
    """Return the last evaluator's predictions, and how often the model's first layer ran."""
    model, calls = wrap(causal_model()), []
    model.transformer.drop.register_forward_hook(lambda *_: calls.append(1))
    results = results_of(model, tiny_tokenizer(), evaluators)
    return predictions(list(results.values())[-1]), len(calls)


@pytest.mark.parametrize(
    ("second", "is_shared"),
    [
        (FIRST | {"type": "text_overlap"}, True),
        (FIRST | {"generate": FIRST["generate"] | {"temperature": 3.0}}, False),
        (generation_of(PROMPTS[::-1], **FIRST["generate"]), False),
        (FIRST | {"data": FIRST["data"] | {"chat": True}}, False),
        (Shouting(data=FIRST["data"], generate=FIRST["generate"]), False),
    ],
)
def test_only_equal_requests_are_answered_once(second, is_shared):
    (_, calls_of_first), (alone, _) = counted({"first": FIRST}), counted({"second": second})
    together, calls = counted({"first": FIRST, "second": second})
    assert together == alone
    assert (calls == calls_of_first) == is_shared


def test_sharded_ranks_share_them_too():
    evaluators = {"first": FIRST, "second": FIRST | {"normalize": "squad"}}
    outcomes = on_ranks(2, lambda: (counted(evaluators, sharded), counted({"first": FIRST}, sharded)))
    assert all(together == alone for together, alone in outcomes)
    assert outcomes[0][0][0] == counted({"first": FIRST})[0]
