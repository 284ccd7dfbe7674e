"""Several training sets in one run."""

import shutil
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from genexp.app.preview import preview
from genexp.runs.config import parse_config
from genexp.training.order import EpochOrder
from tests.support.jobs import SHARDED, TINY_JOB, run
from tests.support.weights import assert_same_weights, losses

MIX = [
    {"rows": [{"q": f"q{number}", "a": "a"} for number in range(4)], "prompt": "q", "target": "a", "weight": 3},
    {"rows": [{"text": f"some text {number}"} for number in range(8)], "text": "text", "packing": False},
]
JOB = {**TINY_JOB, "data": {"mix": MIX}, "trainer": TINY_JOB["trainer"] | {"max_steps": 7, "save_steps": 4}}


@given(st.lists(st.tuples(st.integers(1, 30), st.floats(0.1, 10)), min_size=2, max_size=4), st.integers(1, 9))
def test_every_stretch_has_its_shares_and_no_row_repeats_early(parts, batch):
    order, stream = EpochOrder(parts, batch, seed=0, drop_last=False), []
    for order.epoch in range(3):
        stream += list(order)
    assert len(stream) == 3 * len(order)
    start = 0
    for size, weight in parts:
        own = [start <= row < start + size for row in stream]
        share = weight / sum(part_weight for _, part_weight in parts)
        assert all(abs(sum(own[:end]) - share * end) < len(parts) for end in range(len(stream)))
        drawn = [row for row in stream if start <= row < start + size]
        assert all(max(Counter(drawn[at : at + size]).values()) == 1 for at in range(0, len(drawn), size))
        start += size


def test_the_order_is_the_same_on_two_ranks_and_across_a_resume(tmp_path):
    one = run(tmp_path / "one", base=JOB)
    halves = [SHARDED, {"trainer": {"per_device_train_batch_size": 2}}]
    two = run(tmp_path / "two", *halves, base=JOB, ranks=2)
    assert losses(two) == pytest.approx(losses(one), rel=1e-5)
    shutil.copytree(two.path, tmp_path / "resumed", ignore=shutil.ignore_patterns("checkpoint-7", "results.json"))
    resumed = run(tmp_path / "resumed", *halves, {"resume": "auto"}, base=JOB, ranks=2)
    assert resumed.events()[:4] == two.events()[:4]  # their timings too, so these steps were not redone
    assert_same_weights(resumed, two)


def test_the_preview_gives_each_sets_share(capsys):
    preview(parse_config(JOB | {"mode": "preview"}))
    first, second = (line.split() for line in capsys.readouterr().out.splitlines() if line.split()[:1] == ["rows"])
    # A pair has three tokens with loss, and a text eleven.
    assert (first[1:4], second[1:4]) == (["4", "75.0%", "45.0%"], ["8", "25.0%", "55.0%"])
