"""A conversation's earlier turns stay in the KV cache, and its answers are those of a model that reads it all anew."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from genexp.backends import batching
from genexp.backends.handle import ModelHandle
from genexp.backends.local import LocalBackend
from genexp.backends.packed import decoder
from genexp.backends.packed.decoder import Tuning
from genexp.backends.packed.kv_cache import PagedKVCache
from genexp.backends.packed.prefix_cache import PrefixCache
from genexp.backends.packed.scheduler import Scheduler
from genexp.codecs.causal import CausalCodec
from genexp.core.requests import Encoded, Generate
from genexp.models.packed_forward import PackedModel
from genexp.models.tiny import tiny_tokenizer
from tests.support.graphs import Recorder
from tests.support.models import causal_model, plain_generations, texts
from tests.support.scheduling import finish_all, rows_of

OPENINGS = [texts([21])[0] + question for question in texts([3, 9, 1, 14, 30], seed=1)]
REPLIES = ["what?", "go on, and say some more", "."]
OPTIONS = {"max_new_tokens": 12, "min_new_tokens": 12}


def writing_letters(name="llama", **config):
    """Return a model of any architecture that writes only letters. `letter_model` does that for Llama alone.

    Other bytes wouldn't survive being decoded and tokenised again, so no next prompt would continue them.
    """
    model = causal_model(name, **config)
    head = model.get_output_embeddings()
    is_letter = torch.zeros(head.out_features, dtype=torch.bool)
    is_letter[tiny_tokenizer()("abcdefghijklmnopqrstuvwxyz").input_ids] = True
    head.bias = torch.nn.Parameter(torch.where(is_letter, 0.0, -1e4))
    return model


def talk(answer, openings=OPENINGS):
    """Return the whole conversations. `answer` takes a turn's prompts, and returns their answers."""
    prompts = openings
    for reply in REPLIES:
        prompts = [prompt + text + reply for prompt, text in zip(prompts, answer(prompts), strict=True)]
    return prompts


def talk_through_genexp(model, openings=OPENINGS, batch_size="auto"):
    codec = CausalCodec(model.config, tiny_tokenizer())

    def answer(prompts):
        requests = [Encoded(ids=np.array(codec.tokenize(prompt)), index=0, origin="row 1") for prompt in prompts]
        return [generation.answers[0].text for generation in handle.generate(requests, Generate(**OPTIONS))]

    with LocalBackend(model, codec).serve("talk", batch_size, lambda _: None) as handle, handle.keeping_kv_cache():
        return talk(answer, openings)


def talk_through_transformers(model, openings=OPENINGS):
    return talk(lambda prompts: plain_generations(model, prompts, **OPTIONS), openings)


