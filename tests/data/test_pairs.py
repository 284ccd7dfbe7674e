"""Preference pairs in the forms that people have them, and their tokens."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from genexp.core.errors import GenexpError
from genexp.data.loading import iter_examples
from genexp.data.overlap import seen_in
from genexp.data.spec import DataSpec
from genexp.data.trl_columns import with_pair_columns
from genexp.models.tiny import tiny_tokenizer
from genexp.runs.config import parse_config
from genexp.training.trl_data import preference_data
from tests.support.harness import write_rows
from tests.support.templates import TEMPLATES, assistant, call, codec_of, family_tokenizer, tool, user

SYSTEM = {"role": "system", "content": "Be brief."}
START = [user("Hi"), assistant("Hello"), user("Sky?")]
BLUE, RED = assistant("Blue"), assistant("Red")
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Sky?\n\nAssistant:"


def sharegpt(*turns):
    return [{"from": {"user": "human", "assistant": "gpt"}[turn["role"]], "value": turn["content"]} for turn in turns]


# Each form, with the keys that it needs, and the turns that its prompt must have.
FORMS = {
    "texts": ({"prompt": "Sky?", "chosen": "Blue", "rejected": "Red"}, {"chat": True}, START[2:]),
    "TRL's turns": ({"prompt": START, "chosen": [BLUE], "rejected": [RED]}, {}, START),
    "a text and turns": ({"prompt": "Sky?", "chosen": [BLUE], "rejected": RED}, {}, START[2:]),
    "turns and texts": ({"messages": START, "chosen": "Blue", "rejected": "Red"}, {}, START),
    "whole conversations": ({"chosen": [*START, BLUE], "rejected": [*START, RED]}, {}, START),
    "hh-rlhf": ({"chosen": f"{TRANSCRIPT} Blue", "rejected": f"{TRANSCRIPT} Red"}, {"chat": True}, START),
    "ShareGPT": ({"chosen": sharegpt(*START, BLUE), "rejected": sharegpt(*START, RED)}, {}, START),
    "LLaMA-Factory": (
        {
            "system": "Be brief.",
            "conversations": sharegpt(*START),
            "chosen": sharegpt(BLUE)[0],
            "rejected": sharegpt(RED)[0],
        },
        {},
        [SYSTEM, *START],
    ),
    "UltraFeedback": (
        {"prompt": "Hi", "chosen": [*START, BLUE], "rejected": [*START, RED], "messages": [*START, BLUE]},
        {},
        START,
    ),
    "UltraFeedback's messages": (
        {"chosen": [*START, BLUE], "rejected": [*START, RED], "messages": [*START, BLUE]},
        {},
        START,
    ),
    "a conversation that has the chosen answer already": (
        {"messages": [*START, BLUE], "chosen": "Blue", "rejected": "Red"},
        {},
        START,
    ),
    "a prompt with more than the conversations repeat": (
        {"prompt": [SYSTEM, START[2]], "chosen": [START[2], BLUE], "rejected": [START[2], RED]},
        {},
        [SYSTEM, START[2]],
    ),
    "OpenAI": (
        {"input": {"messages": START}, "preferred_output": [BLUE], "non_preferred_output": [RED]},
        {"messages": "{{ input.messages }}", "chosen": "preferred_output", "rejected": "non_preferred_output"},
        START,
    ),
}


@pytest.fixture(scope="module")
def chat_codec():
    return codec_of(family_tokenizer("qwen2_5"))


@pytest.fixture(scope="module")
def plain_codec():
    return codec_of(tiny_tokenizer())


def pairs_of(**keys):
    return list(iter_examples(with_pair_columns(DataSpec(**keys))))


def decoded(codec, rows, **keys):
    data = preference_data(DataSpec(rows=rows, **keys), codec)
    return [
        tuple(codec.tokenizer.decode(row[f"{part}_ids"]) for part in ("prompt", "chosen", "rejected"))
        for row in data.rows
    ]


@pytest.mark.parametrize(("row", "keys", "prompt"), FORMS.values(), ids=FORMS)
def test_every_form_is_the_same_pair(row, keys, prompt):
    (example,) = pairs_of(rows=[row], **keys)
    assert list(example.messages) == prompt
    assert (example.chosen.references, example.rejected.references) == (("Blue",), ("Red",))
    assert example.chosen.messages == example.rejected.messages == example.messages
    assert not example.remarks


@pytest.mark.parametrize("spell", [json.dumps, repr])
@pytest.mark.parametrize("form", ["TRL's turns", "LLaMA-Factory", "UltraFeedback"])
def test_turns_in_a_tables_cells(tmp_path, form, spell):
    row, _, prompt = FORMS[form]
    with (tmp_path / "pairs.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([row, [cell if isinstance(cell, str) else spell(cell) for cell in row.values()]])
    (example,) = pairs_of(path=str(tmp_path / "pairs.csv"))
    assert (list(example.messages), example.rejected.references) == (prompt, ("Red",))


@pytest.mark.parametrize("form", ["hh-rlhf", "whole conversations"])
def test_a_prompt_that_the_conversations_lack_gets_a_remark(form):
    (example,) = pairs_of(rows=[FORMS[form][0] | {"prompt": "Sea?"}])
    assert "don't hold the row's prompt" in example.remarks[0]


def test_an_answer_that_is_json_stays_text():
    answers = {"chosen": '{"name": "Ada", "role": "user"}', "rejected": '[{"from": "Oslo", "value": 3}]'}
    (example,) = pairs_of(rows=[{"prompt": "As JSON?", **answers}])
    assert example.messages is None
    assert example.chosen.references + example.rejected.references == tuple(answers.values())


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "The sky is", "chosen": " blue", "rejected": " red"}, ("The sky is", " blue", " red")),
        ({"prompt": "The sky is", "chosen": "blue", "rejected": "red"}, ("The sky is", " blue", " red")),
        ({"chosen": "The sky is blue", "rejected": "The sky is black"}, ("The sky is", " blue", " black")),
        (
            {"chosen": f"{TRANSCRIPT} It is blue", "rejected": f"{TRANSCRIPT} It is"},
            (TRANSCRIPT, " It is blue", " It is"),
        ),
        ({"chosen": "天是蓝的", "rejected": "天是红的"}, ("天是", "蓝的", "红的")),
    ],
)
def test_plain_texts_get_one_space_and_one_eos(plain_codec, row, expected):
    prompt, chosen, rejected = expected
    end = plain_codec.tokenizer.eos_token
    assert decoded(plain_codec, [row]) == [(prompt, chosen + end, rejected + end)]


@given(st.text("ab \n", max_size=8), st.text("ab \n", max_size=8), st.text("ab \n", max_size=8))
def test_splitting_two_texts_loses_nothing(start, first, second):
    row = {"chosen": f"Q: {start}{first}x", "rejected": f"Q: {start}{second}y"}
    (example,) = pairs_of(rows=[row])
    assert {side: example.prompt + getattr(example, side).references[0] for side in row} == row


@pytest.mark.parametrize(
    "family",
    ["llama3", "qwen3", *(pytest.param(name, marks=pytest.mark.reference) for name in TEMPLATES[::5])],
)
def test_the_prompt_has_evaluations_tokens_and_the_answers_are_sfts(family):
    codec = codec_of(family_tokenizer(family))
    (row,) = preference_data(DataSpec(rows=[FORMS["TRL's turns"][0]]), codec).rows
    for side, answer in (("chosen", BLUE), ("rejected", RED)):
        (example,) = iter_examples(DataSpec(rows=[{"messages": [*START, answer]}], messages="messages"))
        assert row["prompt_ids"] == codec.prompt(example).ids.tolist()
        taught = codec.pair(example, answer["content"], training=True).ids.tolist()
        assert (
            codec.tokenizer.decode(row["prompt_ids"] + row[f"{side}_ids"]).rstrip()
            == codec.tokenizer.decode(taught).rstrip()
        )


def test_tools_calls_and_template_arguments_reach_the_template():
    tokenizer, tools = family_tokenizer("qwen3"), [tool("tide", port="string")]
    calling = assistant(tool_calls=[call("tide", port="Brest")])
    row = {"prompt": START, "chosen": [calling], "rejected": [RED], "tools": tools}
    ((prompt, chosen, _),) = decoded(
        codec_of(tokenizer), [row], chosen="chosen", rejected="rejected", template_args={"enable_thinking": False}
    )
    options = {"tools": tools, "tokenize": False, "enable_thinking": False}
    assert prompt == tokenizer.apply_chat_template(START, add_generation_prompt=True, **options)
    assert prompt + chosen == tokenizer.apply_chat_template([*START, calling], **options)


def test_an_answer_of_several_turns_is_kept_whole_with_a_warning(chat_codec, caplog):
    longer = [*START, assistant("Wait"), user("Well?"), BLUE]
    ((prompt, chosen, _),) = decoded(chat_codec, [{"chosen": longer, "rejected": [*START, RED]}])
    assert prompt.endswith("Sky?<|im_end|>\n<|im_start|>assistant\n")
    assert prompt + chosen == chat_codec.tokenizer.apply_chat_template(longer, tokenize=False)
    assert "1 rows have an answer of several turns" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"chosen": [*START, BLUE], "rejected": ""}, "`rejected` is empty"),
        ({"chosen": [*START, assistant(" ")], "rejected": [*START, RED]}, "the last turn of `chosen` is empty"),
        ({"chosen": [user("A"), BLUE], "rejected": [user("B"), RED]}, "`chosen` and `rejected` share no start"),
        (
            {"chosen": [SYSTEM, user("A"), BLUE], "rejected": [SYSTEM, user("B"), RED]},
            "`chosen` and `rejected` part at turn 2",
        ),
        ({"chosen": [*START, BLUE], "rejected": START}, "`rejected` must end with the assistant's answer"),
        ({"chosen": [BLUE], "rejected": [RED]}, "`chosen` and `rejected` share no start. If a column has their prompt"),
    ],
)
def test_a_broken_pair_names_its_line_and_can_be_skipped(tmp_path, caplog, row, message):
    path = str(write_rows(tmp_path / "pairs.jsonl", [FORMS["whole conversations"][0], row]))
    with pytest.raises(GenexpError, match=f"pairs.jsonl, line 2: {message}"):
        pairs_of(path=path)
    assert len(pairs_of(path=path, on_empty="skip")) == 1
    assert "Skipped 1 rows" in caplog.text


def test_texts_that_only_start_with_the_same_letter_share_no_start():
    with pytest.raises(GenexpError, match="row 1: `chosen` and `rejected` share no start"):
        pairs_of(rows=[{"question": "Sky?", "chosen": "Blue", "rejected": "Black"}])


def test_a_transcript_with_an_empty_answer_is_refused():
    with pytest.raises(GenexpError, match="row 1: `rejected` has no answer"):
        pairs_of(rows=[{"chosen": f"{TRANSCRIPT} Blue", "rejected": f"{TRANSCRIPT} "}])


def test_equal_pairs_are_left_out_with_a_warning(plain_codec, caplog):
    rows = [{"prompt": "Sky?", "chosen": "Blue", "rejected": rejected} for rejected in ("Red", "Blue", " Blue")]
    assert len(decoded(plain_codec, rows)) == 1
    assert "2 rows have the same `chosen` and `rejected`, and are left out; the first is rows, row 2" in caplog.text


def test_long_pairs_are_cut_skipped_or_refused(plain_codec, caplog):
    rows = [
        {"prompt": "0123456789abcdefghij", "chosen": "yes", "rejected": "no"},
        {"prompt": "Q", "chosen": "a" * 30, "rejected": "b"},
        {"prompt": "Q", "chosen": "a" * 30 + "b", "rejected": "a" * 30 + "c"},
        {"prompt": "Q", "chosen": "a", "rejected": "b"},
    ]
    end = plain_codec.tokenizer.eos_token
    fits = ("Q", f" a{end}", f" b{end}")
    cut = [("defghij", f" yes{end}", f" no{end}"), ("Q", " " + "a" * 10, f" b{end}"), fits]
    assert decoded(plain_codec, rows, max_length=12) == cut
    assert "2 rows were cut to fit `max_length` (12 tokens); the first is rows, row 1" in caplog.text
    assert "differ only beyond `max_length`, and are left out; the first is rows, row 3" in caplog.text
    assert decoded(plain_codec, rows, max_length=12, too_long="skip") == [fits]
    with pytest.raises(GenexpError, match="row 1: 25 tokens, and 12 fit"):
        decoded(plain_codec, rows, max_length=12, too_long="error")


def test_a_mix_has_weights_counts_a_fingerprint_and_overlap_keys(chat_codec):
    def mix(last_prompt):
        texts = [{"prompt": prompt, "chosen": "Yes", "rejected": "No"} for prompt in ("Sea?", last_prompt, "Unread?")]
        parts = [{"rows": texts, "chat": True, "limit": 2, "weight": 3}, {"rows": [FORMS["ShareGPT"][0]]}]
        return preference_data(DataSpec(mix=parts), chat_codec)

    data = mix("Sun?")
    assert (data.parts, data.counts) == ([(2, 3), (1, 1)], {"train_rows": 3, "train_too_long": 0})
    assert data.fingerprint != mix("Moon?").fingerprint
    asked = DataSpec(rows=[{"q": question} for question in ("Unread?", "sun?", "Hi", "Blue")], prompt="q")
    assert seen_in(data.key_files, list(iter_examples(asked))) == {1, 2}


PAIRS = {"path": "pairs.jsonl", "prompt": "prompt", "chosen": "chosen", "rejected": "rejected"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"data": PAIRS}, "data.chosen: is for trainer.method=dpo"),
        ({"data": {"mix": [{"path": "a.txt"}, PAIRS]}}, r"data.mix\[1\].chosen: is for trainer.method=dpo"),
        ({"data": {"path": "pairs.jsonl", "chosen": "chosen"}}, "data.chosen: needs `rejected`"),
        ({"data": {**PAIRS, "target": "answer"}}, "data.target: has no place in a pair.*Set it to null"),
        (
            {"mode": "eval", "eval": {"loss": {"type": "perplexity", "data": PAIRS}}},
            "eval.loss.data.chosen: is for DPO",
        ),
    ],
)
def test_a_pair_is_never_ignored(config, message):
    with pytest.raises(GenexpError, match=message):
        parse_config(config)
