"""A patched forward pass is never bypassed, padding is not counted, and the docs' own loss is right."""

import functools

import pytest
import torch
import transformers
from accelerate import Accelerator

from tests.support.docs import code_blocks
from tests.support.jobs import EVALUATORS, TINY_JOB, run
from tests.support.models import causal_model, evaluated
from tests.support.ranks import on_ranks
from tests.support.weights import curve, losses

UNIFORM_LOSS = 5.549  # over the 257 tokens


def flatten_logits(model):
    forward = model.forward

    @functools.wraps(forward)
    def flattened(*args, labels=None, **kwargs):
        output = forward(*args, **kwargs)
        output.logits = output.logits * 0
        loss = None if labels is None else model.loss_function(output.logits, labels, model.config.vocab_size)
        return type(output)(loss=loss, **output)

    model.forward = flattened


class Patching(transformers.TrainerCallback):
    def on_train_begin(self, *_, model, **__):
        flatten_logits(model)  # over accelerate's wrapper


@pytest.mark.slow
def test_a_callbacks_patch_is_trained_and_scored_in_bf16(tmp_path):
    callbacks = [f"{__name__}.Patching"]
    done = run(tmp_path, EVALUATORS, {"precision": "bf16", "trainer": {"callbacks": callbacks}})
    assert losses(done) == pytest.approx([UNIFORM_LOSS] * 4, rel=1e-3)
    assert curve(done, "heldout/loss")[4] == pytest.approx(UNIFORM_LOSS, rel=1e-3)


def test_only_a_patch_under_accelerates_wrapper_leaves_the_fast_path():
    def scored(patched):
        model = causal_model("llama")
        if patched:
            flatten_logits(model)
        model = Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
        wrapper = model.forward
        result = evaluated(model, {"type": "perplexity", "data": {"rows": [{"text": "some words"}]}})
        assert model.forward is wrapper
        return result.metrics["loss"], "packed scoring" in str(result)

    ((plain, patched),) = on_ranks(1, lambda: (scored(False), scored(True)))
    assert patched == (pytest.approx(UNIFORM_LOSS, rel=1e-3), False)
    assert plain[1]


@pytest.mark.slow
def test_tokens_per_second_leaves_out_padding(tmp_path):
    data = {"rows": [{"text": "a" * length} for length in (1, 2, 3, 90)], "packing": False}
    done = run(tmp_path, base=TINY_JOB | {"data": data})
    event = next(event for event in done.events() if "train/tokens_per_second" in event)
    tokens_per_row = event["train/tokens_per_second"] / event["train/rows_per_second"]
    assert tokens_per_row == pytest.approx((1 + 2 + 3 + 90) / 4 + 1)  # each row ends with EOS


def test_the_docs_z_loss_reads_the_positions_that_predict_a_label():
    hooks = {}
    exec(code_blocks("docs/own-code.md", "python")[0], hooks)
    ids = torch.tensor([[5, 6, 7, 8, 9]])
    labels = torch.tensor([[-100, -100, -100, 8, 9]])
    outputs = causal_model("llama")(ids, labels=labels)
    expected = outputs.loss + 0.5 * outputs.logits[0, 2:4].logsumexp(dim=-1).square().mean()
    torch.testing.assert_close(hooks["with_z_loss"](outputs, labels, 0.5), expected)
