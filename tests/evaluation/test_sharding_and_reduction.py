"""One score, however the examples are split."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

import genexp
from genexp import Count, Gather, Metric, Sum, balanced, contiguous, strided
from genexp.backends.batching import batches
from genexp.evaluators.exact_match import ExactMatch
from genexp.models.tiny import tiny_tokenizer
from tests.support.models import EOS, causal_model, evaluated, generation_of, plain_nll, sharded, texts
from tests.support.ranks import on_ranks

COSTS = st.lists(st.integers(0, 1000), max_size=40)
WORLD_SIZES = st.integers(1, 9)


@given(COSTS, WORLD_SIZES, st.sampled_from([strided, contiguous, balanced]))
def test_shards_partition_the_units(costs, world_size, shard):
    shards = shard(costs, world_size)
    assert len(shards) == world_size
    assert sorted(position for each in shards for position in each) == list(range(len(costs)))


@given(COSTS, WORLD_SIZES)
def test_balanced_loads_differ_by_at_most_one_unit(costs, world_size):
    loads = [sum(costs[position] for position in shard) for shard in balanced(costs, world_size)]
    assert max(loads) - min(loads) <= max(costs, default=0)


@given(st.lists(st.integers(1, 50), max_size=40), st.integers(1, 8), st.integers(1, 100))
def test_batches_cover_every_row_within_their_caps(lengths, rows, tokens):
    planned = list(batches(range(len(lengths)), lengths.__getitem__, rows, tokens))
    assert sorted(position for batch in planned for position in batch) == list(range(len(lengths)))
    for batch in planned:
        assert len(batch) == 1 or (len(batch) <= rows and len(batch) * max(lengths[each] for each in batch) <= tokens)


def reduced(reduction, values, world_size):
    """With the values in the order that ranks would hold them."""
    shards = strided(values, world_size)
    return reduction.total([values[index] for shard in shards for index in shard])


@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=30), WORLD_SIZES)
def test_sum_is_exact_on_any_split(values, world_size):
    assert reduced(Sum(), values, world_size) == math.fsum(values)
    assert reduced(Sum(), [[value, 1] for value in values], world_size) == [math.fsum(values), len(values)]


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=30), WORLD_SIZES)
def test_count_and_gather_do_not_depend_on_the_split(values, world_size):
    assert list(reduced(Count(), values, world_size).items()) == sorted(Counter(values).items())
    assert Gather().total(values) == values


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_each_example_is_scored_once_in_order(world_size):
    counts, model = (1, 2, 6, 7, 1012), causal_model()
    distinct = texts([3, 9, 1, 5, 12])  # so that most rows really are duplicates
    nll = {text: plain_nll(model, [EOS, *tiny_tokenizer().encode(text)], len(text)) for text in distinct}

    def work():
        data = {count: {"rows": [{"text": distinct[index % 5]} for index in range(count)]} for count in counts}
        return {
            (count, size): evaluated(model, {"type": "perplexity", "data": data[count], "batch_size": size})
            for count in counts
            for size in (1, 4)
        }

    for (count, _), result in on_ranks(world_size, work)[0].items():
        assert result.metrics["n"] == count
        assert [row["index"] for row in result.samples] == list(range(count))
        expected = [nll[distinct[index % 5]] for index in range(count)]
        assert [row["nll"] for row in result.samples] == pytest.approx(expected, rel=1e-5)


def float64_nll(model, text, window, stride):
    ids, total, done = [EOS, *tiny_tokenizer().encode(text)], 0.0, 1
    while done < len(ids):
        end = min(len(ids), done + (window if done == 1 else stride))
        total += plain_nll(model, ids[:end][-window - 1 :], end - done)
        done = end
    return total


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_perplexity_of_long_documents_equals_a_float64_reference(world_size):
    documents = texts([1, 2, 255, 256, 257, 700, 3000])
    settings = [(256, 256, "auto"), (256, 100, 1), (64, 37, 4)]

    def work():
        model = sharded(causal_model()) if world_size > 1 else causal_model()
        base = {"type": "perplexity", "data": {"rows": [{"text": text} for text in documents]}}
        return [
            evaluated(model, base | {"window": window, "stride": stride, "batch_size": size}).metrics
            for window, stride, size in settings
        ]

    tokens, reference = sum(map(len, documents)), causal_model().double()
    for metrics, (window, stride, _) in zip(on_ranks(world_size, work)[-1], settings, strict=True):
        nll = sum(float64_nll(reference, text, window, stride) for text in documents)
        assert metrics["tokens"] == tokens
        assert metrics["perplexity"] == pytest.approx(math.exp(nll / tokens), rel=1e-5)
        assert metrics["bits_per_byte"] == pytest.approx(nll / tokens / math.log(2), rel=1e-5)


def test_a_nan_is_reported():
    model = causal_model("llama", tie_word_embeddings=False)
    with torch.no_grad():
        model.get_input_embeddings().weight[tiny_tokenizer().encode("!")] = math.nan
    config = {"type": "perplexity", "data": {"rows": [{"text": text} for text in ("fine", "not! fine", "fine too")]}}
    result = on_ranks(2, evaluated, model, config)[0]
    assert math.isnan(result.metrics["perplexity"])
    assert [math.isnan(row["nll"]) for row in result.samples] == [False, True, False]


@pytest.mark.parametrize("architecture", ["gpt2", "bloom"])
def test_samples_depend_only_on_the_seed_and_the_example(architecture):
    prompts = [*texts([4, 9, 2, 7]), "twice", "twice"]
    config = generation_of(
        prompts, max_new_tokens=8, do_sample=True, temperature=1.5, top_p=0.9, num_return_sequences=3
    )

    def draw(batch_size, seed=1):
        result = evaluated(causal_model(architecture), config | {"batch_size": batch_size}, seed=seed)
        return [row["predictions"] for row in result.samples]

    expected = draw(1)
    assert draw(4) == on_ranks(2, draw, "auto")[0] == on_ranks(3, draw, 2)[0] == expected
    assert draw(1, seed=2) != expected
    assert expected[-1] != expected[-2]
    assert len(set(expected[0])) == 3


def test_samples_follow_the_models_distribution():
    model, tokenizer = causal_model(), tiny_tokenizer()
    top = model(torch.tensor([tokenizer.encode("abc")])).logits[0, -1].div(2).topk(4)
    expected = Counter()
    for token, share in zip(top.indices.tolist(), top.values.softmax(0).tolist(), strict=True):
        expected[tokenizer.decode([token], skip_special_tokens=True)] += share
    config = generation_of(
        ["abc"], max_new_tokens=1, do_sample=True, temperature=2.0, top_k=4, num_return_sequences=3000
    )
    drawn = Counter(evaluated(model, config).samples[0]["predictions"])
    assert {text: count / 3000 for text, count in drawn.items()} == pytest.approx(dict(expected), abs=0.03)


def test_a_shard_function_that_loses_an_example_is_refused():
    @dataclass(frozen=True, kw_only=True)
    class Lossy(ExactMatch):
        def shard(self, costs, world_size):
            return [range(len(costs) - 1)]

    with pytest.raises(genexp.GenexpError, match="exactly one of the 1 ranks"):
        evaluated(causal_model(), Lossy(data=generation_of(["a", "b"])["data"]))


def test_uncertainty_agrees_with_scipy():
    right = np.random.default_rng(0).random(400) < 0.3
    rows = [{"prediction": "a" if each else "b", "references": ["a"]} for each in right]
    metrics = genexp.evaluate(None, None, {"qa": {"type": "exact_match", "data": {"rows": rows}, "bootstrap": 4000}})
    expected = scipy.stats.bootstrap([right.astype(float)], np.mean, method="percentile", rng=0).confidence_interval
    assert metrics["eval/qa/exact_match_stderr"] == pytest.approx(scipy.stats.sem(right.astype(float)))
    low, high = metrics["eval/qa/exact_match_ci_low"], metrics["eval/qa/exact_match_ci_high"]
    assert (low, high) == pytest.approx(tuple(expected), abs=0.006)


def test_a_metric_that_was_not_declared_is_refused():
    @dataclass(frozen=True, kw_only=True)
    class Undeclared(genexp.GenerationEvaluator):
        reduce = {"length": Sum()}
        metrics = {"length": Metric(mean_of="length")}

        def score(self, example, prediction):
            return {"length": len(prediction.text)}

        def compute(self, totals):
            return {"surprise": 1.0}

    with pytest.raises(genexp.GenexpError, match="surprise"):
        evaluated(None, Undeclared(data={"rows": [{"prediction": "a"}]}))
