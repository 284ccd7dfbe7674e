"""An evaluator on preference pairs, as a preset has under DPO, is told which column to score."""

import pytest

from genexp.core.errors import SettingError
from genexp.evaluation.columns import data_spec
from genexp.evaluation.registry import build_evaluator


@pytest.mark.parametrize(("column", "ending"), [("chosen", "holds whole conversations."), ("other", "`messages`")])
def test_only_data_with_pairs_gets_the_advice(column, ending):
    evaluator = build_evaluator({"type": "perplexity", "data": {"rows": [{"prompt": "Hi", column: "Hello"}]}}, "eval.a")
    with pytest.raises(SettingError) as refusal:
        data_spec(evaluator, with_model=True)
    assert str(refusal.value).endswith(ending)
