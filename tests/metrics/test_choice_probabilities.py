"""The probabilities that the report shows beside a question's choices."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from genexp.metrics.choices import choice_probabilities


@given(st.lists(st.floats(-5000, -0.001), min_size=1, max_size=8))
def test_loglikelihoods_become_their_softmax(scores):
    assert choice_probabilities(scores) == pytest.approx(softmax(scores).tolist())


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0.25, 0.75], [0.25, 0.75]),
        ([-math.inf, -2.0], [0, 1]),
        ([0.0, -1.0, -1.0], None),  # what a saved pick stands for
        ([3.0, -1.0], None),
        ([-1.0, math.nan], None),
        ([-math.inf, -math.inf], None),
    ],
)
def test_other_scores_give_probabilities_only_if_they_tell_them(scores, expected):
    assert choice_probabilities(scores) == expected
