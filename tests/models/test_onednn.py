"""The oneDNN path: torch's private operator, when it is chosen, its answers and its memory."""

import os
import subprocess
import sys

import peft
import pytest
import torch
import torch.nn.functional as F

from genexp.core import ranks
from genexp.core.errors import GenexpError
from genexp.models import onednn
from genexp.models.tiny import tiny_tokenizer
from tests.support.graphs import Operators
from tests.support.models import (
    causal_model,
    evaluated,
    generation_of,
    perplexity_of,
    plain_generations,
    plain_nll,
    predictions,
    sharded,
    texts,
)
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")

PROMPTS = texts([9, 30, 17, 4])
ONEDNN = "mkldnn._linear_pointwise.default"
DEFAULT_PRODUCTS = {"aten.mm.default", "aten.addmm.default"}


def choose_onednn(set_attribute=setattr):
    """Take the path on any CPU, and for a tiny model's weights too."""
    set_attribute(onednn, "suits_this_cpu", lambda: True)
    set_attribute(onednn, "_MIN_WEIGHT_SIZE", 0)


@pytest.fixture
def chosen(monkeypatch):
    monkeypatch.delenv("GENEXP_ONEDNN", raising=False)
    choose_onednn(monkeypatch.setattr)


def operators_of(seen):
    return {str(operator) for operator, *_ in seen.calls}


