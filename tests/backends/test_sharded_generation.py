"""Generation from a sharded model on real ranks."""

import platform
from dataclasses import dataclass

import psutil
import pytest
import torch

import genexp
from genexp.core import ranks
from genexp.evaluators.exact_match import ExactMatch
from genexp.models.gathering import is_sharded
from tests.support.models import (
    causal_model,
    evaluated,
    generation_of,
    plain_generations,
    predictions,
    seq2seq_model,
    sharded,
    texts,
)
from tests.support.ranks import on_ranks

PROMPTS = texts([3, 9, 14, 5, 21, 8, 2])
BOTH_WAYS = pytest.mark.parametrize("weights", ["gathered", "sharded"])


@dataclass(frozen=True, kw_only=True)
class Lopsided(ExactMatch):
    """Rank 0 gets the first example, rank 1 the rest, and rank 2 nothing."""

    def shard(self, costs, world_size):
        return [[0], list(range(1, len(costs))), []]


@BOTH_WAYS
@pytest.mark.parametrize("beams", [1, 3])
def test_ranks_with_unequal_work_all_finish(weights, beams):
    options = {"max_new_tokens": 64, "num_beams": beams}
    stop = plain_generations(causal_model(), PROMPTS[:1], max_new_tokens=1)[0]
    candidates = texts(range(2, 30), seed=1)
    endless = zip(candidates, plain_generations(causal_model(), candidates, max_new_tokens=64), strict=True)
    prompts = [PROMPTS[0], *[prompt for prompt, text in endless if stop not in text][:5]]
    config = generation_of(prompts, stop=stop, **options)
    evaluator = Lopsided(data=config["data"], generate=config["generate"], batch_size=2)

    results = on_ranks(3, lambda: evaluated(sharded(causal_model()), evaluator, weights=weights))

    assert predictions(results[0]) == predictions(evaluated(causal_model(), config | {"batch_size": 1}))
    assert f"{weights} weights" in results[0].path
    assert results[0].metrics == results[1].metrics == results[2].metrics
    if beams == 1:
        whole = plain_generations(causal_model(), prompts, **options)
        assert predictions(results[0]) == [text.partition(stop)[0] for text in whole]
        assert predictions(results[0])[0] == ""
        assert any(row["truncated"] for row in results[0].samples)


@BOTH_WAYS
@pytest.mark.parametrize("build", [lambda: causal_model("mamba"), lambda: causal_model("mixtral"), seq2seq_model])
def test_other_kinds_of_model_generate_while_sharded(weights, build):
    config = generation_of(PROMPTS, max_new_tokens=6) | {"batch_size": 2}
    result = on_ranks(2, lambda: evaluated(sharded(build()), config, weights=weights))[0]
    assert predictions(result) == plain_generations(build(), PROMPTS, max_new_tokens=6)


@BOTH_WAYS
@pytest.mark.parametrize("where", ["predict", "score", "compute"])
def test_an_evaluator_that_raises_leaves_the_model_as_it_was(weights, where):
    def fail_on(rank, stage):
        if ranks.rank() == rank and stage == where:
            raise ValueError("the original cause")

    @dataclass(frozen=True, kw_only=True)
    class Failing(ExactMatch):
        def predict(self, model, requests):
            model.generate(requests[:1], self.generate)
            fail_on(1, "predict")
            return super().predict(model, requests)

        def score(self, example, prediction):
            fail_on(1, "score")
            return super().score(example, prediction)

        def compute(self, totals):
            fail_on(0, "compute")
            return {}

    def work():
        model, config = sharded(causal_model()).train(), generation_of(PROMPTS, max_new_tokens=4)
        state = torch.get_rng_state()
        with pytest.raises((ValueError, genexp.GenexpError), match="the original cause"):
            evaluated(model, Failing(data=config["data"], generate=config["generate"]), weights=weights)
        assert is_sharded(model)
        assert all(module.training for module in model.modules())
        assert torch.equal(state, torch.get_rng_state())
        ids = torch.tensor([[1, 2, 3]])
        model(ids, labels=ids).loss.backward()
        result = evaluated(model, config, weights=weights)
        assert is_sharded(model)
        return predictions(result)

    assert on_ranks(2, work)[0] == plain_generations(causal_model(), PROMPTS, max_new_tokens=4)


