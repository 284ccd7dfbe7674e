"""Taking an answer apart, and knowing where it ends."""

import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import genexp
from genexp.backends.stopping import StopConditions
from genexp.core.requests import Answer, Generate
from genexp.data.loading import iter_examples
from genexp.data.spec import DataSpec
from genexp.training.sequences import training_sequences
from tests.support.templates import assistant, call, codec_of, family_tokenizer, tool, user, with_loss

family = functools.cache(lambda name: codec_of(family_tokenizer(name)))


def generated(name, written, row=None, **options):
    """What comes of a model that writes this, token by token."""
    codec = family(name)
    (example,) = iter_examples(DataSpec(rows=[{"m": [user("Hi")], **(row or {})}], messages="m"))
    prompt, ending = (
        codec.prompt(example),
        StopConditions(codec, Generate(**{"max_new_tokens": 999} | options), None, True),
    )
    ids = codec.tokenize(written)
    end = next(at for at in range(1, len(ids) + 1) if ending.is_over(ids[:at], prompt))
    return ending.answer(ids[:end], prompt)


REASONED = {
    "qwen3": "<think>\nOne.\nTwo.\n</think>\n\n",
    "qwen3_5_think": "One.\nTwo.\n</think>\n\n",
    "deepseek_r1_distill": "One.\nTwo.\n</think>\n\n",
    "glm4moe": "\n<think>One.\nTwo.</think>\n",
    "gptoss": "<|channel|>analysis<|message|>One.\nTwo.<|end|><|start|>assistant<|channel|>final<|message|>",
    "llama3": "<think>One.\nTwo.</think>\n\n",
}


@pytest.mark.parametrize("name", REASONED)
def test_stop_strings_apply_to_the_answer_alone(name):
    assert generated(name, REASONED[name] + "Nine.\nMore", stop="\n") == (Answer("Nine.", "One.\nTwo."), False)


@pytest.mark.parametrize("name", REASONED)
def test_an_answer_cut_off_in_its_reasoning_is_empty_and_truncated(name):
    length = len(family(name).tokenize(REASONED[name].partition("Two")[0]))
    answer, truncated = generated(name, REASONED[name], max_new_tokens=length, stop="\n")
    assert (answer, truncated) == (Answer("", "One.", unfinished=True), True)


WORDS = st.text("abc é\"'\\{}[](),:<>\n7", min_size=1, max_size=8).map(lambda text: f"x{text}x")
VALUES = st.recursive(
    st.integers() | st.booleans() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("kl"), inner, max_size=2),
    max_leaves=4,
)


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "glm4moe", "deepseek_r1_distill", "gptoss", "llama3_1", "gemma4"]
)
@settings(max_examples=15)
@given(arguments=st.dictionaries(st.sampled_from(["a", "b_c", "name"]), VALUES))
def test_any_arguments_come_back_as_they_were_written(name, arguments):
    types = {key: "string" if isinstance(value, str) else "object" for key, value in arguments.items()}
    wanted = {"name": "fn", "arguments": arguments}
    row = {"m": [user("Hi"), assistant(tool_calls=[{"function": wanted}])], "tools": [tool("fn", **types)]}
    (sequence,) = training_sequences(DataSpec(rows=[row], messages="m"), family(name))
    answer, _ = generated(name, with_loss(sequence, family(name).tokenizer), {"tools": row["tools"]})
    assert answer == Answer("", tool_calls=(wanted,))


def test_calls_as_gpt_oss_really_writes_them_and_malformed_ones():
    tools = {"tools": [tool("fn", a="integer")]}
    written = '<|channel|>commentary to=functions.fn <|constrain|>json<|message|>{"a": 1}<|call|>'
    assert generated("gptoss", written, tools)[0] == Answer("", tool_calls=({"name": "fn", "arguments": {"a": 1}},))
    broken = generated("qwen3", 'Sure.<tool_call>\n{"name": "fn", "arguments": {"a": }}\n</tool_call><|im_end|>', tools)
    assert broken[0] == Answer("Sure.", malformed=True)


@pytest.mark.parametrize(
    ("prediction", "scores"),
    [
        ('{"name": "b", "arguments": {"on": true}} {"name": "a", "arguments": {"y": [2], "x": 1.0}}', (1, 1, 1)),
        ('{"name": "b", "arguments": {"on": 1}} {"name": "a", "arguments": {"y": [2], "x": 1}}', (0, 1, 1)),
        ('{"name": "b", "arguments": {"on": true}}', (0, 0, 1)),
        ('{"name": "b", "arguments": {"on": tru', (0, 0, 0)),
        ("I can't.", (0, 0, 0)),
    ],
)
def test_calls_compare_as_json_values_in_any_order(prediction, scores):
    answer = assistant(tool_calls=[call("a", x=1, y=[2]), call("b", on=True)])
    data = {"rows": [{"messages": [user("Go"), answer], "prediction": prediction}]}
    metrics = genexp.evaluate(None, None, {"c": {"type": "tool_calls", "data": data}})
    assert tuple(metrics[f"eval/c/{name}"] for name in ("call_accuracy", "name_accuracy", "parsed")) == scores


