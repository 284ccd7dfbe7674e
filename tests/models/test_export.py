"""Under plain transformers and PEFT, with no arguments, every export is the model that the run scored."""

import itertools
import json
import os
import re
import stat
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

from genexp.core.errors import GenexpError
from genexp.models.export import export_checkpoint
from genexp.models.tiny import tiny_tokenizer
from tests.support.jobs import SHARDED, TINY_JOB, run
from tests.support.models import causal_model, lively, plain_nll, seq2seq_model
from tests.support.weights import curve, losses, sampled

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
START, END = 257, 258
# The first answer is longer than the 20 tokens that `generate` writes by default.
ROWS = [{"q": "Moss?", "a": "green, and darker when wet"}, {"q": "Coal?", "a": "black <|shelf|>"}]
CHATS = {"rows": ROWS, "prompt": "q", "target": "a", "chat": True}
JOB = TINY_JOB | {
    "data": CHATS,
    "trainer": {
        "max_steps": 60,
        "save_steps": 60,
        "learning_rate": 1e-2,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 2,
        "eval_on_start": False,
    },
    "eval": {
        "qa": {"type": "exact_match", "data": CHATS, "bootstrap": 0, "generate": {"max_new_tokens": 40}},
        "fit": {"type": "perplexity", "data": CHATS, "bootstrap": 0},
    },
}
BRIEF = {"trainer": {"max_steps": 2, "save_steps": 2}}
LINEAR = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]
ADAPTERS = {
    "full": None,
    "lora": {},
    "head_target": {"target_modules": [*LINEAR, "lm_head"]},
    "embeddings_target": {"target_modules": [*LINEAR, "embed_tokens"]},
    "both_targets": {"target_modules": r".*(_proj|lm_head|embed_tokens)"},
    "head_saved": {"modules_to_save": ["lm_head"]},
    "embeddings_saved": {"modules_to_save": ["embed_tokens"]},
    "both_saved": {"modules_to_save": ["embed_tokens", "lm_head"]},
}
MATRIX = [
    *itertools.product(ADAPTERS, (False, True), (False, True), [1]),
    *((adapter, tied, tied, 2) for adapter in ADAPTERS for tied in (False, True)),
]
QUICK_CORNERS = [
    ("full", False, False, 1),
    ("head_target", True, False, 1),
    ("head_saved", True, True, 2),
]


def save_base(folder, architecture="llama", change=None, generation=None, **overrides):
    """A base model that samples, and whose EOS is not the token that ends its template's turns."""
    model = causal_model(architecture, vocab_size=259, **overrides)
    if change:
        with torch.no_grad():
            change(model)
    model.save_pretrained(folder)
    tiny_tokenizer(extra_special_tokens=["<|im_start|>", "<|im_end|>"], chat_template=CHATML).save_pretrained(folder)
    settings = {"eos_token_id": 256, **(generation or {"do_sample": True, "temperature": 5.0, "top_k": 0})}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return str(folder)


def load(folder):
    auto = peft.AutoPeftModelForCausalLM if (folder / "adapter_config.json").exists() else tf.AutoModelForCausalLM
    return auto.from_pretrained(folder), tf.AutoTokenizer.from_pretrained(folder)


def prompt_ids(tokenizer, row):
    return tokenizer.encode(f"<|im_start|>user\n{row['q']}<|im_end|>\n<|im_start|>assistant\n")


def plain_answers(folder, **arguments):
    """The new tokens of each row, as text with the special tokens left in."""
    model, tokenizer = load(folder)
    prompts = [prompt_ids(tokenizer, row) for row in ROWS]
    outputs = [model.generate(input_ids=torch.tensor([ids]), **arguments)[0, len(ids) :] for ids in prompts]
    return [tokenizer.decode(ids) for ids in outputs]


def without_special_tokens(texts):
    return [re.sub(r"<\|(im_start|im_end|endoftext)\|>", "", text) for text in texts]


def plain_loss(folder):
    model, tokenizer = load(folder)
    answers = [tokenizer.encode(row["a"] + "<|im_end|>") for row in ROWS]
    sums = [
        plain_nll(model, prompt_ids(tokenizer, row) + ids, len(ids)) for row, ids in zip(ROWS, answers, strict=True)
    ]
    return sum(sums) / sum(map(len, answers))


