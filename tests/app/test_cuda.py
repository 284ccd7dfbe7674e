"""The paths that only a GPU takes. These use every GPU up to two. `make gpu-check DEVICE=cpu` rehearses them."""

import os
import re
from collections import Counter

import pytest
import torch

from genexp.backends.packed import decoder
from genexp.backends.packed.paged_attention import KERNEL_PAGE_SIZE, Kernel
from genexp.runs.folder import RunFolder
from tests.support.commands import command
from tests.support.graphs import Recorder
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


def test_long_answers_of_unequal_length_equal_plain_transformers():
    model, prompts = causal_model("llama", max_position_embeddings=1024), texts([3, 9, 250])
    whole = plain_generations(model, prompts, max_new_tokens=300)
    stop = re.search("[A-Za-z0-9]{2}", whole[0])[0]  # This ends the first answer early.
    expected = [text.partition(stop)[0] for text in whole]
    assert max(map(len, expected)) > max(KERNEL_PAGE_SIZE, 2 * len(expected[0]))
    result = evaluated(model.to(DEVICE), generation_of(prompts, max_new_tokens=300, stop=stop))
    assert predictions(result) == expected


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text"])
def test_half_precision_decoding_keeps_its_graphs_and_kernel(name, caplog, monkeypatch):
    """Both must really run. Each checks itself against the portable code, and warns if it falls back."""
    if DEVICE == "cpu":  # The rehearsal has stand-ins for the two things that only CUDA has.
        stand_ins = decoder.Tuning(KERNEL_PAGE_SIZE, steps_per_sync=8, capture=Recorder(), kernel=PortableKernel())
        monkeypatch.setattr(decoder, "tuning_for", lambda *_: stand_ins)
    calls = count_replays_and_kernel_calls(monkeypatch)
    model = causal_model(name, head_dim=64).to(DEVICE, torch.bfloat16)
    options = generation_of(texts(range(5, 45)), max_new_tokens=40, do_sample=True, repetition_penalty=1.1)
    first, second = (evaluated(model, options, reproducible=True) for _ in range(2))
    assert "packed decoding" in first.path
    assert predictions(first) == predictions(second)
    assert not [record.message for record in caplog.records if record.name.startswith("genexp.backends")]
    # A new graph is replayed once to check it, so only further replays show that decoding uses it.
    assert calls["replays"] > 2 * calls["captures"] > 0
    assert calls["kernel calls in a graph"] >= calls["captures"] * model.config.num_hidden_layers


class PortableKernel(Kernel):
    def __call__(self, query, spec, step):
        return step._attend_portably(query, len(step.cache.layers[spec.layer][0]), spec)


def count_replays_and_kernel_calls(monkeypatch):
    """Return a counter of what the decoder does with the graphs and the kernel that it picks for itself."""
    calls, real_tuning_for = Counter(), decoder.tuning_for

    def counted(name, function):
        def call(*arguments):
            calls[name] += 1
            return function(*arguments)

        return call

    def tuning_for(*arguments):
        tuning = real_tuning_for(*arguments)
        assert tuning.capture, "the decoder chose to use no graphs"
        assert tuning.kernel, "the decoder chose not to use the paged kernel"

        def capture(work):
            calls["captures"] += 1
            before = calls["kernel calls"]
            replay = tuning.capture(work)
            calls["kernel calls in a graph"] += calls["kernel calls"] - before
            return counted("replays", replay)

        return tuning._replace(capture=capture)

    for kernel in (Kernel, PortableKernel):
        monkeypatch.setattr(kernel, "__call__", counted("kernel calls", kernel.__call__))
    monkeypatch.setattr(decoder, "tuning_for", tuning_for)
    return calls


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