@pytest.mark.parametrize("name", ["qwen3_5_think", "glm4moe"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "10115"),
        ({"type": "str, optional"}, "10115"),
        ({"enum": ["1", "2"]}, "2"),
        ({"type": ["string", "null"]}, None),
        ({"type": ["string", "integer"]}, 7),
        ({"type": "List[str]"}, ["7"]),
    ],
    ids=str,
)
@pytest.mark.parametrize("flat", [False, True])
def test_the_schema_tells_text_from_a_number_however_it_is_written(name, schema, value, flat):
    properties, wanted = {"post code": schema}, {"name": "fn", "arguments": {"post code": value}}
    tools = [{"name": "fn", "parameters": properties if flat else {"type": "object", "properties": properties}}]
    row = {"m": [user("Hi"), assistant(tool_calls=[wanted])], "tools": tools}
    (sequence,) = training_sequences(DataSpec(rows=[row], messages="m"), family(name))
    assert generated(name, with_loss(sequence, family(name).tokenizer), {"tools": tools})[0].tool_calls == (wanted,)


def test_a_finished_answer_is_not_the_start_of_a_mark():
    assert generated("qwen3", "<think>\n\n</think>\n\n<<|im_end|>")[0].text == "<"
    assert generated("qwen3", "<", max_new_tokens=1) == (Answer(""), True)


def test_reasoning_with_no_opening_tag_is_split_as_its_reference_is():
    assert generated("llama3", "Seven threes.</think>21<|eot_id|>")[0] == Answer("21", "Seven threes.")


CALL = {"name": "fn", "arguments": {"a": 1}}


def call_accuracy(row, **data):
    data = {"rows": [row | {"tools": [tool("fn", a="integer")]}], **data}
    return genexp.evaluate(None, None, {"c": {"type": "tool_calls", "data": data}})["eval/c/call_accuracy"]


@pytest.mark.parametrize("written", [json.dumps([CALL]), f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"])
@pytest.mark.parametrize("prediction", [json.dumps(CALL), CALL, [CALL], [{"function": CALL}], "No idea.", []], ids=str)
def test_calls_that_the_reference_writes_as_text_are_expected(written, prediction):
    expected = prediction not in ("No idea.", [])
    assert call_accuracy({"a": written, "prediction": prediction}, target="a") == expected
    assert call_accuracy({"messages": [user("Go"), assistant(written)], "prediction": prediction}) == expected


@pytest.mark.parametrize("written", ["[fn(a=1)]", "{'name': 'fn', 'arguments': {}}", "<tool_call>fn</tool_call>"])
def test_a_reference_whose_call_cannot_be_read_is_refused(written):
    with pytest.raises(genexp.GenexpError, match="row 1: the answer seems to call a tool"):
        call_accuracy({"messages": [user("Go"), assistant(written)], "prediction": "No idea."})


@pytest.mark.parametrize(("prediction", "scores"), [("<think>7?</think> 42", (1, 0)), ("<think>42, or", (0, 1))])
def test_a_saved_answers_reasoning_is_never_scored(prediction, scores):
    data = {"rows": [{"prediction": prediction, "references": "42"}]}
    metrics = genexp.evaluate(None, None, {"e": {"type": "exact_match", "data": data, "extract": r"(\d+)"}})
    assert (metrics["eval/e/exact_match"], metrics["eval/e/truncated"]) == scores


def test_an_answer_that_is_ordinary_json_calls_nothing():
    born = '{"name": "Ada", "born": 1815}'
    assert call_accuracy({"messages": [user("Who?"), assistant(born)], "prediction": born}) == 1


@pytest.mark.parametrize(("name", "expected"), [("fn", 1), ("other", 0)])
def test_only_evaluators_that_compare_calls_take_them_out_of_the_text(name, expected):
    row = {"messages": [user("Go"), assistant(json.dumps(CALL))], "tools": [tool("fn", a="integer")]}
    data = {"rows": [row | {"prediction": json.dumps(CALL | {"name": name})}], "messages": "messages"}
    own = {"type": "function", "function": lambda text, references, row: text in references, "keys": ["same"]}
    metrics = genexp.evaluate(None, None, {"e": {"type": "exact_match", "data": data}, "f": own | {"data": data}})
    assert metrics["eval/e/exact_match"] == metrics["eval/f/same"] == expected
