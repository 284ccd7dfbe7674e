"""What training teaches for a reference, parsed as a generation, is that reference. Or the template is refused."""

from collections import Counter

import pytest

from genexp.backends.stopping import StopConditions
from genexp.codecs.chat.answers import LOSES_WORDS
from genexp.core.errors import GenexpError
from genexp.core.requests import IGNORED_LABEL, Generate
from genexp.data.loading import iter_examples
from genexp.data.spec import DataSpec
from genexp.models.tiny import tiny_tokenizer
from tests.support.made_up_templates import design_of, tokenizer_of
from tests.support.templates import TEMPLATES, assistant, call, codec_of, family_tokenizer, tool, user, with_loss

TOOLS = [tool("tide", port="string", days="integer"), tool("moon.phase", exact="boolean"), tool("now")]
TIDE, MOON = call("tide", port="St. Malo, é", days=2), call("moon.phase", exact=True)
REPLY = {"role": "tool", "name": "tide", "tool_call_id": TIDE["id"], "content": "06:40"}
# Each is what comes before the answer, the answer, and whether there are tools.
ROWS = {
    "plain": ([user("Hi")], assistant("6"), False),
    "like the fixed text": ([user("Hi")], assistant("Answer: 3.5 > 3."), False),
    "lines": ([user("Hi")], assistant("One.\n\nTwo"), False),
    "system": ([{"role": "system", "content": "Be brief."}, user("Hi")], assistant("6"), False),
    "later": ([user("Hi"), assistant("Ho"), user("And?")], assistant("6"), False),
    "reasoning": ([user("Hi")], assistant("6", reasoning_content="Two threes"), False),
    "inline reasoning": ([user("Hi")], assistant("<think>Two threes</think>6"), False),
    "words with tools": ([user("Hi")], assistant("Let g(x) be {1, 2}"), True),
    "call": ([user("Hi")], assistant(tool_calls=[TIDE]), True),
    "no arguments": ([user("Hi")], assistant(tool_calls=[call("now")]), True),
    "parallel": ([user("Hi")], assistant(tool_calls=[TIDE, MOON]), True),
    "words and call": ([user("Hi")], assistant("I will look", tool_calls=[TIDE]), True),
    "reasoning and call": ([user("Hi")], assistant(tool_calls=[TIDE], reasoning_content="Look it up"), True),
    "after a reply": ([user("Hi"), assistant(tool_calls=[TIDE]), REPLY], assistant("At dawn"), True),
}


def example_of(kind):
    earlier, answer, has_tools = ROWS[kind]
    row = {"messages": [*earlier, answer], "tools": TOOLS if has_tools else None}
    return next(iter_examples(DataSpec(rows=[row], messages="messages")))


EXAMPLES = {kind: example_of(kind) for kind in ROWS}


def memorised(codec, example, **options):
    """The answer of a model that writes the last turn's training tokens, stopped as generation stops it."""
    prompt = codec.prompt(example)
    labels = codec.pairs(example, example.references[0], training=True)[-1].labels.tolist()
    taught = labels[len(labels) - labels[::-1].index(IGNORED_LABEL) :]
    ending = StopConditions(codec, Generate(max_new_tokens=2000, **options), None, chat=True)
    end = next((count for count in range(1, len(taught) + 1) if ending.is_over(taught[:count], prompt)), None)
    assert end, "training teaches no token that stops the generation"
    return ending.answer(taught[:end], prompt)[0]


def outcomes(codec):
    """Return "right", "warned", "refused: <reason>" or "wrong: <answer>" for each kind of row."""
    results = {}
    for kind, example in EXAMPLES.items():
        stops = [()] if kind == "lines" else [(), ("\n",)]
        try:
            answers = [memorised(codec, example, stop=stop) for stop in stops]
        except GenexpError as error:
            results[kind] = f"refused: {error}"
            continue
        expected = (example.references[0], example.tool_calls, False)
        if LOSES_WORDS in codec.prompt(example).notes and list(answers[0].tool_calls) == example.tool_calls:
            results[kind] = "warned"
            continue
        wrong = [each for each in answers if (each.text, list(each.tool_calls), each.malformed) != expected]
        results[kind] = f"wrong: {wrong[0]}" if wrong else "right"
    return results


