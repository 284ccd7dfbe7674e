"""The settings that go into generation, and the answers that come out."""

import copy
import dataclasses
import math
import pickle

import pytest

from genexp.core.errors import GenexpError, SettingError
from genexp.core.requests import Answer, Generate, Generation
from genexp.core.settings import build
from tests.support.models import causal_model, evaluated, generation_of, plain_generations, predictions

NOT_FINITE = [math.nan, math.inf, -math.inf]
BAD_VALUES = {
    "max_new_tokens": [0, -1, 1.5, True],
    "stop": ["", ["a", ""], 3],
    "num_beams": [0, -1],
    "do_sample": [1, "yes"],
    "temperature": [0, -1, 1e-60, 1e60],
    "top_k": [-1, 0.5],
    "top_p": [0, -0.5, 1.5],
    "num_return_sequences": [0, -1],
    "min_new_tokens": [-1, 1.5],
    "repetition_penalty": [0, 0.0, -1.2, 1e-60, 1e60],
    "no_repeat_ngram_size": [-1, 1.5],
    "length_penalty": [1000, -1000, "long"],
    "early_stopping": [2, "sometimes"],
}


@pytest.mark.parametrize("key", [field.name for field in dataclasses.fields(Generate)])
def test_a_bad_value_is_refused_by_its_key(key):
    for value in BAD_VALUES[key] + NOT_FINITE:
        with pytest.raises(SettingError) as refusal:
            build(Generate, {"do_sample": True, key: value}, "generate")
        assert refusal.value.key == f"generate.{key}", value


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 0.5},
        {"no_repeat_ngram_size": 0, "min_new_tokens": 0},
        {"num_beams": 2, "length_penalty": -2.0, "early_stopping": True},
        {"num_beams": 2, "length_penalty": 0},
    ],
    ids=str,
)
def test_values_at_the_edge_equal_plain_transformers(options):
    model, prompts = causal_model("llama"), ["one", "another"]
    result = evaluated(model, generation_of(prompts, max_new_tokens=5, **options))
    assert predictions(result) == plain_generations(model, prompts, max_new_tokens=5, **options)


@pytest.mark.parametrize(("key", "bad", "good"), [("repetition_penalty", -1.0, 1.0), ("no_repeat_ngram_size", -2, 0)])
def test_a_bad_value_in_the_models_own_config_names_the_key_that_overrides_it(key, bad, good):
    model = causal_model("llama")
    expected = plain_generations(model, ["a prompt"], max_new_tokens=3)
    setattr(model.generation_config, key, bad)
    with pytest.raises(GenexpError, match=f"model's generation config.*Set `generate.{key}`"):
        evaluated(model, generation_of(["a prompt"], max_new_tokens=3))
    assert predictions(evaluated(model, generation_of(["a prompt"], max_new_tokens=3, **{key: good}))) == expected


def test_a_setting_for_beams_without_beams_gets_one_warning(caplog):
    for _ in range(2):
        evaluated(causal_model("llama"), generation_of(["a prompt"], max_new_tokens=1, length_penalty=2.0))
    assert caplog.text.count("`generate.length_penalty` has no effect") == 1


CALL = {"name": "add", "arguments": {"terms": [1, 2]}}
CALLING = Answer("sure", reasoning="a sum", tool_calls=(CALL,))
BROKEN = Answer("oops", malformed=True)
GENERATION = Generation.of([CALLING, BROKEN], 0.5)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        lambda generation: pickle.loads(pickle.dumps(generation)),
        lambda generation: generation._replace(),
        lambda generation: generation._replace(texts=generation.texts, truncated=0.5),
        lambda generation: generation.__replace__(truncated=0.5),
        lambda generation: eval(repr(generation)),
    ],
    ids=["copy", "deepcopy", "pickle", "_replace nothing", "_replace", "copy.replace", "repr"],
)
def test_a_duplicate_keeps_reasoning_and_tool_calls(duplicate):
    twin = duplicate(GENERATION)
    assert (twin.answers, twin.truncated) == ((CALLING, BROKEN), 0.5)
    assert twin == GENERATION
    assert hash(twin) == hash(GENERATION)


@pytest.mark.parametrize(
    ("texts", "answers"),
    [
        (("SURE", "oops"), (CALLING._replace(text="SURE"), BROKEN)),
        (("oops", "sure"), (BROKEN, CALLING)),
        (("oops",), (BROKEN,)),
        (("sure", "oops", "new"), (CALLING, BROKEN, Answer("new"))),
    ],
    ids=["edited", "reordered", "dropped", "added"],
)
def test_replaced_texts_keep_their_own_tool_calls(texts, answers):
    replaced = GENERATION._replace(texts=texts)
    assert (replaced.texts, replaced.answers, replaced.truncated) == (texts, answers, 0.5)


def test_samples_with_the_same_text_keep_their_different_calls():
    answers = (Answer("", tool_calls=(CALL,)), Answer("", tool_calls=(CALL, CALL)))
    assert Generation.of(answers)._replace(truncated=1.0).answers == answers


@pytest.mark.parametrize(
    "difference", [{"tool_calls": (CALL,)}, {"reasoning": "hm"}, {"malformed": True}, {"unfinished": True}], ids=str
)
def test_generations_that_differ_beside_their_text_are_unequal(difference):
    plain, other = Generation(("a",)), Generation.of([Answer("a", **difference)])
    assert (plain == other, plain != other, len({plain, other})) == (False, True, 2)


def test_a_generation_still_builds_and_unpacks_as_two_values():
    texts, truncated = GENERATION
    assert GENERATION == (texts, truncated) == (("sure", "oops"), 0.5)
    assert hash(GENERATION) == hash((texts, truncated))
    assert Generation.of([Answer("a")]) == Generation(("a",)) == Generation(["a"])._replace(texts=("a",))
    assert repr(Generation.of([Answer("a")])) == "Generation(texts=('a',), truncated=0.0)"
    with pytest.raises((ValueError, TypeError), match="text"):
        GENERATION._replace(text="a")
