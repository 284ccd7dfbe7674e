"""The simulation's own tests."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn

pytestmark = pytest.mark.cuda_sim


@pytest.fixture(autouse=True)
def device(simulated_gpu):
    torch.manual_seed(0)
    simulated_gpu.memory_gb = 1
    return simulated_gpu


def test_results_gradients_and_counts(device):
    x = torch.randn(3, 4, device="cuda", requires_grad=True)
    device.reset()
    y = (x * 2).t().relu()
    assert (device.launches, device.host_syncs, y.device) == (2, 0, torch.device("cuda", 0))
    y.sum().backward()
    assert torch.equal(x.grad.cpu(), 2.0 * (x.cpu() > 0))
    assert (torch.arange(5, device="cuda") % 3 & 1).tolist() == [0, 1, 0, 0, 1]
    torch.save(x, saved := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(saved.getvalue())), x)


def test_complex_gradients_equal_the_cpu():
    """Llama 4's rotary positions multiply complex numbers, whose gradients are conjugate views."""
    x, y = torch.randn(2, 5, dtype=torch.complex64, requires_grad=True)
    on_cpu, on_gpu = (torch.autograd.grad((x.to(on) * y.to(on)).real.sum(), (x, y)) for on in ("cpu", "cuda"))
    torch.testing.assert_close(on_gpu, on_cpu)


@pytest.mark.parametrize("mix", [torch.add, lambda a, b: torch.cat([a, b]), lambda a, b: b[a]])
def test_mixed_devices_are_refused(mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix(torch.arange(3, device="cuda"), torch.arange(3))


def test_memory_is_counted_and_runs_out(device):
    before, held = device.live_bytes, torch.empty(1 << 29, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 28, device="cuda")
    held.untyped_storage().resize_(0)
    assert (device.live_bytes, torch.cuda.max_memory_allocated()) == (before, before + (1 << 29))


def test_a_graph_replays_on_fixed_buffers():
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x.add_(1) * 10
    assert x.tolist() == [1, 1]
    graph.replay()
    graph.replay()
    assert y.tolist() == [30, 30]
    del x
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


@pytest.mark.parametrize(
    "sync", [lambda x: x[0].item(), lambda x: x[x > 0], lambda x: x.new_tensor([1]), torch.nonzero]
)
def test_a_capture_refuses_host_syncs(sync):
    x = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        sync(x)


@pytest.mark.parametrize(("dtype", "kernel"), [(torch.float32, "efficient"), (torch.float16, "flash")])
def test_sdpa_equals_the_cpu(device, dtype, kernel):
    inputs = torch.randn(3, 2, 4, 5, 16, dtype=dtype, requires_grad=True)
    outputs = [F.scaled_dot_product_attention(*inputs.to(each), is_causal=True).cpu() for each in ("cpu", "cuda")]
    torch.testing.assert_close(*outputs, atol=5e-3, rtol=5e-3)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), inputs) for each in outputs), atol=0.02, rtol=0.01
    )
    assert device.operators[f"_scaled_dot_product_{kernel}_attention"] == 1


def test_varlen_attention_equals_a_loop_over_rows():
    inputs, starts = torch.randn(9, 8, 16).half().requires_grad_(), torch.tensor([0, 4, 9]).int().cuda()
    whole = varlen_attn(*inputs.cuda().split([4, 2, 2], 1), starts, starts, 5, 5, window_size=(-1, 0), enable_gqa=True)
    rows = [row.transpose(0, 1).split([4, 2, 2]) for row in inputs.split([4, 5])]
    looped = torch.cat([F.scaled_dot_product_attention(*row, is_causal=True, enable_gqa=True) for row in rows], dim=1)
    outputs = whole.cpu(), looped.transpose(0, 1)
    torch.testing.assert_close(*outputs, atol=5e-3, rtol=5e-3)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), inputs) for each in outputs), atol=0.02, rtol=0.01
    )


def test_the_paged_kernel_refuses_small_pages():
    query, cache = torch.zeros(1, 2, 16).half().cuda(), torch.zeros(3, 16, 2, 16).half().cuda()
    starts = torch.tensor([0, 1]).int().cuda()
    with pytest.raises(RuntimeError, match="divisible by 256"):
        varlen_attn(query, cache, cache, starts, starts, 1, 1, seqused_k=starts[1:], block_table=starts[None])


def test_a_dry_run_computes_integers_alone(device):
    device.memory_gb, device.dry = 80, True
    x = torch.randn(100_000, 100_000, dtype=torch.bfloat16, device="cuda")
    assert (x @ x)[torch.arange(100_000, device="cuda") < 3].argmax(dim=1).tolist() == [0, 0, 0]
    assert device.peak_bytes > 4e10