@pytest.mark.parametrize("is_cramped", [False, True], ids=["roomy", "cramped"])
@pytest.mark.parametrize(
    ("name", "tuning"),
    [
        ("llama", {}),
        ("gpt_oss", {"steps_per_sync": 8, "steps_per_refill": 4, "cheap_prefill": True}),
        ("mistral", {"steps_per_sync": 4, "capture": Recorder()}),
        ("deepseek_v3", {"steps_per_refill": 1, "prefill_shares_pass": True, "cheap_prefill": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_every_turn_is_answered_as_plain_transformers_does(name, tuning, is_cramped, monkeypatch):
    monkeypatch.setattr(decoder, "tuning_for", lambda *_: Tuning(page_size=8, **tuning))
    if is_cramped:
        monkeypatch.setattr(batching.Budget, "cache_bytes", 0)
    model = writing_letters(name)
    assert talk_through_genexp(model) == talk_through_transformers(model)


@pytest.mark.parametrize("batch_size", ["auto", 2])
def test_each_token_is_computed_once(batch_size, passes):
    openings = [first + rest for first, rest in zip("abcde", texts([30] * 5), strict=True)]
    conversations = talk_through_genexp(writing_letters(), openings, batch_size)
    # The last reply and the token before it are never read. One more token measures the cache.
    assert sum(passes) == sum(len(text) - len(REPLIES[-1]) - 1 for text in conversations) + 1


@pytest.mark.parametrize("failing_pass", [17, 22])
def test_a_turn_that_runs_out_of_memory_starts_with_an_empty_cache(failing_pass, monkeypatch, caplog):
    passes, hidden = [], PackedModel.hidden

    def fail_once(model, step):
        passes.append(step)
        if len(passes) == failing_pass:
            raise torch.OutOfMemoryError
        return hidden(model, step)

    monkeypatch.setattr(PackedModel, "hidden", fail_once)
    model = writing_letters()
    assert talk_through_genexp(model) == talk_through_transformers(model)
    assert "Out of memory" in caplog.text


@pytest.mark.cuda_sim
def test_on_a_gpu_the_cache_grows_under_graphs_and_is_freed_at_the_end(simulated_gpu):
    model = writing_letters(head_dim=16).to("cuda")
    talk_through_genexp(model)  # The libraries keep some memory from their first use.
    bytes_before = simulated_gpu.live_bytes
    conversations = talk_through_genexp(model)
    assert simulated_gpu.graph_replays
    assert simulated_gpu.live_bytes == bytes_before
    assert conversations == talk_through_transformers(model.cpu())


@pytest.mark.cuda_sim
def test_the_paged_kernel_reads_earlier_turns_across_a_pages_edge(simulated_gpu, monkeypatch):
    model = writing_letters(head_dim=16, max_position_embeddings=512).to("cuda", torch.bfloat16)
    openings = texts([230, 250, 256])
    kept = talk_through_genexp(model, openings)
    monkeypatch.setattr(ModelHandle, "keeping_kv_cache", nullcontext)
    assert kept == talk_through_genexp(model, openings)


@pytest.mark.parametrize("for_kernel", [False, True])
def test_a_cache_that_grows_keeps_what_it_holds(for_kernel):
    cache = PagedKVCache(2, 4, for_kernel)
    piece, key, value = cache.add(np.arange(7), 0), torch.randn(7, 2, 6), torch.randn(7, 2, 4)
    cache.write(0, torch.from_numpy(cache.slots(piece.pages)[:7]), key, value)
    cache.grow(5)
    keys, values = cache.read(0, cache.index(2, torch.from_numpy(piece.pages)[None]))
    assert torch.equal(keys[:, 0, :7], key.transpose(0, 1))
    assert torch.equal(values[:, 0, :7], value.transpose(0, 1))
    assert sorted(cache.extended(piece.pages, cache.free)) == [1, 2, 3, 4, 5]


TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=9)
# A request is a conversation to continue, how many of its tokens to leave out, new tokens, and the answer's length.
TURN = st.lists(st.tuples(st.integers(0, 99), st.integers(0, 5), TOKENS, st.integers(1, 20)), min_size=1, max_size=8)


@settings(max_examples=150)
@given(st.lists(TURN, min_size=2, max_size=4), st.integers(0, 40), st.integers(1, 8), st.booleans())
def test_rows_find_their_own_tokens_whatever_was_kept_or_evicted(turns, spare_pages, steps, cheap_prefill):
    limit, cache = 20, PagedKVCache(0, 4)
    prefixes, conversations, stored = PrefixCache(cache, affordable_pages=0), [[]], {}
    for requests in turns:
        prompts = []
        for choice, left_out, new_tokens, _ in requests:
            earlier = conversations[choice % len(conversations)]
            prompts.append(earlier[: max(0, len(earlier) - left_out)] + new_tokens)
        rows = rows_of(prompts)
        cache.grow(batching.pages_for(max(row.length for row in rows) + limit, 4) + spare_pages)
        scheduler = Scheduler(
            rows, cache, max_rows=4, max_new_tokens=limit, cheap_prefill=cheap_prefill, prefixes=prefixes
        )
        finish_all(scheduler, cache, stored, steps, [length for *_, length in requests], lambda row: row.position % 2)
        conversations += [row.ids.tolist() for row in rows]
    scheduler.drop_all()
    assert cache.free == cache.pages
