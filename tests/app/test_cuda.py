"""The paths that only a GPU takes. These use every GPU up to two. `make gpu-check DEVICE=cpu` rehearses them."""

import os

import pytest
import torch

from genexp.runs.folder import RunFolder
from tests.support.commands import command
from tests.support.jobs import EVALUATORS, QUICK_SMOKE, SHARDED, run
from tests.support.models import (
    ARCHITECTURES,
    causal_model,
    evaluated,
    generation_of,
    plain_generations,
    predictions,
    texts,
)
from tests.support.weights import curve, losses

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

DEVICE = os.environ.get("GENEXP_TEST_DEVICE", "cuda")
RANKS = min(2, torch.cuda.device_count()) or 2


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_generation_equals_plain_transformers(name):
    model, prompts = causal_model(name).to(DEVICE), texts([3, 9, 20])
    result = evaluated(model, generation_of(prompts, max_new_tokens=10))
    assert predictions(result) == plain_generations(model, prompts, max_new_tokens=10)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text"])
def test_half_precision_decoding_keeps_its_graphs_and_kernel(name, caplog):
    """Each checks itself against the eager step, and warns if it falls back."""
    model = causal_model(name, head_dim=64).to(DEVICE, torch.bfloat16)
    options = generation_of(texts(range(5, 45)), max_new_tokens=40, do_sample=True, repetition_penalty=1.1)
    first, second = (evaluated(model, options, reproducible=True) for _ in range(2))
    assert "packed decoding" in first.path
    assert predictions(first) == predictions(second)
    assert not [record.message for record in caplog.records if record.name.startswith("genexp.backends")]


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    return run(tmp_path_factory.mktemp("cpu"), SHARDED, EVALUATORS, ranks=RANKS)


@pytest.mark.parametrize(
    ("layer", "tolerance"),
    [
        ({"fsdp": {"eval_weights": "sharded", "cpu_offload": DEVICE == "cuda", "efficient_loading": True}}, 1e-3),
        ({"precision": "bf16"}, 3e-2),
        ({"precision": "fp16"}, 3e-2),
    ],
    ids=str,
)
def test_fsdp_on_gpus_equals_the_cpu(tmp_path, on_cpu, layer, tolerance):
    on_gpu = run(tmp_path, SHARDED, EVALUATORS, layer, {"launch": {"device": DEVICE}}, ranks=RANKS)
    assert on_gpu.results()["sharded"]
    assert losses(on_gpu) == pytest.approx(losses(on_cpu), rel=tolerance)
    assert curve(on_gpu, "heldout/loss") == pytest.approx(curve(on_cpu, "heldout/loss"), rel=tolerance)


@pytest.mark.parametrize("device", sorted({"cpu", DEVICE}))
def test_the_device_that_was_asked_for_is_used(tmp_path, device):
    output = command(*QUICK_SMOKE, f"launch.device={device}", "hydra.run.dir=run", cwd=tmp_path, cold=True)
    assert f" x {device}, full_shard" in output
    assert RunFolder(tmp_path / "run").results()["sharded"]
