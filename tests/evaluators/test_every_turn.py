"""`type: tool_calls` with `turns: all`."""

import json

import pytest
from PIL import Image

from genexp.core.errors import GenexpError
from genexp.data.loading import iter_examples
from genexp.data.spec import DataSpec
from genexp.data.turns import read_turns
from genexp.evaluation.registry import build_evaluators
from genexp.evaluation.task_setup import make_tasks
from genexp.runs.folder import RunFolder
from tests.support.commands import command
from tests.support.harness import write_rows
from tests.support.jobs import run
from tests.support.models import evaluated
from tests.support.servers import mock_server, served
from tests.support.templates import assistant, call, codec_of, family_tokenizer, tool, user

TOOLS = [tool("add", a="integer")]


def reply(text):
    return {"role": "tool", "content": text}


def trajectory(number, calls):
    """A question, `calls` rounds with the tool, and an answer in words."""
    messages = [user(f"Count from {number}.")]
    for value in range(number, number + calls):
        messages += [assistant(tool_calls=[call("add", a=value)]), reply(str(value + 1))]
    return {"id": f"c{number}", "messages": [*messages, assistant("Done.")], "tools": TOOLS}


def adding(value):
    return json.dumps({"name": "add", "arguments": {"a": value}})


def every_turn(rows, data=None, **options):
    return {"type": "tool_calls", "turns": "all", "data": {"rows": rows, **(data or {})}, **options}


def test_each_turn_is_prompted_as_if_its_conversation_ended_there():
    messages = [
        {"role": "system", "content": "Be brief."},
        assistant("Hello!"),
        user("One?"),
        assistant(tool_calls=[call("add", a=1)], reasoning_content="Hm."),
        reply("2"),
        assistant("<think>So.</think>Two."),
        user("And?"),
        assistant("Wrong.", weight=0),
        user("No."),
        assistant(tool_calls=[call("add", a=2), call("add", a=3)]),
        reply("3"),
    ]
    tokenizer = family_tokenizer("qwen3")
    evaluator = every_turn([{"messages": messages, "tools": TOOLS}], generate={"max_new_tokens": 400})
    (task,) = make_tasks(build_evaluators({"e": evaluator}), codec_of(tokenizer))
    expected = [
        tokenizer.apply_chat_template(
            messages[:end], task.examples[0].tools, tokenize=False, add_generation_prompt=True
        )
        for end in (3, 5, 9)
    ]
    assert [tokenizer.decode(unit.request.ids) for unit in task.predictor.units] == expected
    assert [(example.turn.number, *example.references, len(example.tool_calls)) for example in task.examples] == [
        (2, "", 1),
        (3, "Two.", 0),
        (5, "", 2),
    ]
    assert task.counts["ceiling"] == 1


def test_a_turn_has_only_the_images_and_questions_that_came_before_it(tmp_path):
    images = [str(tmp_path / f"{number}.png") for number in range(2)]
    for path in images:
        Image.new("RGB", (2, 2)).save(path)
    messages = [user("A <image>"), assistant("a"), user("B <image>"), assistant("b")]
    whole, start = ({"messages": messages[: 2 * end], "images": images[:end]} for end in (2, 1))
    turns = read_turns(DataSpec(rows=[whole], messages="messages"))
    by_hand = iter_examples(DataSpec(rows=[start, whole], messages="messages"))
    assert [(turn.messages, turn.images, turn.questions) for turn in turns] == [
        (example.messages, example.images, example.questions) for example in by_hand
    ]


def test_a_model_that_never_calls_gets_only_the_turns_in_words(caplog):
    rows = [trajectory(number, calls=3) | {"prediction": ["Done."] * 4} for number in range(2)]
    assert evaluated(None, every_turn(rows)).metrics["call_accuracy"] == 1 / 4
    assert "turn" not in caplog.text

    last_only = every_turn([row | {"prediction": "Done."} for row in rows], turns="last")
    assert evaluated(None, last_only).metrics["call_accuracy"] == 1
    assert "eval.tested: 2 rows call a tool before their last turn" in caplog.text
    assert "`turns: all`" in caplog.text


