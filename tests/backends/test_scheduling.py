"""Pages are handed out as rows grow, and a row that is dropped and computed again gives the same answer."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from genexp.backends import batching
from genexp.backends.packed import decoder, paged_attention
from genexp.backends.packed.decoder import Tuning
from genexp.backends.packed.kv_cache import PagedKVCache
from genexp.backends.packed.scheduler import Scheduler
from genexp.core.errors import GenexpError
from tests.support.graphs import Recorder
from tests.support.lengths import answers_of
from tests.support.models import causal_model, evaluated, generation_of, plain_generations, predictions, texts
from tests.support.scheduling import finish_all, rows_of

SUBJECTS = texts([37, 20], seed=1)
PROMPTS = [SUBJECTS[index % 2] + question for index, question in enumerate(texts([3, 9, 1, 14, 5, 7]))] + ["a", "b"]


def with_few_pages(monkeypatch, **tuning):
    """Schedule as on a GPU, in the smallest cache that a CPU takes."""
    monkeypatch.setattr(decoder, "tuning_for", lambda *_: Tuning(page_size=8, cheap_prefill=True, **tuning))
    monkeypatch.setattr(batching.Budget, "cache_bytes", 0)
    monkeypatch.setattr(batching.Budget, "tokens", 24)


@pytest.mark.parametrize(
    ("name", "options", "tuning"),
    [
        ("llama", {}, {}),
        ("gpt_oss", {"repetition_penalty": 1.3}, {"steps_per_sync": 8, "steps_per_refill": 4}),
        ("gemma2", {"no_repeat_ngram_size": 2}, {"steps_per_sync": 4, "capture": Recorder()}),
        ("llama4_text", {}, {"steps_per_refill": 1, "prefill_shares_pass": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_dropped_rows_answer_as_plain_transformers_does(name, options, tuning, monkeypatch):
    model, options = causal_model(name), {"max_new_tokens": 40, "min_new_tokens": 35, **options}
    with_few_pages(monkeypatch, **tuning)
    result = evaluated(model, generation_of(PROMPTS, **options))
    assert "some rows computed again" in result.path
    assert predictions(result) == plain_generations(model, PROMPTS, **options)


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize("bad_words", [None, [[97, 98], [5]]], ids=["batched processors", "processors on the host"])
def test_dropped_rows_keep_their_samples(reproducible, bad_words, monkeypatch):
    model = causal_model("mistral")
    model.generation_config.bad_words_ids = bad_words
    options = {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2, "repetition_penalty": 1.1}
    config = generation_of(PROMPTS[:5], max_new_tokens=40, **options)
    roomy = evaluated(model, config, reproducible=reproducible)
    with_few_pages(monkeypatch, steps_per_sync=4)
    cramped = evaluated(model, config, reproducible=reproducible)
    assert "computed again" in cramped.path
    assert "computed again" not in roomy.path
    assert cramped.samples == roomy.samples


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=14), st.integers(1, 60)), min_size=1),
    st.integers(0, 30),
    st.integers(1, 8),
    st.booleans(),
)
def test_every_row_finishes_and_always_finds_its_own_tokens(requests, spare_pages, steps, cheap_prefill):
    """The cache may be as small as one row."""
    limit, prompts = 60, [prompt for prompt, _ in requests]
    cache = PagedKVCache(batching.pages_for(max(map(len, prompts)) + limit, 4) + spare_pages, 4)
    scheduler = Scheduler(rows_of(prompts), cache, max_rows=6, max_new_tokens=limit, cheap_prefill=cheap_prefill)
    finish_all(scheduler, cache, {}, steps, [length for _, length in requests], lambda row: row.position + 2)
    scheduler.drop_all()
    assert cache.free == cache.pages


def test_a_row_that_outgrows_the_whole_cache_names_the_key():
    scheduler = Scheduler(rows_of([[1]]), PagedKVCache(2, 16), max_rows=1, max_new_tokens=99, cheap_prefill=True)
    ((row, _),) = scheduler.admit()
    row.tokens += [1] * 31
    scheduler.make_room(1)
    row.tokens.append(1)
    with pytest.raises(GenexpError, match=r"row 1: .* After 32 new tokens.*`generate.max_new_tokens`"):
        scheduler.make_room(1)


def test_a_dropped_row_does_not_compute_a_shared_prefix_again(monkeypatch, passes):
    prompts = [texts([150])[0] + question for question in "abcdefgh"]
    with_few_pages(monkeypatch)
    monkeypatch.setattr(batching.Budget, "tokens", 1024)
    result = evaluated(causal_model("llama"), generation_of(prompts, max_new_tokens=40, min_new_tokens=40))
    assert "computed again" in result.path
    assert [size for size in passes if size >= 150] == [150]


def test_a_cpu_drops_no_row_when_all_are_long_and_widens_its_batch_when_all_are_short(monkeypatch, passes):
    monkeypatch.setattr(batching.Budget, "cache_bytes", 100_000)  # This holds three rows at their limit.
    model = causal_model("llama")
    with answers_of([100] * 6):
        assert "computed again" not in evaluated(model, generation_of(texts([8] * 6), max_new_tokens=100)).path
    passes.clear()
    with answers_of([8] * 60):
        evaluated(model, generation_of(texts([8] * 60), max_new_tokens=100))
    assert len(passes) < 60 * 8 / 3 / 2


def test_with_sharded_weights_every_pass_decodes_a_full_batch(monkeypatch, passes):
    lengths = np.random.default_rng(0).integers(1, 12, 60).tolist()
    model, config = causal_model("llama"), generation_of(texts([6] * 60), max_new_tokens=12) | {"batch_size": 8}
    generate = decoder.generate
    with answers_of(lengths):
        whole, passes_when_whole = evaluated(model, config), len(passes)
        passes.clear()
        monkeypatch.setattr(
            "genexp.backends.packed.generate",
            lambda *given, **named: generate(*given, **named | {"weights_stay": False}),
        )
        assert predictions(evaluated(model, config)) == predictions(whole)
    # Each row takes the first place that is free, and one more pass measures the cache.
    ends = np.zeros(8, int)
    for row in sorted(range(60), key=texts([6] * 60).__getitem__):
        ends[ends.argmin()] += lengths[row]
    assert len(passes) == ends.max() + 1 < 0.75 * passes_when_whole


@pytest.mark.parametrize("name", ["mistral", "gpt_oss"])
def test_attending_a_few_rows_at_a_time_changes_no_answer(name, monkeypatch):
    monkeypatch.setitem(paged_attention._MAX_GATHERED_BYTES, "cpu", 15_000)
    model = causal_model(name)
    result = evaluated(model, generation_of(PROMPTS, max_new_tokens=8))
    assert predictions(result) == plain_generations(model, PROMPTS, max_new_tokens=8)


@pytest.mark.parametrize("good_graphs", [0, 1])
def test_a_rejected_graph_leaves_nothing_in_the_cache(good_graphs, monkeypatch, caplog):
    caches, captures, write = set(), [], PagedKVCache.write
    monkeypatch.setattr(PagedKVCache, "write", lambda cache, *given: caches.add(cache) or write(cache, *given))

    def capture(work):
        def scribble():
            hidden = work()
            for keys, values in (layer for cache in caches for layer in cache.layers.values()):
                keys.normal_()
                values.fill_(torch.nan)
            return 2 * hidden

        captures.append(work)
        return work if len(captures) <= good_graphs else scribble

    monkeypatch.setattr(decoder, "tuning_for", lambda *_: Tuning(steps_per_sync=4, capture=capture))
    model, options = causal_model("llama"), {"max_new_tokens": 30, "repetition_penalty": 1.2}
    result = evaluated(model, generation_of(PROMPTS, **options))
    assert caplog.text.count("without CUDA graphs") == 1
    assert predictions(result) == plain_generations(model, PROMPTS, **options)