def test_auto_stays_sharded_when_any_rank_is_short_of_memory():
    def work(free_on_second):
        from genexp.models import gathering

        gathering.free_bytes = lambda device: free_on_second if ranks.rank() else 10**10
        return evaluated(sharded(causal_model()), generation_of(PROMPTS, max_new_tokens=2)).path

    assert all(path.startswith("sharded") for path in on_ranks(2, work, 10**4))
    assert all(path.startswith("gathered") for path in on_ranks(2, work, 10**10))


def test_sharded_weights_hold_one_layer_at_a_time():
    def work():
        model, whole = sharded(causal_model(n_layer=4)), []
        for layer in model.transformer.h:
            layer.mlp.register_forward_hook(
                lambda *_: whole.append(sum(not is_sharded(h) for h in model.transformer.h))
            )
        evaluated(model, generation_of(PROMPTS, max_new_tokens=3), weights="sharded")
        return set(whole)

    assert on_ranks(2, work) == [{1}, {1}]


@BOTH_WAYS
def test_one_rank_backs_off_from_out_of_memory(weights):
    def work():
        model, refused = sharded(causal_model()), []

        def limit(module, inputs):
            if ranks.rank() == 1 and inputs[0].shape[1] > 22:
                refused.append(True)
                raise torch.OutOfMemoryError("CUDA out of memory")

        model.transformer.h[1].mlp.register_forward_pre_hook(limit)
        return evaluated(model, generation_of(PROMPTS, max_new_tokens=8), weights=weights), len(refused)

    (result, _), (_, refusals) = on_ranks(2, work)
    assert refusals
    assert predictions(result) == plain_generations(causal_model(), PROMPTS, max_new_tokens=8)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators return memory in their own way")
def test_memory_freed_in_an_evaluation_goes_back_to_the_system():
    def work():
        model, kept, process = causal_model(), [], psutil.Process()
        evaluated(model, generation_of(PROMPTS, max_new_tokens=2))

        def fragment(*_):
            blocks = [b"x" * size for size in [50_000] * 4000]
            kept.extend(blocks[::100])

        model.transformer.h[0].register_forward_pre_hook(fragment)
        before = process.memory_info().rss
        evaluated(model, generation_of(PROMPTS, max_new_tokens=2))
        return process.memory_info().rss - before, len(kept)

    growth, kept = on_ranks(1, work)[0]
    assert kept
    assert growth < 50e6


def test_a_fixed_batch_size_that_does_not_fit_is_a_clear_error():
    def no_room(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    model = causal_model()
    model.transformer.h[0].register_forward_pre_hook(no_room)
    with pytest.raises(genexp.GenexpError, match="batch_size: auto"):
        evaluated(model, generation_of(PROMPTS) | {"batch_size": 4})


def test_a_layer_that_never_fits_is_a_clear_error():
    def work():
        def no_room(**_):
            raise torch.OutOfMemoryError("CUDA out of memory")

        model = sharded(causal_model())
        model.transformer.h[1].unshard = no_room
        with pytest.raises(genexp.GenexpError, match="out of memory while gathering a layer"):
            evaluated(model, generation_of(PROMPTS) | {"batch_size": 2}, weights="sharded")

    on_ranks(2, work, timeout=60)


def test_one_rank_backs_off_from_out_of_memory_in_an_all_gather():
    def work():
        model, calls = sharded(causal_model(n_layer=3)), []
        unshard = model.transformer.h[1].unshard

        def sometimes_no_room(**options):
            calls.append(True)
            if ranks.rank() == 1 and len(calls) in (2, 5):
                raise torch.OutOfMemoryError("CUDA out of memory")
            return unshard(**options)

        model.transformer.h[1].unshard = sometimes_no_room
        return evaluated(model, generation_of(PROMPTS, max_new_tokens=8), weights="sharded")

    result = on_ranks(2, work, timeout=60)[0]
    assert predictions(result) == plain_generations(causal_model(n_layer=3), PROMPTS, max_new_tokens=8)
