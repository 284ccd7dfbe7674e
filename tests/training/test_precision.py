"""Half precision: one arithmetic on every route, and answers that don't depend on the number of ranks."""

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from genexp.core.errors import GenexpError
from genexp.models import export, gathering
from genexp.models.tiny import tiny_tokenizer
from genexp.runs.config import parse_config
from genexp.training import precision
from tests.support.jobs import SHARDED, TINY_JOB, run
from tests.support.models import causal_model, generation_of, plain_generations, sharded, texts
from tests.support.ranks import on_ranks
from tests.support.weights import losses, sampled

PROMPTS = texts([3, 30, 8, 12, 5, 21, 9, 17, 4, 26, 11, 6] * 2)
EVALUATORS = {
    "g": generation_of(PROMPTS, max_new_tokens=12),
    "p": {"type": "perplexity", "data": {"rows": [{"text": each} for each in PROMPTS]}},
}


def saved(folder, model):
    for each in (model, tiny_tokenizer()):
        each.save_pretrained(folder)
    return str(folder)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_reproducible_bf16_is_bit_for_bit_the_same_on_every_route(tmp_path, lora):
    name = saved(tmp_path / "base", causal_model("qwen2"))
    if lora:
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
        name = saved(
            tmp_path / "adapter", peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), config)
        )
    job = {"mode": "eval", "precision": "bf16", "reproducible": True, "model": {"name": name}, "eval": EVALUATORS}
    streamed = {"fsdp": {"strategy": "full_shard", "eval_weights": "sharded"}}
    runs = [run(tmp_path / str(size), job, layer, ranks=size) for size, layer in ((1, {}), (2, SHARDED), (3, streamed))]
    for instance in EVALUATORS:
        assert runs[0].samples(instance, 0) == runs[1].samples(instance, 0) == runs[2].samples(instance, 0)
    if not lora:
        served = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.bfloat16, attn_implementation="sdpa"
        )
        pairs = zip(sampled(runs[0], "g", 0), plain_generations(served, PROMPTS, max_new_tokens=12), strict=True)
        assert sum(ours == theirs for ours, theirs in pairs) >= 0.8 * len(PROMPTS)


@pytest.mark.parametrize(
    "values",
    [
        {"precision": "fp32", "trainer": {"bf16": True}},
        {"precision": "auto", "trainer": {"fp16": True}},
        {"precision": "bf16", "trainer": {"bf16": False}},
    ],
)
def test_a_clash_with_the_trainers_keys_is_an_error(values):
    with pytest.raises(GenexpError, match="precision: is .*, and trainer"):
        parse_config(TINY_JOB | values)


def test_the_advice(caplog, monkeypatch):
    gpu = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    auto = parse_config(TINY_JOB | {"precision": "auto", "model": {"dtype": "bfloat16"}})
    assert [precision.half_precision(auto, each) for each in (gpu, torch.device("cpu"))] == [torch.bfloat16, None]
    precision.advise(auto, gpu)
    assert not caplog.text
    for model in ({}, {"dtype": "bfloat16"}):
        precision.advise(parse_config(TINY_JOB | {"model": model}), gpu)
    assert ["precision=auto" in caplog.messages[0], "AdamW" in caplog.messages[1]] == [True, True]


def test_auto_counts_the_bytes_that_it_would_gather():
    def choices():
        model = sharded(causal_model("llama"))
        gathering.free_bytes = lambda _: 6 * model.num_parameters()
        held = []
        for dtype in (None, torch.bfloat16):
            with gathering.hold_weights(model, "auto", dtype) as how:
                held.append(how)
        return held

    assert on_ranks(1, choices, grouped=True) == [["sharded", "gathered"]]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tied"), [("gemma2", True), ("qwen3_moe", False)])
def test_loading_and_exporting_layer_by_layer_change_nothing(tmp_path, name, tied):
    model = {"name": saved(tmp_path / "base", causal_model(name, tie_word_embeddings=tied).bfloat16())}
    one = run(tmp_path / "one", {"model": model})
    halves = {"model": model | {"export_dtype": "bfloat16"}, "trainer": {"per_device_train_batch_size": 2}}
    two = run(tmp_path / "two", halves, SHARDED, ranks=2, before=lambda: setattr(export, "_LARGEST_SINGLE_FILE", 0))
    assert losses(two) == pytest.approx(losses(one), rel=1e-5)
    assert len(list((two / "model").glob("model-*.safetensors"))) > 2
    whole = transformers.AutoModelForCausalLM.from_pretrained(one / "model").state_dict()
    parts, report = transformers.AutoModelForCausalLM.from_pretrained(two / "model", output_loading_info=True)
    assert (parts.dtype, any(report.values())) == (torch.bfloat16, False)
    for key, weight in parts.state_dict().items():
        torch.testing.assert_close(weight.float(), whole[key], atol=2e-3, rtol=1e-2)


class ProductTypes(TorchDispatchMode):
    """Records the type of every grouped matrix product."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "grouped_mm" in operator.name():
            self.seen.add(args[1].dtype)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3", "glm4_moe"])
def test_unsharded_experts_compute_in_bf16_and_learn_in_float32(name):
    model, ids = causal_model(name).train(), torch.arange(1, 40)[None]
    model.set_experts_implementation("grouped_mm")
    weights = [weight for weight in model.parameters() if weight.dim() == 3]

    def step():
        with ProductTypes() as products:
            with torch.autocast("cpu"):
                loss = model(ids, labels=ids).loss
            gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights)])
        return products.seen, gradient

    with precision.autocasting_experts(model):
        types, gradient = step()
    types_afterwards, expected = step()
    assert (types, types_afterwards, gradient.dtype) == ({torch.bfloat16}, {torch.float32}, torch.float32)
    assert torch.cosine_similarity(gradient, expected, dim=0) > 0.98


@pytest.mark.slow
def test_a_bf16_run_without_fsdp_has_no_float32_experts(tmp_path):
    def refuse_float32():
        grouped_mm = torch.nn.functional.grouped_mm

        def checked(rows, weights, **options):
            assert weights.dtype == torch.bfloat16
            (tmp_path / "called").touch()
            return grouped_mm(rows, weights, **options)

        torch.nn.functional.grouped_mm = checked

    job = {"model": {"name": saved(tmp_path / "base", causal_model("qwen3_moe"))}, "precision": "bf16"}
    run(tmp_path / "run", job, {"trainer": {"max_steps": 1}}, before=refuse_float32)
    assert (tmp_path / "called").exists()
