"""What decoding costs on the simulated GPU, in steps, captures, host syncs and memory."""

import gc

import pytest
import torch

from genexp.backends import batching
from genexp.backends.packed import decoder, paged_attention
from genexp.backends.packed.kv_cache import PagedKVCache
from tests.support.lengths import answers_of, fewest_steps, ideal_steps, long_tail
from tests.support.models import causal_model, evaluated, generation_of, plain_generations, predictions, texts

pytestmark = pytest.mark.cuda_sim

MB, GB = 1 << 20, 1 << 30
DEEPSEEK = {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16, "first_k_dense_replace": 2}


def on_gpu(name="llama", dtype=torch.bfloat16, **config):
    config = {"max_position_embeddings": 40960} | ({} if name == "deepseek_v3" else {"head_dim": 16}) | config
    return causal_model(name, **config).to("cuda", dtype)


@pytest.fixture
def caches(monkeypatch):
    """The pages and bytes of each KV cache that has been made."""
    made, allocate = {}, PagedKVCache._allocate

    def recording(cache, *given):
        layer = allocate(cache, *given)
        made[cache.pages] = sum(states.nbytes for states in layer) * (len(cache.layers) + 1)
        return layer

    monkeypatch.setattr(PagedKVCache, "_allocate", recording)
    return made


def steps_for(device, model, lengths, limit, prompt_tokens=20, batch_size="auto", **options):
    """Return the forward passes of any kind that it takes to write answers of these lengths, and the result."""
    passes = []
    config = generation_of(texts([prompt_tokens] * len(lengths)), max_new_tokens=limit) | {"batch_size": batch_size}
    gc.collect()
    device.reset()
    with answers_of(lengths), model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1)):
        result = evaluated(model, config, **options)
    return len(passes) + device.graph_replays, result


@pytest.mark.parametrize(("length", "reproducible"), [(5, False), (17, False), (41, False), (17, True)])
def test_short_answers_take_no_more_steps_under_a_high_limit(simulated_gpu, length, reproducible):
    simulated_gpu.dry, simulated_gpu.memory_gb = True, 0.14  # As with Qwen3-8B on 80 GB, few rows fit at their limit.
    model, lengths = on_gpu(), [length] * (24 if reproducible else 128)
    tight, _ = steps_for(simulated_gpu, model, lengths, length, reproducible=reproducible)
    loose, _ = steps_for(simulated_gpu, model, lengths, 32768, reproducible=reproducible)
    assert loose <= 1.2 * tight


@pytest.mark.parametrize(
    ("lengths", "limit", "pages", "rows"),
    [(long_tail(80, 200, 1536), 1536, 48, 512), (long_tail(400, 20, 256), 1536, 200, 32), ([1024] * 6, 1024, 10, 512)],
    ids=["the cache is full", "the batch is full", "every row is long"],
)
def test_steps_are_near_an_ideal_schedulers(simulated_gpu, monkeypatch, lengths, limit, pages, rows):
    simulated_gpu.dry = True
    monkeypatch.setattr(batching.Budget, "cache_bytes", pages * 256 * 256)
    steps, result = steps_for(simulated_gpu, on_gpu(), lengths, limit, batch_size=rows)
    prompts, sizes = texts([20] * len(lengths)), (20, pages, 256, rows)
    as_queued = [length for _, length in sorted(zip(prompts, lengths, strict=True))]
    assert fewest_steps(lengths, *sizes) <= steps <= 1.2 * ideal_steps(as_queued, *sizes)
    if pages < rows:
        assert steps <= 1.2 * ideal_steps(sorted(lengths, reverse=True), *sizes)
    assert ("computed again" in result.path) == (pages < rows)


