"""Chat rows as other tools save them. Every key is read, shown by the template, warned of or refused."""

import json
import random

import pytest

import genexp
from genexp.codecs.audit import Audit, findings_without_a_model
from genexp.core.errors import GenexpError
from genexp.data.loading import iter_examples
from genexp.data.spec import DataSpec
from genexp.models.tiny import tiny_tokenizer
from genexp.training.sequences import training_sequences
from tests.support.models import causal_model, evaluated
from tests.support.templates import assistant, call, codec_of, family_tokenizer, tool, user, with_loss

QWEN = codec_of(family_tokenizer("qwen2_5"))
TOOLS = [tool("tide", port="string"), tool("moon", day="integer")]
TIDE, MOON = call("tide", port="Brest"), call("moon", day=3)
QUESTION, ANSWER = user("When?"), assistant("At dawn.")


def reply(content, to=TIDE):
    return {"role": "tool", "tool_call_id": to["id"], "name": to["function"]["name"], "content": content}


def prepared(*rows, codec=QWEN, **keys):
    """Return the training text with the loss in brackets, and the warnings."""
    spec = DataSpec(rows=list(rows), **({} if "prompt" in keys else {"messages": "messages"}) | keys)
    audit, pieces = Audit(codec, spec), []
    for sequence in training_sequences(spec, codec, audit):
        pieces.append(f"{codec.tokenizer.decode(sequence.ids)} [{with_loss(sequence, codec.tokenizer)}]")
    return "\n".join(pieces), audit.findings.warnings("data")


def row(*messages, tools=TOOLS):
    return {"messages": list(messages), "tools": tools}


def expected(messages, loss, tools=TOOLS):
    """As plain transformers renders the clean conversation, with no warning."""
    text = QWEN.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False).removesuffix("\n")
    return f"{text} [{loss}]", []


def written(*calls, words=""):
    blocks = [f"<tool_call>\n{json.dumps(each['function'])}\n</tool_call>" for each in calls]
    return "\n".join(filter(None, [words, *blocks])) + "<|im_end|>"


def custom(turn, tools=""):
    source = tools + "{% for m in messages %}[{{ m.role }}]" + turn + "<eot>{% endfor %}"
    source += "{% if add_generation_prompt %}[assistant]{% endif %}"
    return codec_of(tiny_tokenizer(extra_special_tokens=["<eot>"], chat_template=source))


@pytest.mark.parametrize(
    "turns",
    [
        [assistant("Wait.", tool_calls=[TIDE]), assistant(None, tool_calls=[MOON])],
        [
            assistant("Wait."),
            *({"role": "tool_call", "content": json.dumps(each["function"])} for each in (TIDE, MOON)),
        ],
        [assistant("Wait."), *({"type": "function_call", **each["function"]} for each in (TIDE, MOON))],
    ],
)
def test_calls_in_turns_of_their_own_are_one_answer(turns):
    clean = [QUESTION, assistant("Wait.", tool_calls=[TIDE, MOON])]
    assert prepared(row(QUESTION, *turns)) == expected(clean, written(TIDE, MOON, words="Wait."))
    for calls, score in (([TIDE, MOON], 1), ([MOON], 0)):
        data = {"rows": [row(QUESTION, *turns) | {"prediction": calls}]}
        assert genexp.evaluate(None, None, {"c": {"type": "tool_calls", "data": data}})["eval/c/call_accuracy"] == score


def test_other_assistant_turns_in_a_row_are_remarked_on():
    (warning,) = prepared(row(QUESTION, assistant(tool_calls=[TIDE]), ANSWER))[1]
    assert "1 rows have two assistant turns in a row" in warning


