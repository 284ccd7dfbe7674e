"""Every template that TRL ships. Words in capitals mark who wrote what."""

import copy
import itertools
import json
import re
import traceback
from contextlib import suppress

import pytest

from genexp.codecs.chat.turns import DROPS_REASONING, REASONING_IS_OFF
from genexp.core.errors import GenexpError
from genexp.core.requests import IGNORED_LABEL
from genexp.data.spec import DataSpec
from genexp.training.sequences import training_sequences
from tests.support.jobs import ROOT
from tests.support.templates import TEMPLATES, assistant, call, codec_of, family_tokenizer, tool, user, with_loss

TOOLS = [tool("tide", port="string", days="integer", code="string"), tool("moon.phase", flags="array", exact="boolean")]
TIDE, MOON = call("tide", port="BY_CALL1, é", days=2, code="7"), call("moon.phase", flags=["BY_CALL2", 1], exact=True)
REPLY = {"role": "tool", "name": "tide", "tool_call_id": TIDE["id"], "content": "TO_TOOL"}
CONVERSATIONS = {
    "single": [user("TO_USER1"), assistant("BY_TEXT1")],
    "system": [{"role": "system", "content": "TO_SYSTEM"}, user("TO_USER1"), assistant("BY_TEXT1")],
    "multi": [user("TO_USER1"), assistant("BY_TEXT1"), user("TO_USER2"), assistant("BY_TEXT2")],
    "reasoning": [
        user("TO_USER1"),
        assistant("BY_TEXT1", reasoning_content="BY_THOUGHT1"),
        user("TO_USER2"),
        assistant("BY_TEXT2", reasoning_content="BY_THOUGHT2"),
    ],
    "inline": [user("TO_USER1"), assistant("<think>\nBY_THOUGHT1\n</think>\n\nBY_TEXT1")],
    "tool": [user("TO_USER1"), assistant(tool_calls=[TIDE]), REPLY, assistant("BY_TEXT1")],
    "parallel": [user("TO_USER1"), assistant(tool_calls=[TIDE, MOON])],
}
MARK = re.compile(r"(?:BY|TO)_[A-Z]+\d?")
# What the templates of the families that matter most can't express.
FAMILIES = {
    "qwen3": [],
    "qwen3_5_think": [],
    "qwen3_5_nothink": [],
    "gptoss": ["parallel"],
    "glm4moe": [],
    "deepseek_r1_distill": [],
    "llama3_1": ["parallel"],
    "gemma3": ["tool", "parallel"],
}


def plain_renderings(tokenizer, messages, tools, **options):
    """`apply_chat_template` on each way in which people spell a conversation."""
    for parts, as_text, empty in itertools.product((False, True), (False, True), ("", None)):
        spelled = copy.deepcopy(messages)
        for turn in spelled:
            if "reasoning_content" in turn:
                turn["thinking"] = turn["reasoning"] = turn["reasoning_content"]
            for each in turn.get("tool_calls", ()) if as_text else ():
                each["function"]["arguments"] = json.dumps(each["function"]["arguments"], ensure_ascii=False)
            turn["content"] = turn["content"] or empty
            if parts and turn["content"] is not None:
                turn["content"] = [{"type": "text", "text": turn["content"]}]
        with suppress(Exception):
            kept = {"chat_template": "{% set messages = kept %}" + tokenizer.chat_template, "kept": spelled}
            given = kept if any(turn["content"] is None for turn in spelled) else {}  # or that None is dropped
            text = tokenizer.apply_chat_template(spelled, tools=tools, tokenize=False, **given, **options)
            if "'type': 'text'" not in text:
                yield text


def marks(value):
    return MARK.findall(value if isinstance(value, str) else json.dumps(value).replace("\\n", " "))


def check(codec, kind):
    """Whether the pairing is trained. Fails if it is wrong, or refused for no true reason."""
    tokenizer, messages = codec.tokenizer, CONVERSATIONS[kind]
    tools = TOOLS if kind in ("tool", "parallel") else None
    try:
        spec = DataSpec(rows=[{"messages": messages, "tools": tools}], messages="messages")
        sequences = list(training_sequences(spec, codec))
    except GenexpError:
        needed = {each for each in marks(messages) if "THOUGHT" not in each}
        assert not any(needed <= set(marks(text)) for text in plain_renderings(tokenizer, messages, tools))
        return False

    notes = {note for each in sequences for note in each.notes}
    expected = [each for each in marks(messages) if each.startswith("BY")]
    if DROPS_REASONING in notes:
        assert not any("BY_THOUGHT2" in text for text in plain_renderings(tokenizer, messages, tools))
        expected = [each for each in expected if "THOUGHT" not in each]
    assert sorted(marks(" ".join(with_loss(each, tokenizer) for each in sequences))) == sorted(expected)

    runs = []
    for sequence in sequences:
        has_loss = (sequence.labels != IGNORED_LABEL).tolist()
        starts = [at for at in range(1, len(has_loss)) if has_loss[at] and not has_loss[at - 1]]
        for start in starts:
            end = start + len(list(itertools.takewhile(bool, has_loss[start:])))
            runs.append((tokenizer.decode(sequence.ids[:start]), tokenizer.decode(sequence.ids[start:end])))
    turns = [at for at, each in enumerate(messages) if each["role"] == "assistant"]
    for at, (context, written) in zip(turns, runs, strict=True):
        served = list(plain_renderings(tokenizer, messages[:at], tools, add_generation_prompt=True))
        assert context in served or (REASONING_IS_OFF in notes and any(each.startswith(context) for each in served))
        _check_text(context, written, list(plain_renderings(tokenizer, messages[: at + 1], tools)), codec, kind)
        _check_reading(codec, context, written, messages[at], tools, DROPS_REASONING in notes)
    return True