def test_the_cache_is_the_planned_one_and_takes_most_of_the_free_memory(simulated_gpu, caches):
    simulated_gpu.dry, simulated_gpu.memory_gb = True, 64
    model = on_gpu(num_attention_heads=32, num_key_value_heads=32, head_dim=128)
    steps_for(simulated_gpu, model, [2] * 64, 32768)
    plan = batching.cache_size(64 * GB, 32 << 10, on_gpu=True, requests=64, prompt_tokens=20, max_new_tokens=32768)
    (cache_bytes,) = caches.values()
    assert cache_bytes == pytest.approx(plan.bytes, rel=0.01)
    assert cache_bytes > 0.8 * 64 * GB


def test_a_limit_that_the_memory_cannot_hold_still_serves_short_answers(simulated_gpu):
    simulated_gpu.dry = True
    model = on_gpu(num_hidden_layers=4, num_key_value_heads=4, head_dim=128)  # One row at its limit takes 256 MB.
    simulated_gpu.memory_gb = (simulated_gpu.live_bytes + 200 * MB) / GB
    steps, _ = steps_for(simulated_gpu, model, [10] * 4, 32768)
    assert steps < 20


def test_dropped_rows_give_the_same_answers_in_graphs(simulated_gpu, monkeypatch):
    model, prompts = on_gpu(dtype=torch.float32), texts([3, 9, 20, 30, 12])
    options = {"max_new_tokens": 45, "min_new_tokens": 45, "repetition_penalty": 1.2}
    monkeypatch.setattr(batching.Budget, "cache_bytes", 10 * 16 * 512)
    result = evaluated(model, generation_of(prompts, **options))
    assert "attention in plain PyTorch (the paged kernel needs half precision), CUDA graphs, some rows" in result.path
    assert predictions(result) == plain_generations(model.cpu(), prompts, **options)


def test_reproducible_answers_ignore_the_free_memory_when_rows_are_dropped(simulated_gpu):
    simulated_gpu.memory_gb = 64 * MB / GB  # An eighth of this holds 8 pages.
    model = on_gpu(num_key_value_heads=4, head_dim=128)
    config = generation_of(texts([235] * 5), max_new_tokens=30, min_new_tokens=30, do_sample=True)
    alone = evaluated(model, config, reproducible=True)
    training_state = torch.empty(8 * MB, dtype=torch.uint8, device="cuda")
    assert evaluated(model, config, reproducible=True).samples == alone.samples
    assert "computed again" in alone.path
    del training_state


@pytest.mark.parametrize(("name", "limit"), [("llama", 0.5), ("gemma2", 1)])
def test_the_self_check_and_plain_attention_take_little_memory(simulated_gpu, caches, monkeypatch, name, limit):
    """The attention is Qwen3-8B's, and one long prompt stands among short ones. Padded, they would take 4 GB."""
    simulated_gpu.dry = True
    model = on_gpu(name, num_attention_heads=32, num_key_value_heads=8, head_dim=128)
    peaks, attend = [], paged_attention.Decode.attend

    def measured(*given):
        torch.cuda.reset_peak_memory_stats()
        output = attend(*given)
        peaks.append(simulated_gpu.peak_bytes)
        return output

    monkeypatch.setattr(paged_attention.Decode, "attend", measured)
    before = simulated_gpu.live_bytes
    evaluated(model, generation_of(texts([4000] + [10] * 255), max_new_tokens=1))
    assert max(peaks) - before - sum(caches.values()) < limit * GB


@pytest.mark.parametrize(
    ("lengths", "captures"), [([200] * 64 + [500] * 24 + [800] * 8, 3), (range(1, 65), 1)], ids=["three", "brief ones"]
)
def test_a_graph_is_captured_only_for_a_row_count_that_lasts(simulated_gpu, lengths, captures):
    simulated_gpu.dry = True
    steps_for(simulated_gpu, on_gpu(), lengths, 1024)
    assert simulated_gpu.graph_captures == captures


