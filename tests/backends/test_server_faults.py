"""What no real server here does on demand: failures, odd replies, and the fields of vLLM and of hosted APIs."""

import base64
import io
import json
import math
import random
import threading
import time

import pytest
from PIL import Image

from genexp.core.errors import GenexpError
from genexp.evaluation.unanswered import is_unanswered
from tests.support.judge import mock_judge
from tests.support.models import evaluated, generation_of, predictions
from tests.support.ranks import on_ranks
from tests.support.servers import last_text, mock_server, served
from tests.support.templates import assistant, tool, user

VLLM = [{"id": "tiny", "owned_by": "vllm"}]


def questions(*texts, kind="exact_match", chat=True, **more):
    """Each row's right answer is its question."""
    rows = [{"q": text, "topic": text[0]} for text in texts]
    return {"type": kind, "data": {"rows": rows, "prompt": "q", "target": "q", "chat": chat}, **more}


def scores(result):
    left_out = ("n", "failed", "unanswered_rows", "seconds", "too_long", "ceiling")
    return {name: value for name, value in result.metrics.items() if name.rpartition("/")[2] not in left_out}


def test_a_server_on_this_machine_is_not_asked_through_a_proxy(monkeypatch):
    with mock_server(lambda body: "from the proxy") as proxy, mock_server(last_text) as server:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "localhost")
        assert predictions(served(server.url, questions("a"))) == ["a"]
    assert not proxy.headers


@pytest.mark.parametrize("seed", range(2))
def test_scores_and_intervals_are_those_of_the_answered_rows_alone(seed):
    generator = random.Random(seed)
    texts = [f"{generator.choice('ab')} {number} of these words" for number in range(16)]
    replies = {text: generator.choice([text, text, "of these words", 400, 500]) for text in texts}
    answered = [text for text in texts if isinstance(replies[text], str)]
    options = {"kind": ("exact_match", "text_overlap")[seed % 2], "group_by": "topic", "bootstrap": 20}
    with mock_server(lambda body: replies[last_text(body)]) as server:
        result = served(server.url, questions(*texts, **options), retries=0)
        assert scores(result) == pytest.approx(scores(served(server.url, questions(*answered, **options))))
    assert [result.metrics[name] for name in ("n", "failed")] == [16, 1 - len(answered) / 16]
    of_a = [replies[text] for text in texts if text[0] == "a"]
    assert result.metrics["by/a/failed"] == sum(isinstance(reply, int) for reply in of_a) / len(of_a)


@pytest.mark.parametrize(
    "fault",
    [400, 403, 404, 500, {"message": {"content": "b"}, "finish_reason": "content_filter"}, {"message": None}, "slow"],
    ids=str,
)
def test_a_fault_costs_its_own_row_and_is_not_cached(fault, request):
    def reply(body):
        if last_text(body) == "b" and fault == "slow":
            time.sleep(1.5)
        return fault if last_text(body) == "b" else last_text(body)

    options = {"concurrency": 1, "retries": 0, "timeout": 1, "cache_id": request.node.name}
    with mock_server(reply) as server:
        result = served(server.url, questions("a", "b", "c"), **options)
        assert [is_unanswered(sample) for sample in result.samples] == [False, True, False]
        assert (result.metrics["exact_match"], result.samples[1]["exact_match"]) == (1, None)
        server.reply = last_text
        assert predictions(served(server.url, questions("a", "b", "c"), **options)) == ["a", "b", "c"]
    assert list(map(last_text, server.asked)) == ["a", "b", "c", "b"]


def test_after_an_outage_the_other_rows_fail_at_once_and_no_score_is_made_up():
    def reply(body):
        server.trial = lambda body: 503
        return 503

    with mock_server(reply) as server:
        result = served(server.url, questions(*"abcd", group_by="topic"), concurrency=1, retries=1)
    assert len(server.asked) == 2
    assert (result.metrics["failed"], result.metrics["n"]) == (1, 4)
    assert math.isnan(result.metrics["exact_match"])
    assert math.isnan(result.metrics["by/a/exact_match"])


def test_a_judge_never_sees_a_failed_row_and_a_users_metric_keeps_its_name():
    with mock_server(lambda body: 400 if last_text(body) == "b" else "Fine") as server:
        with mock_judge(lambda text: "4") as judge:
            rubric = {"base_url": judge.url, "model": "judge", "rubric": "Grade {{ prompt }}: {{ prediction }}"}
            metrics = served(server.url, questions("a", "b", kind="judge", **rubric)).metrics
        assert (metrics["score"], metrics["failed"], len(judge.asked)) == (4, 0.5, 1)
        own = questions("a", "b", kind="function", function=lambda *_: {"failed": 0.25, "error": 3})
        metrics = served(server.url, own).metrics
    assert (metrics["failed"], metrics["error"], metrics["unanswered_rows"]) == (0.25, 3, 1)


