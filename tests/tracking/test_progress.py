"""Rates, the time left, and the forecast of what evaluation costs."""

from types import SimpleNamespace

import pytest

from genexp.tracking import progress


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_file_gets_a_plain_line_now_and_then(clock, capsys):
    shown = progress.Progress("mmlu", 100, "rows", hidden=False, ranks=2)
    for _ in range(4):
        clock.now += 10
        shown.advance(5)
    assert capsys.readouterr() == ("mmlu: 15%, 1 rows/s, 02:50 left\n", "")


@pytest.mark.parametrize(
    ("seconds", "line"),
    [
        (
            20,
            "about 50% of this run (01:40). For less, raise trainer.eval_steps or eval.qa.every, or lower its `limit`.",
        ),
        (1, "about 5% of this run (00:05)."),
    ],
)
def test_the_share_of_evaluation_is_told_once(clock, capsys, seconds, line):
    forecast = progress.Forecast({"qa": 4})
    forecast.stepped(0)
    clock.now += seconds
    forecast.evaluated({"qa": seconds})
    for step in range(1, 5):
        clock.now += 9 if step == 1 else 1
        forecast.stepped(step)
        forecast.tell(100)
    assert capsys.readouterr().out == f"Evaluation will take {line}\n"
