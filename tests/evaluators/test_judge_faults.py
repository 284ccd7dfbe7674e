"""Replies that are hard to read, and servers that misbehave."""

import json
import math
import random
import threading
import time

import pytest

from genexp.core.errors import GenexpError
from genexp.metrics.verdicts import read_verdict
from genexp.runs import resume
from genexp.runs.config import parse_config
from tests.evaluators.test_judge import _own_cache, judge, judged  # noqa: F401
from tests.support.judge import Raw, mock_judge
from tests.support.ranks import on_ranks


def by_answer(replies):
    return lambda text: replies[text.splitlines()[1]]


def completion(content):
    return Raw(json.dumps({"choices": [{"message": {"content": content}}]}).encode())


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("A score of 5 would need more of the steps. I give 2/5.", None),
        ("A score of 5 would need more of the steps.", None),
        ("It doesn't deserve a score of 5.", None),
        ("The maximum score is 5.", None),
        ("A complete answer gets a score of 5. This one is a 2.", None),
        ("Its first half earns a rating of 4, but overall 2/5.", None),
        ("Clarity score: 5. I would give it a 2.", None),
        ("A score of 5 would need more.\nScore: 2", 2),
        ("Max score: 5\nScore: 2", 2),
        ("It is not complete\nScore: 2", 2),
        ("Accuracy: 5/5\nClarity: 3/5\n**Score: 4/5**", 4),
        ("I give it a score of 4 because it is clear.", 4),
        ("The final score is 3 out of 5.", 3),
        ("Score: 4 Reason: 2 slips", 4),
        ('Here: {"reason": "A score of 5 needs more.", "score": 2}', 2),
        ('{"reason": "It claims score: 5.", "score": null}', None),
        ('{"score": "4/5"}', 4),
        ('{"score": "4,5"}', 4.5),
        ('{"score": NaN}', None),
        ("Score: 4,5", 4.5),
        ("3,5/5", 3.5),
        ("Score: 4, since 2 steps are missing", 4),
        ("Score: 4/5.0", 4),
        ("Score: 4 mostly right", 4),
        ("Score: 5 would need more.", None),
        *[
            (f"Score: {doubtful}", None)
            for doubtful in ("1,000", "4 or 5", "4 - 5", "4½", "4 1/2", "4e2", "4%", "3,4,5")
        ],
    ],
)
def test_only_the_score_that_the_judge_gives_is_read(reply, score):
    assert read_verdict(reply, "an answer", (1, 5))[0] == score


def test_any_text_gives_a_score_on_the_scale_or_none():
    generator = random.Random(0)
    pieces = ['{"score":', '"reason":', "Score: ", "score of ", "9" * 400, "9" * 5000, "[" * 2000, *'4,./-e}]" \n%']
    for _ in range(1000):
        score, reason = read_verdict("".join(generator.choices(pieces, k=generator.randint(1, 5))), "x", (1, 5))
        assert score is None or 1 <= score <= 5
        assert isinstance(reason, str)


@pytest.mark.parametrize(
    "reply",
    [
        "[" * 2000,
        '{"score": ' + "9" * 400 + "}",
        "half a pair: \ud83d",
        completion([{"type": "image_url"}, None]),
        completion({"grade": []}),
        Raw(b"[" * 100_000),
        Raw(b'{"choices": []}'),
        Raw(b"<html>\xff"),
        413,
        403,
    ],
    ids=lambda reply: ascii(reply)[:30],
)
def test_a_bad_reply_costs_its_own_row_and_is_not_cached(reply):
    replies = {"bad": reply, "good": "4"}
    with mock_judge(by_answer(replies)) as server:
        result = judged(server.url, ["bad", "good"], concurrency=1)
        assert [result.metrics[name] for name in ("score", "unparsed", "failed")] == [4, 0.5, 0]
        assert result.samples[0]["reason"].encode() is not None
        replies["bad"] = "2"
        assert judged(server.url, ["bad", "good"]).metrics["score"] == 3
    assert len(server.asked) == 3


def test_an_unreadable_reply_in_the_cache_is_asked_for_again(tmp_path):
    replies = iter(["Score: 1", "Score: 3"])
    with mock_judge(lambda text: next(replies)) as server:
        judged(server.url, ["a"])
        (entry,) = (path for path in tmp_path.rglob("*.json") if "Score: 1" in path.read_text())
        entry.write_text(json.dumps("[" * 2000))
        assert judged(server.url, ["a"]).metrics["score"] == 3


def test_content_may_be_parts_or_a_number():
    parts = [
        {"type": "thinking", "text": "Score: 1."},
        {"type": "text", "text": "Score: "},
        {"type": "text", "text": "4"},
    ]
    replies = {"parts": completion(parts), "whole": completion(3), "fraction": completion(2.5)}
    with mock_judge(by_answer(replies)) as server:
        assert [row["score"] for row in judged(server.url, list(replies)).samples] == [4, 3, 2.5]


def test_a_key_that_is_revoked_in_mid_evaluation_is_an_outage():
    def reply(text):
        if len(server.asked) > 1:
            server.trial = 403
        return "4" if server.trial == "OK" else 403

    with mock_judge(reply) as server:
        metrics = judged(server.url, list("abcd"), concurrency=1).metrics
    assert (math.isnan(metrics["score"]), metrics["failed"], len(server.asked)) == (True, 0.75, 2)


@pytest.mark.parametrize("status", [401, 403, 404, 405])
def test_a_server_may_keep_its_list_of_models_to_itself(status):
    with mock_judge(lambda text: "4", models=status) as server:
        assert judged(server.url, ["a"]).metrics["score"] == 4
        server.trial = 403
        with pytest.raises(GenexpError, match="base_url: .*403"):
            judged(server.url, ["a"])


def test_the_timeout_bounds_a_reply_that_trickles():
    with mock_judge(lambda text: completion("4")._replace(seconds_per_byte=0.2)) as server:
        (row,) = judged(server.url, ["a"], timeout=1, retries=0).samples
    assert (row["failed"], "`timeout` of 1 seconds" in row["reason"]) == (1, True)


@pytest.mark.reference
@pytest.mark.slow
def test_concurrency_holds_over_more_ranks_than_it_allows():
    busy, overlaps = threading.Lock(), []

    def reply(text):
        if busy.acquire(blocking=False):
            time.sleep(0.1)
            busy.release()
        else:
            overlaps.append(text)
        return 503 if "down" in text else "4"

    def work(url):
        answers = (list("abcdef"), ["down 1", "down 2", "down 3"], ["g"])
        return [judged(url, predictions, concurrency=1, retries=0).metrics for predictions in answers]

    with mock_judge(reply) as server:
        before, during, after = on_ranks(3, work, server.url)[0]
    assert (before["score"], during["failed"], after["score"], overlaps) == (4, 1, 4, [])
    assert len(server.asked) == 6 + 1 + 1  # the first rank tells the others of the outage


def test_a_judge_may_move_on_a_resume_but_not_change():
    def config(url, **options):
        return parse_config({"mode": "eval", "eval": {"graded": judge(url, data={"path": "a.csv"}, **options)}})

    before = config("http://127.0.0.1:8000/v1")
    assert not resume.changes(before, config("http://127.0.0.1:9000/v1", api_key="a-new-key-1234"))
    assert list(resume.changes(before, config("http://127.0.0.1:9000/v1", model="other"))) == ["eval.graded.model"]
