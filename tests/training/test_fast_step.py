"""The fast training step gives the model's own loss and gradients."""

from contextlib import nullcontext

import peft
import pytest
import torch
import transformers
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.flop_counter import FlopCounterMode

from genexp.codecs.kinds import codec_for
from genexp.data.spec import DataSpec
from genexp.models.architectures import PACKED_ARCHITECTURES
from genexp.models.tiny import tiny_tokenizer
from genexp.training import fast_step, parallel
from genexp.training.selective_checkpointing import checkpointing_cheap_operations
from genexp.training.sequences import training_sequences
from tests.support.models import causal_model, texts

PAIRS = {
    "rows": [{"q": q, "a": a} for q, a in zip(texts([3, 25, 9]), texts([14, 2, 6], 1), strict=True)],
    "prompt": "q",
    "target": "a",
}


@pytest.mark.parametrize("name", sorted(PACKED_ARCHITECTURES))
def test_loss_and_gradients_equal_the_models_own(name, tmp_path, monkeypatch):
    monkeypatch.setitem(fast_step._LOGITS_PER_CHUNK, "cpu", 10 * 257)
    model, args = causal_model(name).train(), transformers.TrainingArguments(tmp_path, use_cpu=True)
    codec = codec_for(model, tiny_tokenizer())
    inputs = codec.training_inputs(list(training_sequences(DataSpec(**PAIRS), codec)))
    assert fast_step.why_no_fast_step(model, args) is None
    step = fast_step.FastStep(model, args, attention_is_chosen=False)
    assert step.keeps_padding == (name == "gpt2"), "only GPT-2 has dropout"

    def gradients(loss):
        actual = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
        return torch.cat([gradient.flatten() for gradient in actual if gradient is not None])

    torch.manual_seed(0)
    expected = model(**inputs, use_cache=False).loss
    torch.manual_seed(0)
    with step.step():
        loss = step.summed_loss(model, inputs, nullcontext()) / (inputs["labels"] >= 0).sum()
        actual = gradients(loss)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert (actual - gradients(expected)).norm() < 1e-4 * actual.norm()


@pytest.mark.parametrize(("variant", "share"), [("plain", 0.9), ("bf16", 0.9), ("lora", 1)])
def test_recomputing_keeps_less_and_repeats_no_product(variant, share):
    model = causal_model("qwen3").train()
    if variant == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    ids, trained = torch.arange(1, 40)[None], [parameter for parameter in model.parameters() if parameter.requires_grad]

    def step():
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with FlopCounterMode(display=False) as counter:
            with saved_tensors_hooks(keep, lambda tensor: tensor), torch.autocast("cpu", enabled=variant == "bf16"):
                loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
        gradients = [parameter.grad for parameter in trained]
        model.zero_grad()
        return gradients, counter.get_total_flops(), sum(kept.values())

    expected, products, kept_bytes = step()
    with checkpointing_cheap_operations(model):
        actual, lean_products, lean_bytes = step()
    assert all(map(torch.equal, actual, expected))
    assert lean_products == products
    assert lean_bytes <= share * kept_bytes


def test_several_cores_tokenise_as_one_does(monkeypatch):
    rows = [{"q": text, "a": text[::-1]} for text in texts(list(range(1, 40)))]
    codec, spec = codec_for(causal_model(), tiny_tokenizer()), DataSpec(**PAIRS | {"rows": rows})
    alone = [sequence.ids.tolist() for sequence in training_sequences(spec, codec)]
    monkeypatch.setattr(parallel, "_BATCH", 2)
    assert [sequence.ids.tolist() for sequence in training_sequences(spec, codec)] == alone
