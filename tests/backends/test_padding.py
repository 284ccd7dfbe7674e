"""Rows share a batch only where the model has shown that this changes nothing."""

import pytest
import torch
import transformers

from genexp.backends import probing
from genexp.backends.batching import Budget
from genexp.backends.local import LocalBackend
from genexp.backends.packed.kv_cache import PagedKVCache
from genexp.codecs.kinds import codec_for
from genexp.core.requests import Encoded
from genexp.models.tiny import tiny_tokenizer
from tests.support import shrinking
from tests.support.models import (
    EOS,
    causal_model,
    evaluated,
    generation_of,
    lively,
    perplexity_of,
    plain_generations,
    plain_nll,
    predictions,
    seq2seq_model,
    texts,
)

encode = tiny_tokenizer().encode


def assert_likelihoods_are_plain(model, documents):
    result = evaluated(model, perplexity_of(documents))
    expected = [plain_nll(model, [EOS, *encode(text)], len(text)) for text in documents]
    assert [row["nll"] for row in result.samples] == pytest.approx(expected, rel=2e-6)
    return result.path


@pytest.mark.parametrize(("architecture", "top_k"), [("doge", "keep_window_size"), ("hy_v4", "index_topk")])
def test_attention_that_keeps_its_top_keys_is_not_padded(architecture, top_k):
    if architecture not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {architecture}")
    model = shrinking.shrunk_model(architecture, **{top_k: 32})
    assert "equal length" in assert_likelihoods_are_plain(model, texts([3, 40, 50, 55, 57]))


def test_a_slight_leak_is_found(monkeypatch):
    """At its usual initial size, padding moves ProphetNet's logits by less than a thousandth."""
    monkeypatch.setattr(shrinking, "lively", lambda model: model.eval())
    assert_likelihoods_are_plain(shrinking.shrunk_model("prophetnet"), texts([3, 21, 55]))


def test_in_bfloat16_rounding_is_told_from_a_leak():
    logits = 3 * torch.randn(16, 257, generator=torch.Generator().manual_seed(0)) - 100
    rounded, shifted = logits.bfloat16(), (logits + 1.3).bfloat16()
    assert probing.within_rounding(shifted, rounded, torch.bfloat16)
    assert not probing.within_rounding(rounded.roll(1, dims=0), rounded, torch.bfloat16)

    evaluator = generation_of(texts([4, 9, 20]), max_new_tokens=2)
    assert "equal length" in evaluated(shrinking.shrunk_model("bart").bfloat16(), evaluator).path


class ReadsTheWholeRow(transformers.LlamaForCausalLM):
    """Its logits depend on the padding, in batches wider than `harmless_width` and unless `gate` is 0."""

    gate, harmless_width = 1.0, 0

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
        output = super().forward(input_ids, attention_mask, position_ids, **kwargs)
        width = (input_ids if attention_mask is None else attention_mask).shape[1]
        output.logits[..., ord("a") + width % 26] += 20 * self.gate * (width > self.harmless_width)
        return output


def test_a_customised_model_of_a_known_architecture_has_to_prove_itself_at_every_evaluation():
    model, rows = lively(ReadsTheWholeRow(causal_model("llama").config)), texts([4, 9, 9, 20])
    for model.gate in (0.0, 1.0):  # as when training moves a weight that started at zero
        assert ("equal length" in assert_likelihoods_are_plain(model, rows)) == bool(model.gate)
        result = evaluated(model, generation_of(rows, max_new_tokens=3))
        assert predictions(result) == plain_generations(model, rows, max_new_tokens=3)


def test_padding_that_matters_only_in_wide_batches_is_found():
    model = lively(ReadsTheWholeRow(causal_model("llama").config))
    model.harmless_width = 70
    assert "equal length" not in assert_likelihoods_are_plain(model, texts([5, 30, 60]))
    assert "equal length" in assert_likelihoods_are_plain(model, texts([5, 85, 100, 120]))


def test_an_error_in_a_customised_model_keeps_its_traceback():
    class Faulty(transformers.LlamaForCausalLM):
        def forward(self, *arguments, **options):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        evaluated(Faulty(causal_model("llama").config), perplexity_of(["a", "text"]))


@pytest.mark.parametrize(("architecture", "pads"), [("bert", True), ("fnet", False), ("convbert", False)])
def test_a_classifiers_scores_do_not_depend_on_the_batch(architecture, pads):
    sizes = {"hidden_size": 32, "embedding_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=257, num_attention_heads=4, num_labels=1, **sizes
    )
    model = lively(transformers.AutoModelForSequenceClassification.from_config(config))
    rows = [torch.tensor(encode(text)) for text in texts([4, 9, 9, 30])]
    with LocalBackend(model, codec_for(model, tiny_tokenizer())).serve("tested", "auto", lambda _: None) as served:
        scores = served.classify([Encoded(ids=ids.numpy()) for ids in rows])
    assert [score for (score,) in scores] == pytest.approx([model(ids[None]).logits.item() for ids in rows], abs=1e-4)
    assert ("rows of equal length" not in served.paths) == pads


@pytest.mark.parametrize("leaks", [False, True])
def test_an_encoder_decoder_has_to_prove_itself(leaks):
    model, prompts = seq2seq_model(), texts([4, 9, 9, 30])
    if leaks:  # as an encoder that pools or convolves without the mask
        norm = model.encoder.final_layer_norm
        norm.register_forward_hook(lambda _, inputs, output: output + 3 * output.mean(dim=1, keepdim=True))
    result = evaluated(model, generation_of(prompts, max_new_tokens=4))
    assert predictions(result) == plain_generations(model, prompts, max_new_tokens=4)
    assert ("equal length" in result.path) == leaks

    data = {"rows": [{"q": prompt, "a": prompt[:5]} for prompt in prompts], "prompt": "q", "target": "a"}
    together, alone = (evaluated(model, {"type": "perplexity", "data": data, "batch_size": size}) for size in (4, 1))
    assert [row["nll"] for row in together.samples] == pytest.approx([row["nll"] for row in alone.samples], rel=1e-5)


def test_bigbird_keeps_its_sparse_attention():
    """transformers switches it off for good when it sees one short row."""
    model = shrinking.shrunk_model("big_bird", block_size=4, num_random_blocks=1)
    model.config.is_decoder = False
    model.bert.set_attention_type("block_sparse")
    evaluated(model, perplexity_of(texts([48, 56])))
    assert model.bert.attention_type == "block_sparse"


@pytest.mark.parametrize("architecture", ["llama", "deepseek_v3", "gemma4_text"])
def test_the_cache_stays_within_its_budget_whatever_the_layers_sizes(architecture, monkeypatch):
    if architecture not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {architecture}")
    model, caches = shrinking.shrunk_model(architecture), set()
    write = PagedKVCache.write
    monkeypatch.setattr(PagedKVCache, "write", lambda cache, *arguments: caches.add(cache) or write(cache, *arguments))
    monkeypatch.setattr(Budget, "cache_bytes", 400_000)
    evaluated(model, generation_of(texts([30] * 40), max_new_tokens=2))
    largest = max(sum(keys.nbytes + values.nbytes for keys, values in cache.layers.values()) for cache in caches)
    assert 0.9 * 400_000 < largest < 1.1 * 400_000
