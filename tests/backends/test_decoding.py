"""The paged cache, the tree of prefixes, sampling, and the properties that a GPU needs of the decoding step."""

import gc
import inspect
import weakref

import numpy as np
import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.nn.attention import varlen
from torch.utils._pytree import tree_map_only

from genexp.backends import batching
from genexp.backends.packed import decoder
from genexp.backends.packed.decoder import Tuning
from genexp.backends.packed.kv_cache import PagedKVCache
from genexp.backends.packed.paged_attention import Decode, Kernel, PageTables
from genexp.backends.sampling import Sampler
from genexp.core.requests import Generate
from genexp.evaluation.prefix_partitions import PrefixPartitioner
from genexp.models import attention
from genexp.models.attention import AttentionSpec
from genexp.models.memory import is_out_of_memory
from genexp.models.tiny import tiny_tokenizer
from tests.support.graphs import Operators, Recorder
from tests.support.models import (
    causal_model,
    evaluated,
    generation_of,
    plain_generations,
    plain_nll,
    predictions,
    texts,
)

SUBJECTS = texts([70, 45, 90], seed=1)
PROMPTS = [SUBJECTS[index % 3] + question for index, question in enumerate(texts([3, 9, 1, 20, 5, 7, 2, 11, 4]))]
MODEL = causal_model("mistral", sliding_window=40)


def distinct(sequences):
    return len({sequence[:end] for sequence in sequences for end in range(1, len(sequence) + 1)})


def counting_tokens(model):
    counts = []
    return counts, model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: counts.append(ids[0].numel()))


def tuned(monkeypatch, **tuning):
    monkeypatch.setattr(decoder, "tuning_for", lambda *_: Tuning(**tuning))


@settings(max_examples=12)
@given(
    st.lists(
        st.lists(st.sampled_from(["a", "b" * 7, "cd" * 9]), min_size=1, max_size=4).map("".join), min_size=1, max_size=9
    ),
    st.integers(1, 5),
    st.sampled_from([8, 1024]),
)
def test_any_tree_of_prompts_gives_what_each_gives_alone(prompts, rows, tokens):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batching.Budget, "tokens", tokens)
        patch.setattr(batching.Budget, "cache_bytes", 40_000)
        generated = evaluated(MODEL, generation_of(prompts, max_new_tokens=3) | {"batch_size": rows})
        scored = evaluated(
            MODEL, {"type": "perplexity", "data": {"rows": [{"text": text} for text in prompts]}, "batch_size": rows}
        )
    assert predictions(generated) == plain_generations(MODEL, prompts, max_new_tokens=3)
    expected = [plain_nll(MODEL, [256, *tiny_tokenizer().encode(text)], len(text)) for text in prompts]
    assert [row["nll"] for row in scored.samples] == pytest.approx(expected, rel=1e-5)


def test_each_distinct_token_is_computed_about_once():
    counts, hook = counting_tokens(MODEL)
    with hook:
        evaluated(MODEL, generation_of(PROMPTS, max_new_tokens=1, do_sample=True, num_return_sequences=4))
        assert distinct(PROMPTS) <= sum(counts) <= 1.2 * distinct(PROMPTS)
        counts.clear()
        rows = [{"q": prompt, "choices": list("ABCD"), "label": 0} for prompt in PROMPTS]
        evaluated(MODEL, {"type": "multiple_choice", "data": {"rows": rows, "prompt": "q"}, "batch_size": 2})
        assert sum(counts) <= 1.2 * distinct([text + " " for text in PROMPTS])


def test_a_prefixs_rows_stay_on_one_rank_where_that_pays():
    def shards(prompts, world_size):
        return PrefixPartitioner(
            [[np.frombuffer(text.encode(), np.uint8)] for text in prompts], list(map(len, prompts))
        ).partition(world_size)

    assert sorted(shards(PROMPTS, 3)) == [[0, 3, 6], [1, 4, 7], [2, 5, 8]]
    assert list(map(len, shards([SUBJECTS[0] + text for text in texts([30] * 8)], 2))) == [4, 4]