FLAGS = ["loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "train", "training", "trainable"]


@pytest.mark.parametrize(("flag", "off", "on"), [*((flag, 0, True) for flag in FLAGS), ("masked", True, False)])
def test_a_loss_flag_works_as_weight_does(flag, off, on):
    flagged = [QUESTION | {flag: off}, assistant("Noon.", **{flag: off}), user("No."), ANSWER | {flag: on}]
    clean = [QUESTION, assistant("Noon."), user("No."), ANSWER]
    assert prepared(row(*flagged)) == expected(clean, "At dawn.<|im_end|>")


@pytest.mark.parametrize(
    ("messages", "key"),
    [
        ([QUESTION, ANSWER | {"loss_scale": 2}], "loss_scale"),
        ([QUESTION, ANSWER | {"train": "no"}], "train"),
        ([QUESTION, ANSWER | {"mask": 1}], "mask"),
        ([QUESTION, ANSWER | {"trainDetail": [{"begin_offset": 0, "train": False}]}], "trainDetail"),
        ([QUESTION | {"train": True}, ANSWER], "train"),
        ([QUESTION, assistant([{"type": "text", "text": "Hm. ", "weight": 0}, "Dawn."])], "weight"),
        ([QUESTION, assistant(tool_calls=[TIDE | {"loss": False}])], "loss"),
    ],
)
def test_loss_that_cannot_be_followed_is_refused_only_where_there_is_loss(messages, key):
    with pytest.raises(GenexpError, match=f"row 1: .*has the key `{key}`.*where the loss falls"):
        prepared(row(*messages))
    examples = iter_examples(DataSpec(rows=[row(*messages)], messages="messages"))
    (warning,) = findings_without_a_model(examples).warnings("data")
    assert f"`{key}`" in warning


def test_flags_that_contradict_each_other_are_refused():
    with pytest.raises(GenexpError, match="in turn 2, one flag gives the turn loss"):
        prepared(row(QUESTION, ANSWER | {"weight": 1, "loss": False}))


@pytest.mark.parametrize("key", ["arguments", "parameters", "args", "input"])
@pytest.mark.parametrize("arguments", [{"port": "Brest"}, '{"port": "Brest"}'])
def test_arguments_under_any_usual_key(key, arguments):
    bare = {"arguments": {}, "name": "tide", key: arguments}
    for spelled in (bare, {"function": bare}, {"function": {"name": "tide"}, key: arguments}):
        given = prepared(row(QUESTION, assistant(tool_calls=[spelled])))
        assert given == expected([QUESTION, assistant(tool_calls=[TIDE])], written(TIDE))
    saved = {"name": "tide", key: arguments}
    rows = [row(QUESTION, assistant(tool_calls=[TIDE])) | {"prediction": each} for each in (saved, json.dumps(saved))]
    assert (
        genexp.evaluate(None, None, {"c": {"type": "tool_calls", "data": {"rows": rows}}})["eval/c/call_accuracy"] == 1
    )


@pytest.mark.parametrize(
    ("turn", "key"),
    [
        (assistant(tool_calls=[{"name": "tide", "params": {"port": "Brest"}}]), "params"),
        (assistant(tool_calls=[{"name": "tide", "arguments": {}, "kwargs": '{"port": "Brest"}'}]), "kwargs"),
        (assistant(tool_calls=[{"name": "tide", "port": "Brest"}]), "port"),
        (assistant(tool_calls=[{"name": "tide", "arguments": {"port": "a"}, "args": {"port": "b"}}]), "args"),
        (assistant("Wait.", toolCalls=[TIDE]), "toolCalls"),
        (assistant("Wait.", extra={"actions": [TIDE]}), "extra"),
        (assistant("Wait.", function_calls='tide(port="Brest")'), "function_calls"),
        (assistant(tool_calls=[TIDE], function_call=MOON["function"]), "function_call"),
        (assistant(None, refusal="I can't."), "refusal"),
    ],
)
def test_an_answer_under_an_unknown_key_is_refused_by_that_name(turn, key):
    with pytest.raises(GenexpError, match=f"row 1: .*`{key}`"):
        prepared(row(QUESTION, turn))
    data = {"rows": [row(QUESTION, turn) | {"prediction": "Wait."}], "messages": "messages"}
    with pytest.raises(GenexpError, match=f"row 1: .*`{key}`"):
        genexp.evaluate(None, None, {"e": {"type": "exact_match", "data": data}})


def test_a_call_in_both_the_text_and_the_field_is_refused():
    with pytest.raises(GenexpError, match="the same call in its text and in `tool_calls`"):
        prepared(row(QUESTION, assistant(written(TIDE).removesuffix("<|im_end|>"), tool_calls=[TIDE])))


def test_reasoning_in_both_the_text_and_the_field_is_trained_once():
    both = assistant("<think>\nTides.\n</think>\n\nAt dawn.", reasoning_content="Tides.")
    text, _ = prepared(row(QUESTION, both), codec=codec_of(family_tokenizer("qwen3")))
    assert text.endswith("[<think>\nTides.\n</think>\n\nAt dawn.<|im_end|>]")


@pytest.mark.parametrize("key", ["input_schema", "inputSchema", "parameters"])
@pytest.mark.parametrize("spell", [dict, json.dumps])
def test_a_tools_schema_under_any_usual_key(key, spell):
    tools = [{"name": "tide", "description": "tide", key: spell(TOOLS[0]["function"]["parameters"])}]
    assert prepared(row(QUESTION, ANSWER, tools=tools)) == expected([QUESTION, ANSWER], "At dawn.<|im_end|>", TOOLS[:1])


@pytest.mark.parametrize(
    "wrapped", ["<tool_response>06:40</tool_response>", "<tool_response>\n06:40\n</tool_response>\n"]
)
def test_a_reply_keeps_one_wrapper(wrapped):
    def conversation(content):
        return row(QUESTION, assistant(tool_calls=[TIDE]), reply(content), ANSWER)

    assert prepared(conversation(wrapped))[0] == prepared(conversation("06:40"))[0]
    other_tags = custom("{{ '[R]' ~ m.content ~ '[/R]' if m.role == 'tool' else m.content }}{{ m.tool_calls or '' }}")
    assert "[tool][R]06:40[/R]<eot>" in prepared(conversation("[R]06:40[/R]"), codec=other_tags)[0]
    assert f"[R]{wrapped}[/R]" in prepared(conversation(wrapped), codec=other_tags)[0]
    with pytest.raises(GenexpError, match="doesn't end with </tool_response>"):
        prepared(conversation(wrapped + "and more"))


def test_calls_and_replies_in_content_parts():
    uses = [{"type": "tool_use", "id": name, "name": name, "input": each["function"]["arguments"]} for name, each in
            (("tide", TIDE), ("moon", MOON))]  # fmt: skip
    results = [
        {"type": "tool_result", "tool_use_id": "tide", "content": "06:40", "is_error": False},
        {"type": "tool_result", "tool_use_id": "moon", "content": [{"type": "text", "text": "Full"}]},
    ]
    given = row(QUESTION, assistant([{"type": "text", "text": "Wait."}, *uses]), user([*results, "So?"]), ANSWER)
    clean = [QUESTION, assistant("Wait.", tool_calls=[TIDE, MOON]), reply("06:40"), reply("Full"), user("So?"), ANSWER]
    assert prepared(given) == expected(clean, written(TIDE, MOON, words="Wait.") + "At dawn.<|im_end|>")


def test_a_pair_gets_the_system_and_tools_columns():
    pair = {"system": "Be terse.", "tools": TOOLS, "q": "When?", "a": "At dawn."}
    clean = [{"role": "system", "content": "Be terse."}, QUESTION, ANSWER]
    assert prepared(pair, prompt="q", target="a", chat=True) == expected(clean, "At dawn.<|im_end|>")
    in_prompt, _ = prepared(pair, prompt="{{ system }} {{ q }}", target="a", chat=True)
    assert in_prompt.count("Be terse.") == 1
    (warning,) = prepared(pair | {"tools": "hammer, saw"}, prompt="q", target="a", chat=True)[1]
    assert "'tools' that is no list of functions" in warning


@pytest.mark.parametrize("target", ["At dawn.", [ANSWER]])
def test_with_a_target_the_messages_are_the_prompt(target):
    history = [QUESTION, assistant("Noon."), user("No.")]
    given = prepared(row(*history) | {"a": target}, target="a")
    assert given == expected([*history, ANSWER], "At dawn.<|im_end|>")
    rows = [row(*history) | {"a": target, "prediction": prediction} for prediction in ("At dawn.", "Noon.")]
    data = {"rows": rows, "messages": "messages", "target": "a"}
    assert genexp.evaluate(None, None, {"e": {"type": "exact_match", "data": data}})["eval/e/exact_match"] == 0.5


def test_a_target_replaces_the_conversations_own_answer_with_a_warning():
    text, (warning,) = prepared(row(QUESTION, assistant("Let me see: dawn.")) | {"a": "At dawn."}, target="a")
    assert text == expected([QUESTION, ANSWER], "At dawn.<|im_end|>")[0]
    assert "which `target` replaces" in warning


@pytest.mark.parametrize(("column", "value"), [("tool_defs", TOOLS), ("apis", json.dumps(TOOLS))])
def test_tools_in_another_column_are_named(column, value):
    messages = [QUESTION, assistant(tool_calls=[TIDE])]
    (warning,) = prepared({"messages": messages, column: value})[1]
    assert f"set `tools: {column}`" in warning
    assert prepared({"messages": messages, column: value}, tools=column) == expected(messages, written(TIDE))
    (warning,) = prepared({"messages": messages})[1]
    assert "call a tool that the model is never shown" in warning


def test_a_system_prompt_that_is_not_shown_is_named():
    (warning,) = prepared(row(QUESTION, ANSWER) | {"system_prompt": "Be terse."})[1]
    assert "set `system: '{{ system_prompt }}'`" in warning


@pytest.mark.parametrize("seed", range(20))
def test_any_other_key_changes_nothing_and_gets_one_warning_with_its_count(seed):
    generator = random.Random(seed)
    key = "".join(generator.choices("bcdfgh_", k=6))
    extra = {key: generator.choice(["text", 7, False, {"a": 1}, [1]])}
    codec = custom("{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}", "{{ tools[0].function.name }}")

    def conversation(place):
        added = {place: extra}
        question = user([{"type": "text", "text": "When?", **added.get("content part", {})}])
        calling = assistant(tool_calls=[TIDE | added.get("tool call", {})])
        turns = [turn | added.get("turn", {}) for turn in (question, calling, reply("06:40"), ANSWER)]
        return row(*turns, tools=[each | added.get("tool", {}) for each in TOOLS])

    clean, no_warnings = prepared(*[conversation(None)] * 3, codec=codec)
    assert no_warnings == []
    for place in ("turn", "content part", "tool call", "tool"):
        warning = f"data: 2 rows have the key `{key}` in a {place}, which is not used; the first is rows, row 2."
        assert prepared(conversation(None), *[conversation(place)] * 2, codec=codec) == (clean, [warning])


def test_a_key_that_the_template_reads_is_shown_without_a_warning():
    codec = custom("{{ m.name if m.role == 'user' }}{{ m.content }}{{ m.function_calls }}", "{{ tools | tojson }}")
    tools = [{"name": "tide", "strict": True}]
    text, warnings = prepared(
        row(QUESTION | {"name": "Ada"}, ANSWER | {"function_calls": "f()"}, tools=tools), codec=codec
    )
    assert warnings == []
    assert all(shown in text for shown in ("AdaWhen?", '"strict": true', "[At dawn.f()<eot>]"))
    (warning,) = prepared(row(QUESTION, ANSWER | {"name": "Bob"}), codec=codec)[1]
    assert "`name` in a turn" in warning


def test_replies_out_of_order_are_remarked_on_where_the_template_shows_no_ids():
    calling = assistant(tool_calls=[TIDE, MOON])
    assert prepared(row(QUESTION, calling, reply("06:40"), reply("Full", MOON), ANSWER))[1] == []
    warnings = prepared(row(QUESTION, calling, reply("Full", MOON), reply("06:40"), ANSWER))[1]
    assert "`tool_call_id` in a turn" in warnings[0]


def test_an_evaluator_warns_of_unused_keys(caplog):
    data = {"rows": [{"messages": [QUESTION | {"lang": "en"}, ANSWER]}], "messages": "messages"}
    evaluated(causal_model(), {"type": "exact_match", "data": data, "generate": {"max_new_tokens": 1}})
    assert caplog.text.count("1 rows have the key `lang` in a turn, which is not used") == 1


def test_scoring_saved_answers_warns_of_unused_keys(caplog):
    data = {"rows": [{"messages": [QUESTION | {"lang": "en"}, ANSWER], "prediction": "No."}], "messages": "messages"}
    genexp.evaluate(None, None, {"e": {"type": "exact_match", "data": data}})
    assert caplog.text.count("1 rows have the key `lang` in a turn, which is not used") == 1