@pytest.mark.parametrize(
    "options",
    [
        {"stop": ["Question:", "\n\n"]},
        {"repetition_penalty": 1.1, "min_new_tokens": 9},
        {"no_repeat_ngram_size": 3},
        {"do_sample": True, "top_p": 0.9},
        {"do_sample": True, "top_p": 0.9, "top_k": 20, "temperature": 0.6},
    ],
    ids=str,
)
def test_the_host_waits_once_in_eight_steps(simulated_gpu, options):
    simulated_gpu.dry = True
    model, counts = on_gpu(), []
    for tokens in (200, 360):  # The longer answers also take a new page.
        simulated_gpu.reset()
        evaluated(model, generation_of(texts([5, 9, 20]), max_new_tokens=tokens, **options))
        counts.append((simulated_gpu.host_syncs, simulated_gpu.graph_replays))
    assert (counts[1][0] - counts[0][0], counts[1][1] - counts[0][1]) == (160 / 8, 160)


@pytest.mark.parametrize(("options", "extra"), [({"do_sample": True, "top_p": 0.9}, 0), ({"stop": "z"}, 1)], ids=str)
def test_the_plain_path_adds_a_sync_only_for_stop_strings(simulated_gpu, options, extra):
    simulated_gpu.dry = True
    model, prompts = causal_model("gptj").to("cuda"), texts([5, 5])

    def syncs_per_step(generate):
        counts = []
        for tokens in (4, 8):
            simulated_gpu.reset()
            generate(tokens)
            counts.append(simulated_gpu.host_syncs)
        return (counts[1] - counts[0]) / 4

    ours = syncs_per_step(lambda tokens: evaluated(model, generation_of(prompts, max_new_tokens=tokens, **options)))
    theirs = syncs_per_step(lambda tokens: plain_generations(model, prompts[:1], max_new_tokens=tokens))
    assert ours <= theirs + extra


@pytest.mark.parametrize(
    ("name", "config"),
    [("gpt_oss", {}), ("llama4_text", {"attention_chunk_size": 256}), ("deepseek_v3", DEEPSEEK)],
    ids=["sinks", "chunks", "values smaller than keys"],
)
def test_the_kernel_serves_unusual_attention(simulated_gpu, monkeypatch, name, config):
    """Every call is compared with the portable code, and one row crosses from its first chunk into its second."""
    errors, call = [], paged_attention.Kernel.__call__

    def compared(kernel, query, spec, step):
        output = call(kernel, query, spec, step)
        expected = step._attend_portably(query, len(step.cache.layers[spec.layer][0]), spec).float()
        errors.append(float((output - expected).norm() / expected.norm()))
        return output

    monkeypatch.setattr(paged_attention.Kernel, "__call__", compared)
    monkeypatch.setattr(decoder, "cuda_capture", lambda: None)
    model = on_gpu(name, **config)
    if name == "gpt_oss":
        for layer in model.model.layers:
            layer.self_attn.sinks.data.copy_(torch.tensor([-1.0, 2, 4, 6]))
    result = evaluated(model, generation_of(texts([254, 3, 530]), max_new_tokens=5, min_new_tokens=5))
    assert "packed decoding, paged kernel" in result.path
    assert len(errors) == 2 * 5
    assert max(errors) < 0.01


@pytest.mark.parametrize(
    ("name", "config", "reason"),
    [
        ("gemma2", {}, "the paged kernel has no soft cap"),
        ("llama4_text", {}, "the paged kernel needs attention chunks that are a multiple of 256 tokens"),
        ("deepseek_v3", {}, "the paged kernel takes no heads with keys of size 12 and values of 6"),
    ],
)
def test_attention_that_the_kernel_cannot_serve_says_why(simulated_gpu, caplog, name, config, reason):
    paged_attention._warn_of_obstacle.cache_clear()
    result = evaluated(on_gpu(name, **config), generation_of(texts([5, 9]), max_new_tokens=3))
    assert f"attention in plain PyTorch ({reason})" in result.path
    assert caplog.text.count(reason) == 1


def test_a_setting_that_needs_the_host_at_every_step_is_named(simulated_gpu):
    model = on_gpu()
    model.generation_config.suppress_tokens = [5]
    result = evaluated(model, generation_of(texts([5]), max_new_tokens=3))
    assert "no CUDA graphs (the host applies suppress_tokens at every step)" in result.path
