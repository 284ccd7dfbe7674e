"""Added tokens, resized adapters, mixtures of experts, and models that can't be loaded."""

import json

import peft
import pytest
import torch
import transformers as tf

from genexp.core.errors import GenexpError
from genexp.models.blueprint import missing_package, open_model
from genexp.models.building import load_model
from genexp.models.options import FsdpSettings, ModelSettings
from genexp.models.tiny import tiny_tokenizer
from tests.support.jobs import SHARDED, TINY_JOB, run
from tests.support.models import causal_model, plain_nll
from tests.support.weights import curve, losses

DATA = {"rows": [{"q": "Source?", "a": "<|cite|>4"}] * 4, "prompt": "q", "target": "a"}
JOB = TINY_JOB | {"data": DATA, "eval": {"p": {"type": "perplexity", "data": DATA}}}
STEADY = {"trainer": {"per_device_train_batch_size": 2, "lr_scheduler_type": "constant", "save_steps": 2}}


def saved(folder, architecture="llama", **overrides):
    for part in (causal_model(architecture, **overrides), tiny_tokenizer()):
        part.save_pretrained(folder)
    return str(folder)


def exported_loss(folder):
    auto = peft.AutoPeftModelForCausalLM if (folder / "adapter_config.json").exists() else tf.AutoModelForCausalLM
    ids = tf.AutoTokenizer.from_pretrained(folder).encode("Source? <|cite|>4")
    assert ids[-2] == 257
    return plain_nll(auto.from_pretrained(folder), ids, 3) / 3


def trained_and_resumed(folder, model):
    whole = run(folder / "whole", STEADY, SHARDED, {"model": model}, base=JOB, ranks=2)
    run(folder / "halves", STEADY, SHARDED, {"model": model, "trainer": {"max_steps": 2}}, base=JOB, ranks=2)
    halves = run(folder / "halves", STEADY, SHARDED, {"model": model, "resume": "auto"}, base=JOB, ranks=2)
    assert losses(halves) == losses(whole)
    final = curve(whole, "p/loss")[4]
    assert final < curve(whole, "p/loss")[0]
    assert exported_loss(whole / "model") == pytest.approx(final, rel=1e-5)
    checkpoint = {"mode": "eval", "model": {"name": str(whole / "checkpoints/checkpoint-4")}}
    assert curve(run(folder / "again", checkpoint, base=JOB), "p/loss")[0] == pytest.approx(final, rel=1e-5)
    return whole


@pytest.mark.slow
@pytest.mark.parametrize(("lora", "tied"), [(False, False), (True, False), (True, True)])
@pytest.mark.reference
def test_added_tokens(tmp_path, lora, tied):
    name = saved(tmp_path / "base", tie_word_embeddings=tied)
    added = {"processor": {"extra_special_tokens": ["<|cite|>"]}} if lora else {"added_tokens": ["<|cite|>"]}
    whole = trained_and_resumed(tmp_path, {"name": name, "lora": lora and {"merge": True}, **added})
    before = tf.AutoModelForCausalLM.from_pretrained(name)
    after = tf.AutoModelForCausalLM.from_pretrained(whole / ("merged" if lora else "model"))
    for old, new in ((before.lm_head, after.lm_head), (before.model.embed_tokens, after.model.embed_tokens)):
        assert not torch.allclose(new.weight[257], old.weight.mean(dim=0), atol=1e-3)
        assert torch.equal(new.weight[:257], old.weight) == lora


@pytest.mark.slow
def test_an_adapter_whose_base_was_resized(tmp_path):
    model, tokenizer = tf.AutoModelForCausalLM.from_pretrained(saved(tmp_path / "base")), tiny_tokenizer()
    tokenizer.add_tokens(["<|cite|>"])
    model.resize_token_embeddings(258)
    model.lm_head.weight.data[257] = 0.5
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    for part in (adapted, tokenizer):
        part.save_pretrained(tmp_path / "adapter")
    whole = trained_and_resumed(tmp_path, {"name": str(tmp_path / "adapter")})
    assert curve(whole, "p/loss")[0] == pytest.approx(exported_loss(tmp_path / "adapter"), rel=1e-5)


def test_a_token_with_no_embedding_is_named(tmp_path):
    name = saved(tmp_path / "base")
    tiny_tokenizer(extra_special_tokens=["<|cite|>"]).save_pretrained(name)
    with pytest.raises(GenexpError, match=r"no embedding for '<\|cite\|>'. List it in `model.added_tokens`"):
        run(tmp_path / "run", {"model": {"name": name}}, base=JOB)


@pytest.mark.parametrize("architecture", ["llama4_text", "gpt_oss", "deepseek_v3", "glm4_moe", "qwen3_moe", "mixtral"])
def test_lora_on_a_mixture_of_experts(tmp_path, architecture):
    blueprint = open_model(ModelSettings(name=saved(tmp_path, architecture), lora=True))
    model, ids = load_model(blueprint, torch.device("cpu"), FsdpSettings(), training=True), torch.arange(12)[None]
    model(ids, labels=ids).loss.backward()
    assert any(weight.grad.any() for name, weight in model.named_parameters() if "lora_B" in name)


def test_a_quantised_checkpoint_gets_one_line(tmp_path):
    saved(tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": {"quant_method": "gptq", "bits": 4}}))
    blueprint = open_model(ModelSettings(name=str(tmp_path)))
    with pytest.raises(GenexpError, match="is quantised with gptq, which genexp can't train"):
        load_model(blueprint, torch.device("cpu"), FsdpSettings(), training=True)
    with pytest.raises(GenexpError, match=r"^model.name: [^\n]*$"):
        load_model(blueprint, torch.device("cpu"), FsdpSettings())


def test_a_missing_package_gets_one_line():
    with pytest.raises(ImportError) as lacking:
        tf.utils.requires_backends(tf.AutoVideoProcessor, ["torchvision"])
    assert str(missing_package("Qwen", lacking.value)).endswith("missing. Install it with `pip install torchvision`.")


def test_a_model_from_files_computes_as_a_sharded_or_resumed_one_does(tmp_path):
    """Those are built from a config, and never get the hub's kernels, which replace layers at each change of mode."""
    name = saved(tmp_path / "base", "gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, summary_first_dropout=0.0)
    assert not load_model(open_model(ModelSettings(name=name)), torch.device("cpu"), FsdpSettings()).use_kernels
    trained = curve(run(tmp_path / "run", STEADY, {"model": {"name": name}}, base=JOB), "p/loss")
    assert trained[4] < trained[0]
