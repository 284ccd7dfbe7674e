"""A run says before its first step that generating from sharded weights will be slow."""

import pytest

from genexp.models.tiny import tiny_model
from genexp.training import slow_evaluation
from tests.support.jobs import EVALUATORS, SHARDED, run

pytestmark = pytest.mark.slow

MODEL_BYTES = 4 * tiny_model().num_parameters()
NEW_TOKENS = EVALUATORS["eval"]["dates"]["generate"]["max_new_tokens"]


@pytest.mark.parametrize(
    ("free", "tokens_allowed", "warns"),
    [
        # The model would fit in half of this, were it not for the optimizer's state.
        (3 * MODEL_BYTES, NEW_TOKENS - 1, True),
        (3 * MODEL_BYTES, NEW_TOKENS, False),
        (4 * MODEL_BYTES, NEW_TOKENS - 1, False),
    ],
)
def test_only_long_answers_from_sharded_weights_are_warned_of(tmp_path, free, tokens_allowed, warns):
    def shrink_the_machine():
        slow_evaluation.free_bytes = lambda _: free
        slow_evaluation._MAX_BYTES_PER_BATCH["cpu"] = tokens_allowed * MODEL_BYTES

    folder = run(tmp_path, SHARDED, EVALUATORS, {"trainer": {"max_steps": 1}}, before=shrink_the_machine)
    before_any_evaluation = (folder / "logs" / "rank0.log").read_text().partition(" ran with ")[0]
    assert ("eval.dates will be slow" in before_any_evaluation) == warns
    assert ("evaluate RUN --watch" in before_any_evaluation) == warns
    assert "eval.heldout will be slow" not in before_any_evaluation