def test_a_samples_file_keeps_its_failed_rows_when_it_is_scored_again():
    with mock_server(lambda body: 400 if last_text(body) == "b" else "a") as server:
        samples = served(server.url, questions("a", "b")).samples
    metrics = evaluated(None, {"type": "exact_match", "data": {"rows": json.loads(json.dumps(samples))}}).metrics
    assert (metrics["exact_match"], metrics["failed"]) == (1, 0.5)


@pytest.mark.parametrize("request_fields", [{}, {"seed": None}])
def test_only_the_same_draw_from_the_same_weights_comes_from_the_cache(request_fields, request):
    evaluator = questions("a", "a", generate={"do_sample": True, "num_return_sequences": 2})
    counter = iter(range(100))

    def answers(seed, weights):
        result = served(server.url, evaluator, seed=seed, cache_id=request.node.name + weights, request=request_fields)
        return [text for sample in result.samples for text in sample["predictions"]]

    with mock_server(lambda body: str(next(counter))) as server:
        first = answers(1, "step 1")
        assert answers(1, "step 1") == first
        assert len({*first, *answers(2, "step 1"), *answers(1, "step 2")}) == len(server.asked) == 12


CALL = {"function": {"name": "tide", "arguments": '{"port": "Oban"}'}}
TIDE = [{"name": "tide", "arguments": {"port": "Oban"}}]


@pytest.mark.parametrize(
    ("message", "finish_reason", "expected"),
    [
        ({"content": "\n\nA\nB", "reasoning": "Hm\n."}, "stop", {"prediction": "A", "reasoning": "Hm\n."}),
        ({"content": "<think>\nHm.\n</think>\n\nA"}, "stop", {"prediction": "A", "reasoning": "Hm."}),
        ({"content": "Hm.</think>A\nB"}, "length", {"prediction": "A", "reasoning": "Hm.", "truncated": 0}),
        ({"content": None, "reasoning_content": "Hm"}, "length", {"prediction": "", "parsed": 0, "truncated": 1}),
        ({"content": "<think>Hm"}, "length", {"prediction": "", "reasoning": "Hm", "parsed": 0}),
        ({"content": None, "tool_calls": [CALL]}, "tool_calls", {"predicted_calls": TIDE, "call_accuracy": 1}),
        ({"content": f"So\n<tool_call>{json.dumps(TIDE[0])}</tool_call>"}, "stop", {"call_accuracy": 1}),
        ({"tool_calls": [{"function": {"name": "tide", "arguments": '{"po'}}]}, "length", {"malformed_call": True}),
        ({"content": None, "refusal": "No."}, "stop", {"prediction": "No.", "call_accuracy": 0}),
        ({"content": [{"type": "text", "text": "A\ud83d"}]}, "stop", {"prediction": "A?"}),
    ],
)
def test_a_reply_is_split_into_reasoning_text_and_calls(message, finish_reason, expected):
    rows = [{"messages": [user("Tide?"), assistant(tool_calls=TIDE)], "tools": [tool("tide", port="string")]}]
    data = {"rows": rows, "messages": "messages", "tools": "tools"}
    with mock_server(lambda body: {"message": message, "finish_reason": finish_reason}) as server:
        (sample,) = served(server.url, {"type": "tool_calls", "data": data, "generate": {"stop": "\n"}}).samples
    assert {name: sample.get(name) for name in expected} == expected
    assert "stop" not in server.asked[0]  # The server would stop inside the reasoning.


def test_a_conversation_goes_in_openais_form_with_its_image_upright(tmp_path):
    sideways = Image.Exif()
    sideways[0x0112] = 6
    Image.new("RGB", (6, 2)).save(tmp_path / "a.jpg", exif=sideways)
    replies = [{"role": "tool", "content": "High"}, {"role": "tool", "content": "Low"}]
    messages = [user("See <image> here"), assistant(tool_calls=TIDE * 2, weight=0), *replies, assistant("Done")]
    rows = [{"messages": messages, "image": str(tmp_path / "a.jpg")}]
    with mock_server(lambda body: "Done") as server:
        served(server.url, {"type": "exact_match", "data": {"rows": rows, "messages": "messages"}})
    question, calling, first, second = server.asked[0]["messages"]
    before, image, after = question["content"]
    assert (before["text"], after["text"]) == ("See ", " here")
    assert Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].partition(",")[2]))).size == (2, 6)
    assert calling.keys() == {"role", "content", "tool_calls"}
    assert [call["function"] for call in calling["tool_calls"]] == [CALL["function"]] * 2
    assert [call["id"] for call in calling["tool_calls"]] == [first["tool_call_id"], second["tool_call_id"]]
    assert first["tool_call_id"] != second["tool_call_id"]