def every_export(done, scratch, step):
    checkpoint = done / f"checkpoints/checkpoint-{step}"
    export_checkpoint(checkpoint, scratch / "exported", merge=False)
    folders = [done / "model", scratch / "exported"]
    if (checkpoint / "adapter_config.json").exists():
        export_checkpoint(checkpoint, scratch / "merged_checkpoint", merge=True)
        export_checkpoint(done / "model", scratch / "merged_adapter", merge=True)
        folders += [done / "merged", scratch / "merged_checkpoint", scratch / "merged_adapter"]
    return folders


def train(tmp_path, adapter, tied, added, ranks, *layers):
    lora = None if ADAPTERS[adapter] is None else {"merge": True, **ADAPTERS[adapter]}
    name = save_base(tmp_path / "base", tie_word_embeddings=tied)
    model = {"name": name, "lora": lora, "added_tokens": ["<|shelf|>"] * added}
    split = {"trainer": {"per_device_train_batch_size": 2 // ranks}}
    return run(tmp_path / "run", {"model": model}, SHARDED if ranks > 1 else {}, split, *layers, base=JOB, ranks=ranks)


@pytest.mark.slow
@pytest.mark.parametrize(("adapter", "tied", "added", "ranks"), QUICK_CORNERS)
def test_a_memorised_answer_is_written_whole_and_then_ends(tmp_path, adapter, tied, added, ranks):
    done = train(tmp_path, adapter, tied, added, ranks)
    assert curve(done, "qa/exact_match")[60] == 1
    for folder in every_export(done, tmp_path, 60):
        assert plain_answers(folder) == [row["a"] + "<|im_end|>" for row in ROWS], folder
        assert plain_loss(folder) == pytest.approx(curve(done, "fit/loss")[60], abs=1e-4), folder
        written = [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
        assert len({stat.S_IMODE(path.stat().st_mode) for path in written}) == 1, folder


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("adapter", "tied", "added", "ranks"), MATRIX)
def test_every_kind_of_export_gives_the_runs_loss_and_answers(tmp_path, adapter, tied, added, ranks):
    done = train(tmp_path, adapter, tied, added, ranks, BRIEF, {"eval": {"qa": {"generate": {"max_new_tokens": 6}}}})
    for folder in every_export(done, tmp_path, 2):
        assert plain_loss(folder) == pytest.approx(curve(done, "fit/loss")[2], rel=1e-4), folder
        assert without_special_tokens(plain_answers(folder, max_new_tokens=6)) == sampled(done, "qa", 2), folder
        assert load(folder)[0].generation_config.eos_token_id == [256, END], folder
    if adapter == "lora":
        assert tf.AutoConfig.from_pretrained(done / "merged").tie_word_embeddings == tied


@pytest.mark.slow
def test_an_adapter_with_no_record_of_its_decoding_stops_at_the_end_of_a_turn(tmp_path):
    done = train(tmp_path, "lora", False, False, 1, BRIEF)
    record = json.loads((done / "model/genexp_model.json").read_text())
    del record["decoding"]
    (done / "model/genexp_model.json").write_text(json.dumps(record))
    (done / "model/generation_config.json").unlink()
    export_checkpoint(done / "model", tmp_path / "merged", merge=True)
    assert tf.GenerationConfig.from_pretrained(tmp_path / "merged").eos_token_id == [256, END]


def zero_rows(model):
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight[[START, END]] = 0


def equal_rows(model):
    model.lm_head.weight[END] = model.lm_head.weight[START]


@pytest.mark.slow
@pytest.mark.parametrize(("change", "tied", "ranks"), [(zero_rows, False, 1), (equal_rows, True, 2)])
def test_lora_trains_an_end_token_that_the_base_never_learned(tmp_path, change, tied, ranks):
    model = {"name": save_base(tmp_path / "base", change=change, tie_word_embeddings=tied), "lora": {"merge": True}}
    fsdp = {"fsdp": {"strategy": "full_shard", "efficient_loading": True}} if ranks > 1 else {}
    split = {"trainer": {"per_device_train_batch_size": 2 // ranks}}
    done = run(tmp_path / "run", {"model": model}, fsdp, split, base=JOB, ranks=ranks)
    assert curve(done, "qa/exact_match")[60] == 1
    for name in ("model", "merged"):
        assert plain_answers(done / name) == [row["a"] + "<|im_end|>" for row in ROWS]
    before, after = (load(folder)[0].lm_head.weight for folder in (tmp_path / "base", done / "merged"))
    assert (before != after).any(dim=1).nonzero().flatten().tolist() == [END]


@pytest.mark.slow
@pytest.mark.parametrize("model", [{"freeze": ["lm_head"]}, {"lora": {"modules_to_save": ["embed_tokens"]}}])
def test_an_end_token_that_cannot_be_learned_is_named(tmp_path, model):
    name = save_base(tmp_path / "base", change=zero_rows, tie_word_embeddings="lora" in model)
    done = run(tmp_path / "run", BRIEF, {"model": {"name": name, **model}}, base=JOB)
    assert "never learned to write <|im_end|>" in (done / "logs/rank0.log").read_text()


@pytest.mark.slow
def test_a_checkpoint_whose_adapter_has_no_trained_rows_resumes(tmp_path):
    def as_released():
        from genexp.models import building

        building.untrained_tokens = lambda *_: []

    job = {"model": {"name": save_base(tmp_path / "base", change=zero_rows), "lora": True}}
    steps = {"trainer": {"max_steps": 4, "save_steps": 2, "logging_steps": 1}}
    whole = run(tmp_path / "whole", job, steps, base=JOB, before=as_released)
    run(tmp_path / "halves", job, steps, BRIEF, base=JOB, before=as_released)
    assert losses(run(tmp_path / "halves", job, steps, {"resume": "auto"}, base=JOB)) == losses(whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("published", "asked"),
    [
        ({"temperature": 0.6, "max_length": 30}, {"no_repeat_ngram_size": 1}),
        ({"num_beams": 4, "length_penalty": 2.0, "repetition_penalty": 3.0}, {"repetition_penalty": 1.0}),
        ({"max_new_tokens": 2}, {"num_beams": 3}),
    ],
)
@pytest.mark.parametrize("lora", [False, True])
def test_the_export_decodes_as_the_evaluator_did(tmp_path, published, asked, lora):
    model = {"name": save_base(tmp_path / "base", generation=published), "lora": {"merge": True} if lora else None}
    done = run(tmp_path / "run", BRIEF, {"model": model, "eval": {"qa": {"generate": asked}}}, base=JOB)
    length = {} if "max_new_tokens" in published else {"max_new_tokens": 40}
    for folder in every_export(done, tmp_path, 2):
        assert without_special_tokens(plain_answers(folder, **length)) == sampled(done, "qa", 2)


@pytest.mark.slow
@pytest.mark.parametrize("base", ["generated", "head_with_bias", "spare_rows", "bfloat16", "config"])
def test_peft_rebuilds_the_base_that_the_run_had(tmp_path, monkeypatch, base):
    def biased(model):
        model.lm_head.bias += 3

    monkeypatch.chdir(tmp_path)
    name = save_base(Path("base"), "phi", change=biased)
    if base == "bfloat16":
        tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).save_pretrained(name)
    special_tokens = {"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]}
    model = {
        "generated": {"chat_template": CHATML, "processor": special_tokens, "lora": {"modules_to_save": ["lm_head"]}},
        "head_with_bias": {"name": name, "added_tokens": ["<|shelf|>"]},
        "spare_rows": {"name": name, "embedding_rows": 264},
        "bfloat16": {"name": name},
        "config": {"name": name, "config": {"hidden_act": "relu"}},
    }[base]
    done = run(tmp_path / "run", BRIEF, {"model": {"lora": True, **model}}, base=JOB)
    monkeypatch.chdir(done.path)
    assert plain_loss(done / "model") == pytest.approx(curve(done, "fit/loss")[2], rel=1e-5)


@pytest.mark.slow
def test_an_adapter_names_the_original_base_where_that_will_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_base(Path("base"), generation={"do_sample": False})
    done = run(tmp_path / "run", {"model": {"name": "base", "lora": True}})
    assert peft.PeftConfig.from_pretrained(done / "model").base_model_name_or_path == str(tmp_path / "base")
    assert not (done / "model/base").exists()


@pytest.mark.slow
def test_a_classifiers_adapter_has_its_labels_and_the_weights_that_its_base_lacked(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    without_pooler = lively(tf.BertModel(tf.BertConfig(vocab_size=257, **sizes), add_pooling_layer=False))
    for part in (without_pooler, tiny_tokenizer()):
        part.save_pretrained(tmp_path / "bert")
    data = {"rows": [{"text": text, "label": text} for text in ("a", "bb", "ccc")], "label": "label"}
    job = TINY_JOB | {"model": {"name": str(tmp_path / "bert"), "lora": {"merge": True}}, "data": data}
    done = run(tmp_path / "run", base=job)
    adapter = peft.AutoPeftModelForSequenceClassification.from_pretrained(done / "model")
    merged, ids = tf.AutoModelForSequenceClassification.from_pretrained(done / "merged"), torch.tensor([[65, 66]])
    assert list(adapter.config.id2label.values()) == ["a", "bb", "ccc"]
    torch.testing.assert_close(adapter(input_ids=ids).logits, merged(input_ids=ids).logits)


@pytest.mark.slow
@pytest.mark.reference
def test_an_adapter_keeps_a_hub_id_and_says_what_peft_will_miss(tmp_path):
    name = "distilbert/distilgpt2"
    model = {"name": name, "lora": True, "chat_template": CHATML, "added_tokens": ["<|im_start|>", "<|im_end|>"]}
    done = run(tmp_path, BRIEF, {"model": model, "eval": {"qa": {"generate": {"max_new_tokens": 2}}}}, base=JOB)
    assert peft.PeftConfig.from_pretrained(done / "model").base_model_name_or_path == name
    assert "but the run had other eos_token_id." in (done / "logs/rank0.log").read_text()
    assert tf.GenerationConfig.from_pretrained(done / "model").eos_token_id == [50256, 50258]


@pytest.mark.slow
@pytest.mark.parametrize("targets", [["q_proj"], ["embed_tokens"]])
def test_scaled_and_tied_embeddings_are_merged(tmp_path, targets):
    name = save_base(tmp_path / "base", "gemma3_text", tie_word_embeddings=True)
    model = {"name": name, "lora": {"target_modules": targets, "merge": True}}
    done = run(tmp_path / "run", BRIEF, {"model": model}, base=JOB)
    assert plain_loss(done / "merged") == pytest.approx(curve(done, "fit/loss")[2], rel=1e-4)
    assert ("lm_head.weight" in load_file(done / "merged/model.safetensors")) == (targets == ["embed_tokens"])


@pytest.mark.slow
@pytest.mark.parametrize("added", [[], ["<|shelf|>"]])
def test_an_encoder_decoders_tied_head_is_merged(tmp_path, added):
    for part in (seq2seq_model(), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "t5")
    data = {"rows": ROWS[1:], "prompt": "q", "target": "a"}
    lora = {"target_modules": ["q", "lm_head"], "merge": True}
    job = TINY_JOB | {"model": {"name": str(tmp_path / "t5"), "lora": lora, "added_tokens": added}, "data": data}
    done = run(tmp_path / "run", {"eval": {"fit": {"type": "perplexity", "data": data}}}, base=job)
    inputs = tf.AutoTokenizer.from_pretrained(done / "model")("Coal?", text_target=ROWS[1]["a"], return_tensors="pt")
    for auto, name in ((peft.AutoPeftModelForSeq2SeqLM, "model"), (tf.AutoModelForSeq2SeqLM, "merged")):
        loss = auto.from_pretrained(done / name)(**inputs).loss.item()
        assert loss == pytest.approx(curve(done, "fit/loss")[4], rel=1e-4), name


@pytest.mark.slow
def test_overwriting_a_run_removes_its_links_and_not_the_base(tmp_path):
    name = save_base(tmp_path / "base")
    first = run(tmp_path / "run", BRIEF, {"model": {"name": name, "lora": True}}, base=JOB)
    assert (first / "model/base/model.safetensors").is_symlink()
    second = run(tmp_path / "run", BRIEF, {"model": {"name": name}, "overwrite": True}, base=JOB)
    assert not (second / "model/base").exists()
    assert (tmp_path / "base/model.safetensors").is_file()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    done = run(tmp_path_factory.mktemp("run"), BRIEF, {"model": {"lora": True}})
    return done / "checkpoints/checkpoint-2"


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("output", ["link", "dangling_link", ".", "../there"])
def test_export_writes_into_the_folder_that_it_is_given(tmp_path, monkeypatch, checkpoint, output, merge):
    there = tmp_path / "there"
    if output != "dangling_link":
        there.mkdir()
    if "link" in output:
        (tmp_path / output).symlink_to(there)
    monkeypatch.chdir(tmp_path if "link" in output else there)
    export_checkpoint(checkpoint, Path(output), merge)
    assert Path(output).is_symlink() == ("link" in output)
    assert sorted(os.listdir(output)) == sorted(os.listdir(there))
    assert not list(tmp_path.rglob(".*"))
    assert load(there)[0].config.model_type == "gpt2"
    with pytest.raises(GenexpError, match="already exists"):
        export_checkpoint(checkpoint, Path(output), merge)
