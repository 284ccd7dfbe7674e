"""Conversations as people save them, and what is trained and scored in each."""

import datetime
import json

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

import genexp
from genexp.codecs.audit import Audit
from genexp.codecs.kinds import make_codec
from genexp.core.errors import GenexpError
from genexp.data.loading import iter_examples
from genexp.data.spec import DataSpec, FewShot
from genexp.models.tiny import tiny_config, tiny_tokenizer
from genexp.training.dataset import prepare_dataset
from genexp.training.sequences import training_sequences
from tests.support.jobs import TINY_JOB, composed, run
from tests.support.models import causal_model, evaluated
from tests.support.templates import assistant, call, codec_of, family_tokenizer, tool, user, with_loss

QWEN = codec_of(family_tokenizer("qwen2_5"))
TIDE = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call><|im_end|>'


def custom(turn, prompt=""):
    template = "{% for m in messages %}[{{ m.role }}]" + turn + "{% endfor %}"
    template += "{% if add_generation_prompt %}[assistant]" + prompt + "{% endif %}"
    return codec_of(tiny_tokenizer(extra_special_tokens=["<eot>"], chat_template=template))


def sequences(messages, codec=QWEN, row=None, **spec):
    return list(training_sequences(DataSpec(rows=[{"m": messages, **(row or {})}], messages="m", **spec), codec))


def trained(messages, codec=QWEN, **options):
    return [with_loss(each, codec.tokenizer) for each in sequences(messages, codec, **options)]


def text(messages, codec=QWEN, **options):
    return codec.tokenizer.decode(sequences(messages, codec, **options)[-1].ids)