def test_vllm_gets_its_own_fields_and_an_unknown_server_is_refused_them():
    evaluator = questions("a", generate={"do_sample": True, "repetition_penalty": 1.1, "min_new_tokens": 20})
    with mock_server(last_text, models=VLLM) as server:
        served(server.url, evaluator)
    expected = {"top_k": -1, "min_p": 0, "min_tokens": 20, "repetition_penalty": 1.1, "temperature": 1, "top_p": 1}
    assert expected.items() <= server.asked[0].items()
    with mock_server(last_text) as server, pytest.raises(GenexpError, match="tested.generate.min_new_tokens: is 20"):
        served(server.url, evaluator)
    assert not server.asked


def test_a_hosted_reasoning_model_gets_the_fields_that_it_takes():
    def strict(body):
        if "max_tokens" in body:
            return 400, "Use 'max_completion_tokens' instead."
        return (400, "No temperature.") if "temperature" in body else "a"

    with mock_server(strict, trial=strict) as server:
        with pytest.raises(GenexpError, match="model.request.temperature=null"):
            served(server.url, questions("a"))
        request = {"temperature": None, "reasoning_effort": "low", "extra_headers": {"X-Team": 7}}
        assert served(server.url, questions("a"), request=request).metrics["exact_match"] == 1
    (body,) = server.asked
    assert (body["max_completion_tokens"], body["reasoning_effort"], server.headers[-1]["X-Team"]) == (32, "low", "7")


@pytest.mark.parametrize(
    ("refuses", "evaluator", "settings", "message"),
    [
        ("prompt", questions("a", chat=False), {}, "takes only messages. Set `chat: true`"),
        ("messages", questions("a"), {}, "only continues texts"),
        ("odd", questions("a"), {"request": {"odd": 1}}, "model.request: the server refuses it"),
        ("seed", questions("a", generate={"do_sample": True}), {}, "tested.generate: the server refuses"),
        ("model", questions("a"), {"name": "other"}, "model.name: .* Choose from: tiny"),
    ],
)
def test_a_refused_trial_names_the_key_to_mend(refuses, evaluator, settings, message):
    with mock_server(last_text, trial=lambda body: 400 if refuses in body else "OK") as server:
        with pytest.raises(GenexpError, match=message):
            served(server.url, evaluator, **settings)
        assert not server.asked


def test_a_rows_template_args_join_those_of_every_request():
    evaluator = questions("a")
    evaluator["data"]["template_args"] = {"mood": "calm"}
    with mock_server(last_text) as server:
        served(server.url, evaluator, request={"chat_template_kwargs": {"enable_thinking": False}})
    assert server.asked[0]["chat_template_kwargs"] == {"enable_thinking": False, "mood": "calm"}


def test_an_alias_that_the_list_leaves_out_is_accepted():
    with mock_server(last_text, trial=lambda body: "OK" if body["model"] == "latest" else 404) as server:
        assert served(server.url, questions("a"), name="latest").metrics["exact_match"] == 1


def test_a_server_that_ignores_the_temperature_is_warned_of(caplog):
    with mock_server(last_text, trial=lambda body: str(body.get("seed"))) as server:
        served(server.url, questions("a", generate={"do_sample": True}))
        assert not caplog.text
        server.trial = lambda body: "Once upon a time"
        served(server.url, questions("a", generate={"do_sample": True}))
    assert "may not be sampling" in caplog.text


def test_requests_run_side_by_side_and_are_retried():
    together, tried = threading.Barrier(4, timeout=30), set()

    def reply(body):
        if last_text(body) not in tried:
            tried.add(last_text(body))
            return 429
        together.wait()
        return last_text(body)

    with mock_server(reply) as server:
        assert served(server.url, questions(*"abcd"), concurrency=4).metrics["exact_match"] == 1


@pytest.mark.slow
def test_ranks_share_the_concurrency_and_give_one_process_its_samples():
    busy, overlaps = threading.Lock(), []

    def reply(body):
        if busy.acquire(blocking=False):
            time.sleep(0.02)
            busy.release()
        else:
            overlaps.append(body)
        return 400 if last_text(body) == "e" else str(body["seed"])

    def work(url):
        return served(url, generation_of([*"abcde"], do_sample=True, num_return_sequences=2), concurrency=1).samples

    with mock_server(reply) as server:
        assert on_ranks(2, work, server.url)[0] == work(server.url)
    assert not overlaps