def _check_text(context, written, finished, codec, kind):
    """Where a template keeps the prompt and the reasoning, the text is its own, and ends in a token that stops it."""
    stops = (*codec.chat.endings.written, *codec.chat.endings.of_next_turn, codec.tokenizer.eos_token)
    stop = next(each for each in stops if written.endswith(each))
    text = context + written.removesuffix(stop)
    assert not any(each in written.removesuffix(stop) for each in stops)
    comparable = [each for each in finished if each.startswith(context) and set(marks(written)) <= set(marks(each))]
    if comparable and kind != "inline" and text.count("</think>") == comparable[0].count("</think>"):
        assert any(each.startswith(text) and not marks(each[len(text) :]) for each in comparable)
    assert written.count("<think>") + context.rstrip().endswith("<think>") <= written.count("</think>") <= 1


def _check_reading(codec, context, written, message, tools, without_reasoning):
    stops = (*codec.chat.endings.written, *codec.chat.endings.of_next_turn, codec.tokenizer.eos_token)
    written = re.sub(f"({'|'.join(map(re.escape, stops))})$", "", written)
    answer = codec.answers.read(written, codec.chat.reasoning.is_open(context), tools, is_whole=True)
    said = marks(message)
    assert answer.text.strip() == "".join(each for each in said if "TEXT" in each)
    assert answer.reasoning == "".join(each for each in said if "THOUGHT" in each and not without_reasoning)
    assert list(answer.tool_calls) == [each["function"] for each in message.get("tool_calls", ())]
    assert not answer.malformed


def check_generation_marks(codec):
    """A training template says itself which tokens are the assistant's. Ours are the same, but for white space."""
    tokenizer, messages = codec.tokenizer, CONVERSATIONS["single"]
    theirs = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    (ours,) = training_sequences(DataSpec(rows=[{"messages": messages}], messages="messages"), codec)

    # The model stops at the end of its turn. After that, a template may still write a line break and EOS.
    length = len(ours.ids)
    assert ours.ids.tolist() == theirs["input_ids"][:length]
    assert tokenizer.decode(theirs["input_ids"][length:]).strip() in ("", tokenizer.eos_token)

    visible = [position for position in range(length) if tokenizer.decode([ours.ids[position]]).strip()]
    marked = [position for position in visible if theirs["assistant_masks"][position]]
    assert [position for position in visible if ours.labels[position] != IGNORED_LABEL] == marked
    assert ours.labels[marked].tolist() == ours.ids[marked].tolist()
    assert "BY_TEXT1" in with_loss(ours, tokenizer)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_refused_only_what_its_template_cannot_express(family):
    codec = codec_of(family_tokenizer(family))
    assert [kind for kind in CONVERSATIONS if not check(codec, kind)] == FAMILIES[family]


@pytest.mark.reference
def test_each_pairing_is_right_or_truly_refused():
    refused, failed = {}, []
    for name in TEMPLATES:
        codec = codec_of(family_tokenizer(name))
        for kind in CONVERSATIONS:
            try:
                if not check(codec, kind):
                    refused.setdefault(name, []).append(kind)
            except Exception as error:
                failed.append(
                    f"{name}, {kind}: {error!r:.200} at {traceback.extract_tb(error.__traceback__)[-1].lineno}"
                )
    assert not failed, "\n".join(failed)
    pairings, refusals = len(TEMPLATES) * len(CONVERSATIONS), sum(map(len, refused.values()))
    stated = " ".join((ROOT / "docs/chat.md").read_text(encoding="utf-8").split())
    assert f"{len(TEMPLATES)} templates" in stated
    assert f"{pairings - refusals:,} of the {pairings:,} pairings are trained, and {refusals} refused" in stated


@pytest.mark.parametrize(
    "family", ["qwen3", "qwen3_5_think", "gptoss", "glm4moe", "llama3", "gemma3", "phi3", "cohere2"]
)
def test_the_loss_is_on_the_tokens_that_a_template_marks_as_generated(family):
    check_generation_marks(codec_of(family_tokenizer(f"{family}_training")))
