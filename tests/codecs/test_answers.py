"""Taking an answer apart, and knowing where it ends."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import genexp
from genexp.backends.ending import Ending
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
    prompt, ending = codec.prompt(example), Ending(codec, Generate(**{"max_new_tokens": 999} | options), None, True)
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