@given(st.lists(st.lists(st.integers(0, 2), max_size=6), min_size=1, max_size=12), st.integers(1, 5))
def test_shards_and_fixed_batches_are_partitions(sequences, world_size):
    sharing = PrefixPartitioner(
        [[np.array(sequence)] if sequence else [] for sequence in sequences],
        [len(sequence) + 1 for sequence in sequences],
    )
    assert len(sharing.partition(world_size)) == world_size
    for parts in (sharing.partition(world_size), sharing.fixed_batches()):
        assert sorted(index for part in parts for index in part) == list(range(len(sequences)))


@pytest.mark.parametrize("along", ["keys", "steps"])
def test_samples_follow_the_distribution(along):
    logits = torch.full((700,), -torch.inf).index_put((torch.tensor([3, 4, 300, 699]),), torch.tensor([0, 1.0, 2, 0.5]))
    counting, fixed = torch.arange(8000), torch.full((8000,), 5)
    keys, written = (counting * 7919, fixed) if along == "keys" else (fixed, counting)
    drawn = Sampler(Generate(do_sample=True, temperature=2.0), 0).choose(logits.expand(8000, -1), keys, written)
    tokens, counts = drawn.unique(return_counts=True)
    assert tokens.tolist() == [3, 4, 300, 699]
    assert stats.chisquare(counts, 8000 * (logits[tokens].double() / 2).softmax(0)).pvalue > 0.01


@pytest.mark.parametrize("common", [0, 2])
def test_half_precision_attention_is_as_exact_as_sdpa(common):
    generator = torch.Generator().manual_seed(0)
    query, keys, values = (torch.randn(size, 4, 64, generator=generator).bfloat16() for size in (1, 64, 64))
    query, keys = query * 3, keys * 3 + 40  # Qwen's keys have a large bias
    cache, pages = PagedKVCache(4, 16), torch.arange(1, 5)[None]
    cache.write(0, torch.arange(16, 80), keys, values)
    tables = PageTables(
        pages, pages[:, common:], torch.tensor([16 * common]), pages[0, :common], 16 * torch.arange(common)[None]
    )
    step = Decode(torch.zeros(1), torch.tensor([63]), tables, cache, None)
    actual = step.attend(query, keys[-1:], values[-1:], AttentionSpec(0, 0.125))

    def sdpa(dtype):
        inputs = (states.to(dtype).transpose(0, 1)[None] for states in (query, keys, values))
        return torch.nn.functional.scaled_dot_product_attention(*inputs)[0].transpose(0, 1).double()

    exact = sdpa(torch.float64)
    assert (actual - exact).norm() <= 1.1 * (sdpa(torch.bfloat16) - exact).norm()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("gemma2", {"repetition_penalty": 1.3, "min_new_tokens": 2}),
        ("gpt2", {"do_sample": True, "top_p": 0.9}),
    ],
)
def test_the_step_can_be_replayed_as_a_graph(name, options, monkeypatch, caplog):
    model, config = (
        causal_model(name),
        generation_of(PROMPTS, max_new_tokens=20, stop="e", **options) | {"batch_size": 4},
    )
    eager, recorder = predictions(evaluated(model, config)), Recorder()
    tuned(monkeypatch, steps_per_sync=4, capture=recorder)
    assert predictions(evaluated(model, config)) == eager
    assert "CUDA graphs" not in caplog.text
    assert 1 <= recorder.captures <= 10
    assert recorder.replays > 3 * recorder.captures


@pytest.mark.parametrize("fault", ["raises", "differs"])
def test_a_bad_graph_is_dropped_with_a_warning(fault, monkeypatch, caplog):
    def capture(work):
        if fault == "raises":
            raise RuntimeError("operation not permitted when stream is capturing")
        return lambda: 2 * work()

    tuned(monkeypatch, steps_per_sync=4, capture=capture)
    assert predictions(evaluated(MODEL, generation_of(PROMPTS, max_new_tokens=6))) == plain_generations(
        MODEL, PROMPTS, max_new_tokens=6
    )
    assert caplog.text.count("Decoding goes on without CUDA graphs") == 1


def test_no_graph_outlives_its_evaluation(monkeypatch):
    made = []

    def capture(work):
        made.append(weakref.ref(replay := lambda: work()))
        return replay

    tuned(monkeypatch, capture=capture)
    gc.disable()
    try:
        evaluated(MODEL, generation_of(PROMPTS, max_new_tokens=3))
        assert made
        assert not any(reference() for reference in made)
    finally:
        gc.enable()


