"""Batched logits processors against transformers' own, and looking for stop strings."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from genexp.backends.processors import ban_repeated_ngrams
from genexp.backends.sampling import keep_top_p
from genexp.backends.stopping import StopConditions
from genexp.codecs.codec import Codec
from genexp.codecs.kinds import codec_for
from genexp.core.requests import Generate
from genexp.models.tiny import tiny_tokenizer
from tests.support.models import causal_model, evaluated, generation_of, texts

CODEC = codec_for(causal_model("llama"), tiny_tokenizer())


@pytest.mark.parametrize("top_k", [0, 20, 5000])
@pytest.mark.parametrize("top_p", [1e-6, 0.3, 0.95])
def test_top_p_keeps_what_transformers_keeps(top_p, top_k):
    scores = 3 * torch.randn(16, 1000, generator=torch.Generator().manual_seed(0))
    tied = scores.round()
    if top_k:
        scores, tied = (transformers.TopKLogitsWarper(top_k)(None, given) for given in (scores, tied))
    theirs = transformers.TopPLogitsWarper(top_p)
    assert torch.equal(keep_top_p(scores, top_p, top_k), theirs(None, scores))
    # Which of several tied tokens transformers keeps is up to the device's sort.
    assert torch.equal(keep_top_p(tied, top_p, top_k).sort().values, theirs(None, tied).sort().values)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=4), st.integers(1, 5))
def test_banned_ngrams_are_those_of_transformers(rows, size):
    width = max(map(len, rows))
    history = torch.tensor([row + row[:1] * (width - len(row)) for row in rows])
    banned = ban_repeated_ngrams(torch.ones(len(rows), 3), history, torch.tensor([len(row) - 1 for row in rows]), size)
    theirs = transformers.NoRepeatNGramLogitsProcessor(size)
    assert torch.equal(banned, torch.cat([theirs(torch.tensor([row]), torch.ones(1, 3)) for row in rows]))


@given(st.text("a é\n語", max_size=12), st.lists(st.text("a é\n語", min_size=1, max_size=3), min_size=1, max_size=2))
def test_a_stop_string_is_found_at_the_token_that_completes_it(text, stops):
    stopping, tokens = StopConditions(CODEC, Generate(stop=tuple(stops)), None, False), CODEC.tokenizer.encode(text)
    prompt = SimpleNamespace(tools=None)
    for end in range(1, len(tokens) + 1):
        is_complete = any(stop in CODEC.decode(tokens[:end]) for stop in stops)
        assert stopping.has_stop_string(tokens[:end], prompt) == is_complete
        if is_complete:
            break


def test_looking_for_stop_strings_decodes_few_of_the_steps(monkeypatch):
    decoded, decode = [], Codec.decode
    monkeypatch.setattr(Codec, "decode", lambda codec, ids: decoded.append(ids) or decode(codec, ids))
    model = causal_model("llama")
    letters = tiny_tokenizer().encode("abcdefghijklmnopqrstuvwxyz")
    model.generation_config.suppress_tokens = sorted(set(range(257)) - set(letters))
    evaluated(model, generation_of(texts([5] * 10), max_new_tokens=50, stop=["Question:", "\n\n"]))
    assert len(decoded) < 10 * 50 / 5
