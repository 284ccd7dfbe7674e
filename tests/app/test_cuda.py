"""The paths that only a GPU takes. These use every GPU up to two."""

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


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_generation_equals_plain_transformers(name):
    model, prompts = causal_model(name).cuda(), texts([3, 9, 20])
    result = evaluated(model, generation_of(prompts, max_new_tokens=10))
    assert predictions(result) == plain_generations(model, prompts, max_new_tokens=10)


@pytest.mark.parametrize(
    ("layer", "tolerance"),
    [
        ({}, 1e-3),
        ({"fsdp": {"eval_weights": "sharded"}}, 1e-3),
        ({"fsdp": {"cpu_offload": True, "efficient_loading": True}}, 1e-3),
        ({"trainer": {"bf16": True}}, 3e-2),
        ({"trainer": {"fp16": True}}, 3e-2),
    ],
    ids=str,
)
def test_fsdp_on_gpus_equals_the_cpu(tmp_path, layer, tolerance):
    count = min(2, torch.cuda.device_count())
    on_cpu = run(tmp_path / "cpu", SHARDED, EVALUATORS, ranks=count)
    on_gpu = run(tmp_path / "gpu", SHARDED, EVALUATORS, layer, {"launch": {"device": "cuda"}}, ranks=count)
    assert on_gpu.results()["sharded"]
    assert losses(on_gpu) == pytest.approx(losses(on_cpu), rel=tolerance)
    assert curve(on_gpu, "heldout/loss") == pytest.approx(curve(on_cpu, "heldout/loss"), rel=tolerance)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_device_that_was_asked_for_is_used(tmp_path, device):
    output = command(*QUICK_SMOKE, f"launch.device={device}", "hydra.run.dir=run", cwd=tmp_path, cold=True)
    assert f" x {device}, full_shard" in output
    assert RunFolder(tmp_path / "run").results()["sharded"]
