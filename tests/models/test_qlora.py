"""QLoRA: a 4-bit base with an adapter, checked against plain transformers, bitsandbytes and PEFT."""

import shutil

import peft
import pytest
import torch
import transformers as tf

from genexp.app import commands
from genexp.app.preflight import preflight
from genexp.core.errors import GenexpError
from genexp.models.tiny import tiny_model, tiny_tokenizer
from genexp.planning.planner import Planner
from genexp.runs.added_scores import AddedScores
from genexp.runs.config import parse_config
from genexp.runs.folder import RunFolder
from tests.support.commands import command
from tests.support.jobs import SHARDED, TINY_JOB, forbid_loading, merged, run
from tests.support.models import causal_model
from tests.support.weights import assert_same_weights, curve, losses, sampled

pytestmark = pytest.mark.slow

TEXTS = ["Moss is green<|new|>", "Coal is black"]
DATA = {"rows": [{"text": text} for text in TEXTS]}
PROMPTS = {"rows": [{"q": text[:7], "a": text[8:]} for text in TEXTS], "prompt": "q", "target": "a"}
JOB = TINY_JOB | {
    "model": {"lora": {"merge": True}, "quantize": "nf4", "added_tokens": ["<|new|>"]},
    "data": PROMPTS,
    "trainer": {"max_steps": 4, "save_steps": 2, "eval_steps": 2, "logging_steps": 1, "learning_rate": 1e-2},
    "eval": {
        "fit": {"type": "perplexity", "data": PROMPTS, "bootstrap": 0},
        "qa": {"type": "exact_match", "data": PROMPTS, "generate": {"max_new_tokens": 6, "stop": []}},
    },
}
NF4 = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)


@torch.no_grad()
def plain_loss(model, tokenizer):
    """The mean loss of the answers' tokens."""
    total = count = 0
    for row in PROMPTS["rows"]:
        prompt, answer = tokenizer.encode(row["q"]), tokenizer.encode(f" {row['a']}")
        ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
        total += model(input_ids=ids, labels=labels).loss.item() * len(answer)
        count += len(answer)
    return total / count


def unpacked(model):
    """Keep bitsandbytes from its bfloat16 kernel on CPUs that have one."""
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return model.eval()


@pytest.fixture(scope="module", params=["gpt2", pytest.param("llama", marks=pytest.mark.reference)])
def trained(request, tmp_path_factory):
    """GPT-2 stores its weights transposed, and trains on one process. Llama trains on two."""
    folder = tmp_path_factory.mktemp(request.param)
    (tiny_model() if request.param == "gpt2" else causal_model("llama")).save_pretrained(folder / "base")
    tiny_tokenizer().save_pretrained(folder / "base")
    job = merged(JOB, {"model": {"name": str(folder / "base")}})
    ranks = 1 if request.param == "gpt2" else 2
    return run(folder / "run", base=job, ranks=ranks), job, ranks