def test_a_conversations_turns_are_one_draw_and_limit_counts_conversations():
    rows = []
    for number in range(10):  # Every other conversation is right throughout, and the rest wrong throughout.
        right = [adding(number), adding(number + 1), "Done."]
        rows.append(trajectory(number, calls=2) | {"prediction": right if number % 2 else [adding(-1)] * 3})
    result = evaluated(None, every_turn(rows, {"limit": 8}, group_by="turn"))
    assert [(row["id"], row["conversation"], row["turn"]) for row in result.samples] == [
        (f"c{number}", number, turn) for number in range(8) for turn in (1, 2, 3)
    ]
    assert [result.metrics[name] for name in ("n", "call_accuracy", "by/3/n")] == [24, 0.5, 8]
    # That is the standard error of eight draws of 0 or 1, and not of 24.
    assert result.metrics["call_accuracy_stderr"] == pytest.approx((0.25 / 7) ** 0.5)

    paired = [row | {"user": at // 2 if at < 4 else None} for at, row in enumerate(rows[:6])]
    samples = evaluated(None, every_turn(paired, cluster_by="user")).samples
    assert [row["in_cluster"] for row in samples] == [0] * 6 + [6] * 6 + [12] * 3 + [15] * 3


def test_a_server_gets_each_history_and_a_turn_that_fails_is_still_named():
    replies = {1: 400, 3: adding(1), 5: "Done."}  # by the length of the history
    with mock_server(lambda body: replies[len(body["messages"])]) as server:
        result = served(server.url, every_turn([trajectory(0, calls=2)]))
    assert [(row["turn"], row["call_accuracy"]) for row in result.samples] == [(1, None), (2, 1), (3, 1)]
    assert (result.metrics["call_accuracy"], result.metrics["failed"]) == (1, 1 / 3)


@pytest.mark.parametrize(
    ("row", "data", "message"),
    [
        (trajectory(0, 2) | {"prediction": ["a", "b"]}, {}, "row 1: `turns: all` scores 3 turns here, and `pre.* 2"),
        (trajectory(0, 2) | {"prediction": "a"}, {}, "row 1: `turns: all` scores 3 turns here, and `prediction` has 1"),
        ({"messages": [user("Hi")], "prediction": "a"}, {}, "must end with the assistant's answer"),
        ({"q": "Hi", "a": adding(1), "prediction": "a"}, {"prompt": "q", "target": "a"}, "turns: `all` is for conv"),
    ],
)
def test_rows_that_do_not_fit_are_refused(row, data, message):
    with pytest.raises(GenexpError, match=message):
        evaluated(None, every_turn([row], data))


@pytest.mark.slow
def test_a_run_on_two_ranks_is_scored_again_from_its_samples(tmp_path):
    path = str(write_rows(tmp_path / "chats.jsonl", [trajectory(number, 1 + number % 2) for number in range(4)]))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{% for c in m.tool_calls or [] %}"
    template += "<call>{{ c.function | tojson }}</call>{% endfor %}{{ eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    evaluator = {"type": "tool_calls", "turns": "all", "data": {"path": path}, "generate": {"max_new_tokens": 4}}
    job = {"mode": "eval", "model": {"chat_template": template}, "eval": {"calls": evaluator}}
    done = run(tmp_path / "run", job, ranks=2)
    before, samples = done.latest_metrics(), str(done.samples_path("calls", 0))
    assert (before["eval/calls/n"], before["eval/calls/call_accuracy"]) == (10, 0.4)

    for data in ({"path": samples}, {"path": path, "prediction_path": samples}):
        metrics = evaluated(None, evaluator | {"data": data}).metrics
        for name in ("n", "call_accuracy", "call_accuracy_ci_low", "call_accuracy_stderr"):
            assert metrics[name] == before[f"eval/calls/{name}"]

    command("rescore", "run", "eval.again.type=tool_calls", "eval.again.group_by=turn", cwd=tmp_path)
    after = RunFolder(tmp_path / "run").latest_metrics()
    assert after["eval/again/call_accuracy_ci_low"] == before["eval/calls/call_accuracy_ci_low"]
    assert [after[f"eval/again/by/{turn}/call_accuracy"] for turn in (1, 2, 3)] == [0, 0.5, 1]
    assert "turns: can't change" in command("rescore", "run", "eval.calls.turns=last", cwd=tmp_path, status=1)