def check_made_up(seeds):
    problems = []
    for seed in seeds:
        design = design_of(seed)
        for kind, outcome in outcomes(codec_of(tokenizer_of(design))).items():
            # Arguments on bare lines have no end, and words after untagged calls have no start that could be found.
            is_refused = design.calls == "lines" and "genexp can't read the tool calls" in outcome
            is_warned = design.calls_first and kind == "words and call" and outcome == "warned"
            if not (outcome == "right" or is_refused or is_warned):
                problems.append(f"seed {seed}, {kind}: {outcome}\n  {design}")
    assert not problems, f"{len(problems)} problems:\n" + "\n".join(problems[:20])


def test_made_up_templates_give_back_the_reference():
    check_made_up(range(25))


@pytest.mark.exhaustive
def test_many_made_up_templates_give_back_the_reference():
    check_made_up(range(25, 300))


@pytest.mark.parametrize("family", ["gemma4", "inkling", "muse_spark"])
def test_words_after_a_call_and_names_announced_before_one(family):
    results = outcomes(codec_of(family_tokenizer(family)))
    assert {results[kind] for kind in ("call", "parallel", "words and call")} == {"right"}


@pytest.mark.reference
def test_real_templates_give_back_the_reference_or_cannot_write_it():
    problems, counts = [], Counter()
    for name in TEMPLATES:
        for kind, outcome in outcomes(codec_of(family_tokenizer(name))).items():
            counts[outcome.partition(":")[0]] += 1
            # gpt-oss's template writes the words beside a call as reasoning.
            is_warned = outcome == "warned" and not (name.startswith("gptoss") and kind == "words and call")
            if is_warned or outcome.startswith("wrong") or "genexp can't read the" in outcome:
                problems.append(f"{name}, {kind}: {outcome}")
    assert not problems, "\n".join(problems)
    assert counts["right"] > 4 * counts["refused"]


def framed(before="", after="", **more):
    plain = {"header": "<|im_start|>ROLE\n", "ender": "<|im_end|>\n", "reasoning_marks": None, "tokens": "special"}
    plain |= {"before_answer": before, "after_answer": after, "prompt": "header", "calls_first": False}
    return codec_of(tokenizer_of(design_of(0)._replace(**plain | more)))


@pytest.mark.parametrize(("before", "after"), [("Answer: ", ""), ("\nFinal answer:\n", " [DONE]"), ("", ".")])
def test_fixed_text_is_trained_and_is_no_part_of_the_answer(before, after):
    codec, example = framed(before, after), EXAMPLES["like the fixed text"]
    (sequence,) = codec.pairs(example, example.references[0], training=True)
    assert with_loss(sequence, codec.tokenizer) == f"{before}Answer: 3.5 > 3.{after}<|im_end|>"
    assert memorised(codec, example, stop="\n").text == "Answer: 3.5 > 3."


def test_an_answer_without_the_fixed_text_is_kept_whole():
    assert framed("Answer: ", ".").answers.read("3.5", False, None, is_whole=True).text == "3.5"


def test_fixed_text_is_context_for_a_choice():
    codec = framed("Answer: ")
    assert with_loss(codec.choice(EXAMPLES["plain"], "six"), codec.tokenizer) == " six<|im_end|>"


def test_a_template_whose_calls_cannot_be_read_is_refused_only_for_scoring_them():
    codec, example = framed(calls="lines"), EXAMPLES["call"]
    assert "CALL tide" in with_loss(codec.pairs(example, "", training=True)[0], codec.tokenizer)
    with pytest.raises(GenexpError, match="row 1: genexp can't read the tool calls back.*CALL"):
        codec.prompt(example)
    assert memorised(codec, EXAMPLES["words with tools"]).text == "Let g(x) be {1, 2}"


@pytest.mark.parametrize("turn", ["{{ m.content }} or {{ m.content }}", "Wait.<eot>{{ m.content }}"])
def test_a_template_whose_answer_cannot_be_read_is_refused(turn):
    source = "{% for m in messages %}[{{ m.role }}]" + turn + "<eot>{% endfor %}"
    source += "{% if add_generation_prompt %}[assistant]{% endif %}"
    codec = codec_of(tiny_tokenizer(extra_special_tokens=["<eot>"], chat_template=source))
    with pytest.raises(GenexpError, match="row 1: genexp can't read the answer back"):
        codec.prompt(EXAMPLES["plain"])