def with_biases(model):
    """A new model's biases are zero, which would hide a bias that is left out."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.copy_(0.2 * torch.randn(parameter.shape, generator=generator))
    return model


def with_lora(model, **options):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


def assert_plain_answers(model, reference, **options):
    generated = evaluated(model, generation_of(PROMPTS, max_new_tokens=4), **options)
    scored = evaluated(model, perplexity_of(PROMPTS), **options)
    if ranks.rank():  # Only the first rank holds the samples.
        return
    assert generated.path.endswith("weights, oneDNN, packed decoding")
    assert scored.path.endswith("weights, oneDNN, packed scoring")
    assert predictions(generated) == plain_generations(reference, PROMPTS, max_new_tokens=4)
    for row, text in zip(scored.samples, PROMPTS, strict=True):
        assert row["nll"] == pytest.approx(plain_nll(reference, tokens_of(text), len(text)), rel=1e-5)


def tokens_of(text):
    tokenizer = tiny_tokenizer()
    return [tokenizer.eos_token_id, *tokenizer(text).input_ids]


@pytest.mark.parametrize("rows", [(), (0,), (1,), (70,), (3, 5)])
def test_the_private_operator_is_a_linear_layer_for_any_strides(rows):
    torch.manual_seed(0)
    wide_inputs, wide_weight, long_bias = torch.randn(*rows, 128), torch.randn(80, 128), torch.randn(80)
    weights = [torch.randn(40, 64), torch.randn(64, 40).T, torch.randn(80, 64)[17:57], wide_weight[::2, ::2]]
    for inputs in (wide_inputs[..., :64].contiguous(), wide_inputs[..., ::2]):
        for weight in weights:
            for bias in (None, long_bias[17:57], long_bias[::2]):
                expected = F.linear(inputs.double(), weight.double(), None if bias is None else bias.double())
                torch.testing.assert_close(onednn.product(inputs, weight, bias), expected.float(), rtol=0, atol=1e-4)


@pytest.mark.usefixtures("chosen")
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "phi"])  # Conv1D, Linear, and a head with a bias
def test_every_product_goes_through_onednn_and_the_model_is_left_as_it_was(architecture):
    model = with_biases(causal_model(architecture))
    assert_plain_answers(model, model)
    with Operators() as seen:
        evaluated(model, generation_of(PROMPTS, max_new_tokens=2))
        evaluated(model, perplexity_of(PROMPTS))
    assert not operators_of(seen) & DEFAULT_PRODUCTS
    read_storages = {args[1].untyped_storage().data_ptr() for name, args, *_ in seen.calls if str(name) == ONEDNN}
    assert read_storages
    assert read_storages <= {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.usefixtures("chosen")
@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:`lora_bias=True`")
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("merged", [True, False])
def test_lora_takes_the_path_merged_or_not(architecture, merged):
    model = with_lora(causal_model(architecture), lora_bias=not merged)  # An adapter with a bias is never merged.
    assert_plain_answers(model, model)
    with Operators() as seen:
        evaluated(model, perplexity_of(PROMPTS))
    assert not operators_of(seen) & DEFAULT_PRODUCTS


@pytest.mark.slow
def test_gathered_and_sharded_weights_take_the_path_and_reproducible_holds():
    def scores(model):
        return [row["nll"] for row in evaluated(model, perplexity_of(PROMPTS), reproducible=True).samples]

    def on_a_rank():
        os.environ.pop("GENEXP_ONEDNN", None)
        choose_onednn()
        model = sharded(causal_model("llama"))
        for weights in ("gathered", "sharded"):
            assert_plain_answers(model, causal_model("llama"), weights=weights)
        return scores(model)

    def alone():
        os.environ.pop("GENEXP_ONEDNN", None)
        choose_onednn()
        return scores(causal_model("llama"))

    assert on_ranks(2, on_a_rank)[0] == on_ranks(1, alone)[0]


@pytest.mark.usefixtures("chosen")
@pytest.mark.parametrize("reason", ["switched off", "another CPU", "bfloat16"])
def test_the_default_product_runs_and_the_log_says_so(reason, monkeypatch):
    model = causal_model("llama")
    if reason == "switched off":
        monkeypatch.setenv("GENEXP_ONEDNN", "0")
    elif reason == "another CPU":
        monkeypatch.setattr(onednn, "suits_this_cpu", lambda: False)
    else:
        model.bfloat16()
    with Operators() as seen:
        result = evaluated(model, perplexity_of(PROMPTS))
    assert result.path == "whole weights, packed scoring"
    assert ONEDNN not in operators_of(seen)


def test_a_switch_that_means_nothing_is_refused(monkeypatch):
    monkeypatch.setenv("GENEXP_ONEDNN", "off")
    with pytest.raises(GenexpError, match="GENEXP_ONEDNN is 'off'"):
        evaluated(causal_model("llama"), perplexity_of(PROMPTS))


@pytest.mark.parametrize(
    ("vendor", "instructions", "suits"),
    [("AuthenticAMD", "AVX512", True), ("AuthenticAMD", "AVX2", False), ("GenuineIntel", "AVX512", False)],
)
def test_the_kind_of_cpu_decides(vendor, instructions, suits, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(onednn.Path, "read_text", lambda _: f"processor\t: 0\nvendor_id\t: {vendor}\n")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    assert onednn.suits_this_cpu.__wrapped__() == suits


@pytest.mark.usefixtures("chosen")
def test_an_evaluators_own_call_keeps_gradients_autocast_and_patches():
    model, inputs = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)), torch.randn(3, 8)
    model[1].forward = lambda hidden: 2 * hidden
    with onednn.linear_layers(model, torch.device("cpu"), None):
        model(inputs).sum().backward()
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            assert model(inputs).dtype == torch.bfloat16
    torch.testing.assert_close(model[0].weight.grad, 2 * inputs.sum(dim=0).expand(8, 8))


_MANY_SHAPES = """
import psutil, torch
from genexp.models import onednn
from genexp.models.memory import return_freed_memory

inputs, weight = torch.ones(700, 576), torch.ones(192, 576)
for row_counts in (range(1, 70), range(70, 700)):
    for rows in row_counts:
        onednn.product(inputs[:rows], weight)
    return_freed_memory()
    print(psutil.Process().memory_info().rss >> 20)
"""


@pytest.mark.slow
@pytest.mark.skipif(not onednn.suits_this_cpu(), reason="the caches are limited only where genexp uses oneDNN")
def test_memory_stays_flat_over_ten_times_the_shapes():
    """With the libraries' own limits, this grows by over 300 MB. They are read once, so this needs a new process."""
    inherited = ("GENEXP_ONEDNN", "LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY")
    environment = {name: value for name, value in os.environ.items() if name not in inherited}
    printed = subprocess.check_output([sys.executable, "-c", _MANY_SHAPES], env=environment, text=True)
    after_few, after_many = map(int, printed.split())
    assert after_many - after_few < 30