def varlen_attn_as_documented(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, **options):
    """torch's paged kernel runs only on CUDA. This follows its docstring, and insists on all that it asks for."""
    block_table, seqused_k, (left, right) = options["block_table"], options["seqused_k"], options["window_size"]
    assert {tensor.dtype for tensor in (cu_seq_q, cu_seq_k, seqused_k, block_table)} == {torch.int32}
    assert key.dim() == value.dim() == 4
    assert cu_seq_q.shape == cu_seq_k.shape == (len(block_table) + 1,)
    assert cu_seq_q[[0, -1]].tolist() == [0, len(query)]
    assert max_q == cu_seq_q.diff().max()
    assert seqused_k.max() <= max_k <= block_table.shape[1] * key.shape[1]
    assert (seqused_k <= cu_seq_k.diff()).all()
    assert options["num_splits"] == 1, "otherwise a row's result depends on its batch"
    assert (left, right) == (-1, -1) or right == 0

    outputs = []
    for row, (pages, used) in enumerate(zip(block_table, seqused_k, strict=True)):
        (own_query,) = query[cu_seq_q[row] : cu_seq_q[row + 1]]
        reach = slice(0 if left == -1 else max(0, used - 1 - left), used)
        keys, values = (pool[pages].flatten(0, 1)[reach].transpose(0, 1) for pool in (key, value))
        output = torch.nn.functional.scaled_dot_product_attention(
            own_query[:, None], keys, values, scale=options["scale"], enable_gqa=options["enable_gqa"]
        )
        outputs.append(output[:, 0])
    return torch.stack(outputs)


@pytest.mark.skipif(
    "block_table" not in inspect.signature(varlen.varlen_attn).parameters, reason="this torch has no paged kernel"
)
@pytest.mark.parametrize("is_faulty", [False, True])
@pytest.mark.parametrize("name", ["llama", "mistral"], ids=["full attention", "a window"])
def test_the_kernel_gets_what_its_documentation_asks_for_and_is_checked(name, is_faulty, monkeypatch, caplog):
    torchs_own, calls = varlen.varlen_attn, []

    def kernel(*arguments, **options):
        # On the meta device, torch's own function checks the arguments and works out the result's shape.
        meta_arguments, meta_options = tree_map_only(torch.Tensor, lambda real: real.to("meta"), (arguments, options))
        shape = torchs_own(*meta_arguments, **meta_options).shape
        output = varlen_attn_as_documented(*arguments, **options)
        assert output.shape == shape
        calls.append(shape)
        return 3 * output if is_faulty else output

    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    tuned(monkeypatch, page_size=32, kernel=Kernel())
    model = causal_model(name)
    result = evaluated(model, generation_of(PROMPTS, max_new_tokens=6))
    assert predictions(result) == plain_generations(model, PROMPTS, max_new_tokens=6)
    # A right kernel serves both layers at all six steps. A faulty one is dropped at its first result.
    assert len(calls) == (1 if is_faulty else 2 * 6)
    assert ("kernel is not used" in caplog.text) == is_faulty


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_lora_adds_no_operator_to_a_step_and_changes_no_weight(name):
    def per_step(model):
        counts = []
        for tokens in (2, 3):
            with Operators() as seen:
                evaluated(model, generation_of(PROMPTS[:1], max_new_tokens=tokens, min_new_tokens=3))
            counts.append(len(seen.calls))
        return counts[1] - counts[0]

    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=name == "gpt2")
    model = peft.get_peft_model(causal_model(name), config).eval()
    before = {key: weight.clone() for key, weight in model.state_dict().items()}
    assert per_step(model) == per_step(causal_model(name))
    assert predictions(evaluated(model, generation_of(PROMPTS, max_new_tokens=4))) == plain_generations(
        model, PROMPTS, max_new_tokens=4
    )
    assert all(torch.equal(weight, before[key]) for key, weight in model.state_dict().items())


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_what_counts_as_out_of_memory(message, expected):
    assert is_out_of_memory(RuntimeError(message)) == expected


@pytest.mark.parametrize("name", ["mistral", "gpt_oss"])
def test_masked_attention_in_parts_changes_no_answer(name, monkeypatch):
    monkeypatch.setattr(attention, "_MAX_SCORES", 500)
    model = causal_model(name)
    actual = predictions(evaluated(model, generation_of(PROMPTS, max_new_tokens=4)))
    assert actual == plain_generations(model, PROMPTS, max_new_tokens=4)
