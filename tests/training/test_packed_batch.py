"""On a GPU, training without padding calls attention once a layer, and gives the model's own loss."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import varlen

from genexp.models.attention import AttentionSpec
from genexp.runs.trainer_fields import as_installed
from genexp.training.fast_step import FastStep
from genexp.training.packed_batch import PackedBatch, varlen_kernel_works
from tests.support.models import causal_model

DEVICE = torch.device(os.environ.get("GENEXP_TEST_DEVICE", "cuda"))
SPECS = [{}, {"window": 4}, {"chunk": 4}, {"softcap": 2.0}, {"sinks": torch.arange(4.0)}]


def batch_of(lengths, device):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(256, mask.shape, generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def fast_step_for(model):
    settings = {"device": model.device, "neftune_noise_alpha": None, as_installed("activation_checkpointing"): False}
    return FastStep(model, SimpleNamespace(**settings), attention_is_chosen=False)


def loss_and_gradient(model, inputs, step=None):
    """By the fast step, or else by the model's own forward pass on the padded batch."""
    with step.step() if step else nullcontext():
        if step:
            loss = step.summed_loss(model, inputs, nullcontext()) / (inputs["labels"][:, 1:] >= 0).sum()
        else:
            loss = model(**inputs, use_cache=False).loss
        gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    return loss.item(), torch.cat([part.flatten() for part in gradients if part is not None]).float().cpu()


def assert_attends_as_row_by_row(method, options, device, dtype, tolerance):
    mask = batch_of([9, 1, 14, 4], device)["attention_mask"].bool()
    batch, spec = PackedBatch(mask.long(), mask, has_kernel=True), AttentionSpec(layer=0, scale=0.3, **options)
    states = torch.randn(28, 8, 16, generator=torch.Generator().manual_seed(0)).to(device, dtype).requires_grad_()
    results = []
    for attend in (getattr(batch, method), batch.attend_row_by_row):
        output = attend(*states.split([4, 2, 2], dim=1), spec)
        results.append((output, torch.autograd.grad(output.square().sum(), states)[0]))
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("options", SPECS, ids=str)
def test_padding_for_attention_alone_changes_nothing(options):
    assert_attends_as_row_by_row("attend_padded", options, "cpu", torch.float32, 1e-5)


@pytest.mark.cuda
@pytest.mark.skipif(DEVICE.type == "cpu", reason="only CUDA has the kernel")
@pytest.mark.parametrize("options", SPECS[:3], ids=str)
def test_the_kernel_attends_as_a_loop_over_rows_does(options):
    assert varlen_kernel_works(DEVICE)
    assert_attends_as_row_by_row("attend_with_kernel", options, DEVICE, torch.float16, 2e-2)


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 3e-2)], ids=str)
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "gpt_oss", "llama4_text", "deepseek_v3"])
def test_loss_and_gradients_equal_the_models_own(name, dtype, tolerance):
    model, inputs = causal_model(name).to(DEVICE, dtype).train(), batch_of([17, 27, 2, 15], DEVICE)
    loss, gradient = loss_and_gradient(model, inputs, fast_step_for(model))
    own_loss, own_gradient = loss_and_gradient(model, inputs)
    assert loss == pytest.approx(own_loss, rel=tolerance / 10)
    assert (gradient - own_gradient).norm() < tolerance * own_gradient.norm()


@pytest.mark.cuda_sim
@pytest.mark.parametrize(
    ("name", "dtype", "kernel"),
    [
        ("qwen3", torch.bfloat16, "_flash_attention_forward"),
        ("llama4_text", torch.bfloat16, "_flash_attention_forward"),
        ("qwen3", torch.float32, "_scaled_dot_product_efficient_attention"),
        ("gemma2", torch.bfloat16, "_softmax"),
    ],
)
def test_launches_do_not_grow_with_the_rows(simulated_gpu, name, dtype, kernel):
    model, launches = causal_model(name).to("cuda", dtype).train(), {}
    step = fast_step_for(model)
    for rows in (4, 32):
        inputs = batch_of([10 + row % 13 for row in range(rows)], "cuda")
        simulated_gpu.reset()
        loss_and_gradient(model, inputs, step)
        launches[rows] = simulated_gpu.launches
        assert simulated_gpu.operators[kernel] == model.config.num_hidden_layers
    assert launches[32] <= 1.1 * launches[4]


def kernel_of_torch_2_11(*arguments, scale=None, window_size=(-1, -1), _kernel=varlen.varlen_attn):
    """It has no `enable_gqa`."""
    return _kernel(*arguments, scale=scale, window_size=window_size)


def kernel_without_windows(*arguments, is_causal=False):
    raise AssertionError("genexp's arguments don't fit this one")


def kernel_that_ignores_the_scale(*arguments, scale, window_size):
    return kernel_of_torch_2_11(*arguments, window_size=window_size)


@pytest.mark.cuda_sim
@pytest.mark.parametrize(
    ("kernel", "is_used"),
    [(kernel_of_torch_2_11, True), (kernel_without_windows, False), (kernel_that_ignores_the_scale, False)],
)
def test_another_torchs_kernel_is_used_or_named_in_a_warning(simulated_gpu, monkeypatch, caplog, kernel, is_used):
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    model, inputs = causal_model("qwen3").to("cuda", torch.float16).train(), batch_of([17, 27, 2], "cuda")
    step = fast_step_for(model)
    simulated_gpu.reset()
    loss, _ = loss_and_gradient(model, inputs, step)
    assert bool(simulated_gpu.operators["_flash_attention_forward"]) == is_used
    assert ("training pads the rows for attention" in caplog.text) != is_used
    assert loss == pytest.approx(loss_and_gradient(model, inputs)[0], rel=3e-3)
