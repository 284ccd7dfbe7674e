"""Gathering one layer at a time: what a pass costs, and that no mix of passes hangs or computes with wrong weights."""

import random
from collections import Counter

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from genexp.core import ranks
from genexp.models.gathering import gathers_weights, hold_weights, is_sharded
from tests.support.collectives import counted_collectives
from tests.support.models import causal_model, evaluated, generation_of, sharded, texts
from tests.support.ranks import on_ranks

TEXT = [("text", number) for number in range(4)]
VISION = [("vision", number) for number in range(3)]


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.text = nn.ModuleList(nn.Linear(6, 6) for _ in TEXT)
        self.vision = nn.ModuleList(nn.Linear(6, 6) for _ in VISION)

    def forward(self, route):
        hidden = torch.ones(6)
        for tower, number in route:
            hidden = getattr(self, tower)[number](hidden)
        return hidden.tolist()


def sharded_towers():
    model, mesh = TwoTowers(), init_device_mesh("cpu", (ranks.world_size(),))
    for layer in (*model.text, *model.vision):
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def run_routes(routes_by_rank):
    """Run this rank's passes on sharded weights, check their results, and return the collectives that they took."""
    model, routes = sharded_towers(), routes_by_rank[ranks.rank()]
    with counted_collectives() as counts, torch.no_grad(), hold_weights(model, "sharded"):
        counts.clear()
        outputs = [model(route) for route in routes]
    assert outputs == [TwoTowers()(route) for route in routes]
    assert is_sharded(model)
    return counts


def test_any_passes_through_any_layers_give_the_right_results():
    def work():
        for seed in range(12):
            generator = random.Random(seed)

            def route(generator=generator):
                scrambled = generator.choices(TEXT + VISION, k=generator.randint(1, 6))
                return generator.choice([TEXT, VISION + TEXT, TEXT[:2], TEXT[::2], TEXT[::-1], scrambled])

            run_routes([[route() for _ in range(generator.randint(0, 5))] for _ in range(3)])

    on_ranks(3, work, timeout=120)


def test_a_pass_takes_one_vote_and_gathers_no_tower_that_nobody_runs():
    counts = on_ranks(2, run_routes, [[TEXT] * 10, [TEXT] * 3])
    assert (counts[0]["votes"], counts[0]["all-gathers"]) == (10 + 1, 10 * len(TEXT))
    assert counts[0] == counts[1]


def test_a_rank_with_images_does_not_wait_for_the_others_to_finish():
    counts = on_ranks(2, run_routes, [[TEXT] * 10, [VISION + TEXT] + [TEXT] * 8])[0]
    assert (counts["votes"], counts["all-gathers"]) == (10 + 1, 10 * len(TEXT) + len(VISION))


def test_towers_that_take_turns_are_learned_in_one_pass():
    in_turns = [layer for pair in zip(TEXT, VISION, strict=False) for layer in pair]
    first, ten_more = (on_ranks(2, run_routes, [[in_turns] * passes] * 2)[0] for passes in (1, 11))
    assert ten_more["all-gathers"] - first["all-gathers"] == 10 * len(in_turns)


def test_the_next_layer_is_on_its_way_while_one_computes():
    def work():
        model, begun = sharded_towers(), []
        with counted_collectives() as counts, torch.no_grad(), hold_weights(model, "sharded"):
            counts.clear()
            for layer in model.text:
                layer.register_forward_pre_hook(lambda *_: begun.append(counts["all-gathers"]))
            model(TEXT)
        return begun

    assert on_ranks(2, work) == [[2, 3, 4, 4]] * 2


def test_an_error_leaves_no_stale_weights_in_flight():
    def work():
        model = sharded_towers()
        with pytest.raises(IndexError), torch.no_grad(), hold_weights(model, "sharded"):
            model([("text", 0), ("text", 99)])
        with torch.no_grad():
            for weight in model.text[1].parameters():
                weight.zero_()
            with hold_weights(model, "gathered"):
                return model(TEXT[:2])

    assert on_ranks(2, work) == [[0] * 6] * 2


def test_collectives_and_bytes_for_each_generated_token():
    def work():
        model, costs = sharded(causal_model("llama", num_hidden_layers=6, eos_token_id=None)), []
        for new_tokens in (3, 7):
            with counted_collectives() as counts:
                evaluated(model, generation_of(texts([5] * 8), max_new_tokens=new_tokens), weights="sharded")
            costs.append(counts)
        return costs[1] - costs[0], sum(weight.numel() * 4 for weight in model.model.layers.parameters())

    four_tokens, layer_bytes = on_ranks(2, work)[0]
    assert four_tokens == Counter({"votes": 4, "all-gathers": 4 * 6, "bytes": 4 * layer_bytes})


@pytest.mark.parametrize(
    ("mode", "free", "gathers"),
    [("auto", 200, True), ("auto", 199, False), ("gathered", 0, True), ("sharded", 999, False)],
)
def test_the_rule_for_gathering(mode, free, gathers):
    assert gathers_weights(mode, model_bytes=100, free=free) is gathers