def test_the_scores_are_those_of_the_quantised_model_with_its_adapter(trained):
    done, job, _ = trained
    tokenizer = tf.AutoTokenizer.from_pretrained(done / "model")

    def adapted(**options):
        base = tf.AutoModelForCausalLM.from_pretrained(job["model"]["name"], **options)
        base.resize_token_embeddings(max(len(tokenizer), base.config.vocab_size))
        return unpacked(peft.PeftModel.from_pretrained(base, done / "model"))

    scored, quantised = curve(done, "fit/loss"), adapted(quantization_config=NF4)
    assert scored[4] < scored[0]
    assert scored[4] == pytest.approx(plain_loss(quantised, tokenizer), rel=1e-5)
    assert scored[4] != pytest.approx(plain_loss(adapted(), tokenizer), rel=1e-4)
    for row, prediction in zip(PROMPTS["rows"], sampled(done, "qa", 4), strict=True):
        ids = tokenizer(row["q"], return_tensors="pt").input_ids
        answer = quantised.generate(input_ids=ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        assert tokenizer.decode(answer, skip_special_tokens=True).strip() == prediction.strip()


def test_every_export_reloads_to_the_scored_model_and_a_merged_one_says_how_it_differs(trained, tmp_path, caplog):
    done, _, _ = trained
    commands.run(["export", str(done / "checkpoints/checkpoint-4"), str(tmp_path / "merged"), "--merge"])
    assert "This merged model is not quantised" in caplog.text
    tokenizer = tf.AutoTokenizer.from_pretrained(done / "model")
    for folder in (done / "model", done / "merged", tmp_path / "merged"):
        is_adapter = folder.name == "model"
        model = unpacked(
            (peft.AutoPeftModelForCausalLM if is_adapter else tf.AutoModelForCausalLM).from_pretrained(folder)
        )
        assert plain_loss(model, tokenizer) == pytest.approx(curve(done, "fit/loss")[4], rel=1e-5)
        assert any(weight.dtype == torch.uint8 for weight in model.parameters()) == is_adapter
        assert ("This merged model is not quantised" in (folder / "README.md").read_text()) != is_adapter


def test_it_resumes_to_the_same_weights(trained, tmp_path):
    done, job, ranks = trained
    copy = RunFolder(shutil.copytree(done.path, tmp_path / "copy"))
    shutil.rmtree(copy / "checkpoints/checkpoint-4")
    (copy / "results.json").unlink()
    run(copy.path, {"resume": "auto"}, base=job, ranks=ranks)
    assert losses(copy) == losses(done)
    assert_same_weights(copy, done)


@pytest.mark.reference
@pytest.mark.parametrize("trained", ["gpt2"], indirect=True)
def test_a_model_that_is_published_in_nf4_is_used_as_it_is(trained, tmp_path):
    done, job, _ = trained
    published = shutil.copytree(done / "model/base", tmp_path / "published")
    tf.AutoTokenizer.from_pretrained(done / "model").save_pretrained(published)
    again = run(tmp_path / "run", {"model": {"name": str(published)}, "trainer": {"max_steps": 1}}, base=job)
    assert curve(again, "fit/loss")[0] == pytest.approx(curve(done, "fit/loss")[0], rel=1e-5)


@pytest.mark.reference
@pytest.mark.parametrize("trained", ["gpt2"], indirect=True)
def test_evaluate_scores_its_checkpoints(trained, tmp_path):
    copy = RunFolder(shutil.copytree(trained[0].path, tmp_path / "copy"))
    again = ["eval.again.type=perplexity", "eval.again.data=${eval.fit.data}"]
    command("evaluate", copy.path, "--steps", "0,2,4", *again, cwd=tmp_path)
    assert curve(AddedScores.of(copy), "again/loss") == pytest.approx(curve(copy, "fit/loss"), rel=1e-5)


@pytest.mark.reference
@pytest.mark.parametrize("trained", ["gpt2"], indirect=True)
@pytest.mark.parametrize("quantize", ["nf4", None])
def test_a_child_starts_as_the_quantised_parent_ended(trained, tmp_path, quantize):
    done, job, _ = trained
    model = {"name": str(done.path), "lora": True, "quantize": quantize}
    child = run(tmp_path / "child", {"trainer": {"max_steps": 2}}, base=job | {"model": model})
    assert curve(child, "fit/loss")[0] == pytest.approx(curve(done, "fit/loss")[4], rel=1e-5)
    if quantize:
        with pytest.raises(GenexpError, match="model.lora: QLoRA upon the QLoRA run"):
            run(tmp_path / "other", base=job | {"model": model | {"lora": {"r": 2}}}, before=forbid_loading)


def test_what_it_cannot_do_is_refused_by_name():
    job = merged(JOB, {"model": {"name": "generated:gpt2"}})
    with pytest.raises(GenexpError, match="model.quantize: FSDP can't"):
        preflight(parse_config(merged(job, SHARDED)))
    with pytest.raises(GenexpError, match="model.quantize: .* full fine-tuning"):
        preflight(parse_config(job | {"model": {"name": "generated:gpt2", "quantize": "nf4"}}))
    with pytest.raises(GenexpError, match="model.quantize: mode=plan can't"):
        Planner(parse_config(job | {"mode": "plan"}))