@pytest.mark.parametrize(
    "answer",
    [
        assistant(None, tool_calls=[call("tide", port="Brest")]),
        assistant(tool_calls=[{"function": {"name": "tide", "arguments": '{"port": "Brest"}'}}]),
        {"role": "assistant", "tool_calls": json.dumps([{"name": "tide", "arguments": {"port": "Brest"}}])},
        assistant(None, function_call={"name": "tide", "arguments": '{"port": "Brest"}'}),
        {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Brest"}}'},
    ],
)
def test_a_call_carries_loss_however_it_is_spelled_and_the_reply_does_not(answer):
    assert trained([user("When?"), answer]) == [TIDE]
    later = [{"from": "observation", "value": "06:40"}, {"from": "gpt", "value": "At dawn."}]
    assert trained([user("When?"), answer, *later]) == [TIDE + "At dawn.<|im_end|>"]
    assert "<tool_response>\n06:40" in text([user("When?"), answer, *later])


@pytest.mark.parametrize("as_text", [False, True])
def test_the_template_gets_the_rows_tools(as_text):
    tools, messages = [tool("tide", port="string")], [user("When?"), assistant("Soon.")]
    given = json.dumps([each["function"] for each in tools]) if as_text else tools
    expected = QWEN.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    assert text(messages, row={"tools": given}) + "\n" == expected
    assert text(messages, row={"own": given}, tools="own") + "\n" == expected


def test_the_nulls_that_arrow_pads_objects_with_are_not_arguments(tmp_path):
    calls = [call("tide", port="Brest"), call("moon", day=3)]
    rows = [{"messages": [user("When?"), assistant(tool_calls=[each])]} for each in calls]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    examples = iter_examples(DataSpec(path=tmp_path / "rows.parquet", messages="messages"))
    assert [each.tool_calls for each in examples] == [[each["function"]] for each in calls]


def test_weight_zero():
    messages = [user("6 x 7?"), assistant("48", weight=0), user("Again."), assistant("42", weight=1)]
    assert trained(messages) == ["42<|im_end|>"]
    with pytest.raises(GenexpError, match="row 1: in turn 2, `weight` is 0.5"):
        trained([user("Hi"), assistant("Ho", weight=0.5)])


def test_content_parts():
    parts = [{"type": "text", "value": "Al"}, {"type": "text", "text": "der."}]
    assert trained([user(parts), assistant(parts)]) == ["Alder.<|im_end|>"]
    with pytest.raises(GenexpError, match="in turn 1, a content part has the type 'audio'"):
        trained([user([{"type": "audio", "audio": "a.wav"}]), assistant("Hm.")])


def test_instruction_and_prefix_lead_the_first_question():
    assert "user\nA. B. Hi<" in text([user("Hi"), assistant("Ho")], prefix="A. ", instruction="B. ")


def test_template_args_come_from_the_config_or_the_row():
    codec, messages = codec_of(family_tokenizer("qwen3")), [user("Hi"), assistant("Ho")]
    off = {"enable_thinking": False}
    assert trained(messages, codec) == ["<think>\n\n</think>\n\nHo<|im_end|>"]
    assert trained(messages, codec, template_args=off) == ["Ho<|im_end|>"]
    assert trained(messages, codec, row={"chat_template_kwargs": off}) == ["Ho<|im_end|>"]
    with pytest.raises(GenexpError, match="'enable_thinkin', which the chat template never reads"):
        trained(messages, codec, template_args={"enable_thinkin": False})


def test_a_prompt_that_opens_the_reasoning():
    codec = custom("{{ m.content.split('</think>')[-1] }}<eot>", prompt="<think>")
    assert text([user("18/2"), assistant("<think>Half.</think>9")], codec).endswith("]<think>Half.</think>9<eot>")
    assert text([user("10/2"), assistant("5")], codec).endswith("]<think></think>5<eot>")


def test_a_template_that_rewrites_earlier_turns_is_trained_turn_by_turn():
    codec = custom("{{ m.content if loop.last else m.content.split('</think>')[-1] }}<eot>", prompt="<think>")
    messages = [user("a"), assistant("<think>x</think>1"), user("b"), assistant("<think>y</think>2")]
    assert trained(messages, codec) == ["x</think>1<eot>", "y</think>2<eot>"]
    assert text(messages, codec) == "[user]a<eot>[assistant]1<eot>[user]b<eot>[assistant]<think>y</think>2<eot>"
    result = evaluated(
        causal_model(vocab_size=258),
        {"type": "perplexity", "data": {"rows": [{"m": messages}], "messages": "m"}},
        codec.tokenizer,
    )
    assert result.metrics["tokens"] == 2 * (len("x</think>1") + 1)


def test_what_a_template_drops_is_reported():
    codec = custom("{{ m.content if m.role != 'tool' }}<eot>")
    with pytest.raises(GenexpError, match="row 1: the chat template drops the tool calls of turn 2"):
        trained([user("a"), assistant(tool_calls=[call("tide")])], codec)
    with pytest.raises(GenexpError, match="drops the text of turn 2, whose role is 'tool'"):
        trained([user("a"), {"role": "tool", "content": "a"}, assistant("a")], codec)
    rows = [{"m": [user("a"), assistant("b", reasoning_content="Because.")], "tools": [tool("tide")]}] * 2
    audit = Audit(codec, spec := DataSpec(rows=rows, messages="m"))
    list(training_sequences(spec, codec, audit))
    assert audit.findings.warnings("data") == [
        "data: 2 rows have tools, which the chat template doesn't show to the model; the first is rows, row 1.",
        "data: 2 rows have reasoning, which the chat template drops; the first is rows, row 1.",
    ]


@given(st.lists(st.integers(1, 60), min_size=1, max_size=4), st.integers(1, 90), st.integers(70, 200))
def test_a_long_conversation_keeps_its_system_turn_and_the_templates_tokens(lengths, answer, limit):
    messages = [{"role": "system", "content": "Be brief."}]
    for length in lengths:
        messages += [user("q" * length), assistant("a" * answer)]
    (sequence,) = sequences(messages, max_length=limit)
    found = QWEN.tokenizer.decode(sequence.ids)
    kept = [
        each.split("\n", 1)
        for each in found.removesuffix("<|im_end|>").replace("<|im_start|>", "").split("<|im_end|>\n")
    ]
    rebuilt = [{"role": role, "content": content} for role, content in kept]
    assert found + "\n" == QWEN.tokenizer.apply_chat_template(rebuilt, tokenize=False)
    assert rebuilt[0] == messages[0]
    assert [each["role"] for each in rebuilt[1:]] == ["user", "assistant"] * (len(rebuilt) // 2)
    assert len(sequence.ids) <= limit
    assert sequence.cut == (rebuilt != messages)
    assert rebuilt[1:] == messages[1 - len(rebuilt) :] or (len(rebuilt) == 3 and len(sequence.ids) >= limit - 1)


def test_too_long_skip_leaves_rows_out_and_counts_them(caplog):
    rows = [{"messages": [user("q" * length), assistant("a")]} for length in (3, 300, 5)]
    data = {"rows": rows, "messages": "messages", "too_long": "skip"}
    codec = make_codec("causal", tiny_config(), tiny_tokenizer())
    assert prepare_dataset(DataSpec(**data), codec).counts == {"train_rows": 2, "train_too_long": 1}
    result = evaluated(causal_model(), {"type": "exact_match", "data": data})
    assert (result.metrics["n"], result.metrics["too_long"]) == (2, 1)
    assert [row["prompt"] for row in result.samples] == ["user: qqq", "user: qqqqq"]
    assert "1 rows are too long for the model, and are left out; the first is rows, row 2" in caplog.text
    with pytest.raises(GenexpError, match="too few even for the system turn"):
        sequences([{"role": "system", "content": "s" * 99}, user("q"), assistant("a")], max_length=90)


def test_the_date_is_the_runs_own(tmp_path):
    template = "{{ strftime_now('%-d %B %Y') }}{% for m in messages %} {{ m.content }}{% endfor %}"
    codec = make_codec("causal", tiny_config(), tiny_tokenizer(chat_template=template), datetime.date(2001, 2, 3))
    assert text([user("a"), assistant("b")], codec) == "3 February 2001 a b<|endoftext|>"

    data = {"rows": [{"messages": [user("a"), assistant("b")]}] * 4, "messages": "messages"}
    job = TINY_JOB | {"data": data, "eval": {"p": {"type": "perplexity", "data": data}}}
    short = {
        "model": {"chat_template": template},
        "trainer": {"max_steps": 2, "save_steps": 2, "lr_scheduler_type": "constant"},
    }
    first = run(tmp_path / "a", short, {"model": {"chat_date": "2001-02-03"}, "trainer": {"max_steps": 3}}, base=job)
    second = run(tmp_path / "b", short, base=job, before=lambda: _backdate(tmp_path / "b"))
    run(tmp_path / "b", short, {"resume": "auto", "trainer": {"max_steps": 3}}, base=job)
    assert second.manifest()["date"] == "2001-02-03"
    assert second.latest_metrics()["eval/p/loss"] == first.latest_metrics()["eval/p/loss"]


def _backdate(folder):
    from genexp.runs.folder import RunFolder

    RunFolder(folder).update_manifest(date="2001-02-03")


def test_presets_follow_the_chat_keys():
    keys = ["data.messages=m", "data.tools=t", "data.template_args.enable_thinking=false", "data.too_long=skip"]
    config = composed("data.path=x.jsonl", "eval=[exact_match,perplexity,text_overlap]", *keys)
    found = {(each.data.tools, each.data.too_long, *each.data.template_args) for each in config.evaluators.values()}
    assert found == {("t", "skip", "enable_thinking")}


def test_saved_answers_lose_their_reasoning_too():
    rows = [{"m": [user("a"), assistant("<think>x</think>9")], "prediction": "<think>y</think>\n9"}]
    metrics = genexp.evaluate(None, None, {"e": {"type": "exact_match", "data": {"rows": rows, "messages": "m"}}})
    assert metrics["eval/e/exact_match"] == 1


def test_presets_read_and_prompt_as_training_does_while_the_path_is_the_same():
    keys = {"instruction": "Say:", "system": "S", "chat": True, "sheet": "new", "sample_by": "paragraph"}
    overrides = ["data.path=x", "eval=[classification,multiple_choice]", "eval.classification.data.path=y"]
    overrides += ["data.split=train", "data.fewshot=2", "data.columns=[q,a]"]
    evaluators = composed(*overrides, *(f"data.{key}={value}" for key, value in keys.items())).evaluators
    assert {key: getattr(evaluators["multiple_choice"].data, key) for key in keys} == keys
    assert all(getattr(evaluators["classification"].data, key) == getattr(DataSpec, key) for key in keys)
    assert evaluators["multiple_choice"].data.fewshot == FewShot(n=2, split="train")
    assert evaluators["classification"].data.columns == ("q", "a")


def test_tools_may_be_missing_from_some_rows_but_not_from_all():
    rows = [{"m": [user("a")]}, {"m": [user("b")], "offered": [tool("tide")]}]
    assert [bool(each.tools) for each in iter_examples(DataSpec(rows=rows, messages="m", tools="offered"))] == [0, 1]
    with pytest.raises(GenexpError, match="unknown column 'tools'"):
        list(iter_examples(DataSpec(rows=rows, messages="m", tools="tools")))


@pytest.mark.parametrize(("column", "spec"), [("system", {}), ("persona", {"system": "{{ persona }}"})])
def test_a_rows_own_system_prompt_and_functions(column, spec):
    row = {column: "Be terse.", "functions": [tool("tide", port="string")["function"]]}
    shown = text([user("a"), assistant("b")], row=row, **spec)
    assert shown.startswith("<|im_start|>system\nBe terse.")
    assert '"name": "tide"' in shown
    assert "Tools" not in text([user("a"), assistant("b")], row={"functions": "sin, cos"})


def test_a_long_rows_trained_turn_outlasts_those_after_it():
    (kept,) = trained([user("q " * 99), assistant("Yes."), user("And?"), assistant("No.", weight=0)], max_length=170)
    assert kept == "Yes.<|im_end|>"


def test_every_reasoning_part_is_trained():
    parts = [{"type": kind, "text": each} for kind, each in (("thinking", "A."), ("thinking", "B."), ("text", "C."))]
    assert "A.\n\nB." in trained([user("a"), assistant(parts)], codec_of(family_tokenizer("qwen3")))[0]
