"""A run that starts from another run's folder."""

import json
import shutil

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from genexp.app.preflight import preflight
from genexp.core.errors import GenexpError
from genexp.models.blueprint import open_model
from genexp.models.options import ModelSettings
from genexp.runs.config import parse_config
from genexp.runs.folder import RunFolder
from genexp.runs.resume import saved_config
from tests.support.commands import command
from tests.support.docs import commands_in
from tests.support.jobs import ROOT, SHARDED, TINY_JOB, forbid_loading, merged, run
from tests.support.weights import curve, sampled

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
QUESTIONS = {"Moss?": "green", "Coal?": "black", "Snow?": "white", "Sky?": "blue"}
FIELDS = {"prompt": "q", "target": "a", "chat": True}
DEV = {"rows": [{"q": question, "a": answer} for question, answer in QUESTIONS.items()], **FIELDS}
STAGE = merged(
    {key: value for key, value in TINY_JOB.items() if key != "data"},
    {
        "trainer": {"max_steps": 4, "save_steps": 4, "learning_rate": 1e-2},
        "eval": {
            "fit": {"type": "perplexity", "data": DEV, "bootstrap": 0},
            "qa": {"type": "exact_match", "data": DEV, "generate": {"max_new_tokens": 8}},
        },
    },
)
IDS = torch.arange(240, 260)[None]


def stage(folder, model, question, *layers, **options):
    """Train on one of the questions, from a file that is gone afterwards."""
    data = folder.with_suffix(".jsonl")
    data.write_text(json.dumps({"q": question, "a": QUESTIONS[question]}))
    try:
        return run(folder, {"model": model, "data": {"path": str(data), **FIELDS}}, *layers, base=STAGE, **options)
    finally:
        data.unlink()


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """An adapter with added tokens and its own template, an adapter upon that, and then a sharded full fine-tune."""
    folder = tmp_path_factory.mktemp("family")
    tokens = ["<|user|>", "<|assistant|>", "<|end|>"]
    first = stage(folder / "first", {"lora": True, "added_tokens": tokens, "chat_template": TEMPLATE}, "Moss?")
    second = stage(folder / "before-the-move", {"name": str(first.path), "lora": {"r": 2}}, "Coal?")
    plain_second = logits(peft.AutoPeftModelForCausalLM.from_pretrained(second / "model"))
    second = RunFolder(second.path.rename(folder / "second"))
    third = stage(folder / "third", {"name": str(second.path)}, "Snow?", SHARDED, ranks=2)
    return first, second, third, plain_second


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS).logits


def test_each_child_starts_as_its_parent_ended(family):
    first, second, third, _ = family
    for parent, child in ((first, second), (second, third)):
        assert child.results()["provenance"]["parent"] == str(parent.path)
        assert curve(child, "fit/loss")[0] == pytest.approx(curve(parent, "fit/loss")[4], rel=1e-5)
        assert curve(child, "fit/loss")[4] != pytest.approx(curve(child, "fit/loss")[0], rel=1e-3)
        assert sampled(child, "qa", 0) == sampled(parent, "qa", 4)
    assert first.results()["provenance"]["parent"] is None


def test_the_childs_adapter_is_fresh_and_leaves_the_parent_when_it_is_off(family):
    first, second, third, plain_second = family
    base = tf.AutoModelForCausalLM.from_pretrained(second / "merged_parent")
    child = peft.PeftModel.from_pretrained(base, second / "model")
    assert child.peft_config["default"].r == 2
    with child.disable_adapter():
        torch.testing.assert_close(
            logits(child), logits(peft.AutoPeftModelForCausalLM.from_pretrained(first / "model"))
        )
    torch.testing.assert_close(logits(tf.AutoModelForCausalLM.from_pretrained(third / "merged_parent")), plain_second)
    assert tf.AutoTokenizer.from_pretrained(third / "model").chat_template == TEMPLATE


def test_the_overlap_check_covers_all_ancestors_whose_data_files_are_gone(family):
    seen = [[bool(row.get("seen_in_training")) for row in member.samples("qa", 0)] for member in family[:3]]
    assert seen == [[True, False, False, False], [True, True, False, False], [True, True, True, False]]
    assert "2 of its rows were trained on in an earlier stage" in (family[2] / "logs/rank0.log").read_text()


def test_evaluating_a_run_scores_its_adapter_as_it_is(family, tmp_path):
    _, second, _, _ = family
    scored = run(tmp_path, {"mode": "eval", "model": {"name": str(second.path)}}, base=STAGE)
    assert curve(scored, "fit/loss")[0] == pytest.approx(curve(second, "fit/loss")[4], rel=1e-5)
    assert curve(scored, "qa/seen_in_training") == {0: 2}
    assert not (scored / "merged_parent").exists()


@pytest.mark.reference
def test_evaluate_adds_scores_to_a_child_without_its_training_data(family, tmp_path):
    _, second, _, _ = family
    copy = RunFolder(shutil.copytree(second.path, tmp_path / "copy"))
    again = ["+eval.again.type=perplexity", "+eval.again.data=${eval.fit.data}"]
    command("evaluate", copy.path, "--steps", "0,4", *again, cwd=tmp_path)
    added = RunFolder(copy / "evaluated_later")
    assert curve(added, "again/loss") == pytest.approx(curve(second, "fit/loss"), rel=1e-5)
    assert curve(added, "again/seen_in_training") == {0: 2, 4: 2}


@pytest.mark.reference
def test_a_child_generates_as_its_parent_was_scored_and_not_as_it_was_exported(tmp_path):
    penalised = {"type": "exact_match", "data": DEV, "generate": {"max_new_tokens": 8, "repetition_penalty": 9}}
    more = {"eval": {"penalised": penalised}, "select": "penalised/token_f1"}
    parent = stage(tmp_path / "parent", {}, "Moss?", more)
    child = run(tmp_path / "child", {"mode": "eval", "model": {"name": str(parent.path)}}, base=STAGE)
    step = parent.results()["best"]["step"]
    assert sampled(child, "qa", 0) == sampled(parent, "qa", step) != sampled(parent, "penalised", step)


@pytest.mark.reference
def test_a_child_has_its_parents_own_model_class(tmp_path):
    own = {"_target_": "tests.support.own_parts.Tempered", "temperature": 3, "lora": True}
    parent = stage(tmp_path / "parent", own, "Moss?")
    child = stage(tmp_path / "child", {"name": str(parent.path)}, "Coal?", {"trainer": {"max_steps": 1}})
    assert curve(child, "fit/loss")[0] == pytest.approx(curve(parent, "fit/loss")[4], rel=1e-5)
    blind = {"name": str(parent.path), "_target_": "genexp.models.tiny.tiny_model"}
    with pytest.raises(GenexpError, match="model._target_: .* takes no `name`"):
        stage(tmp_path / "blind", blind, "Coal?", before=forbid_loading)


def test_a_released_run_is_a_parent_and_a_change_to_it_is_noticed(tmp_path):
    parent = RunFolder(shutil.copytree(ROOT / "tests/stored_runs/version-1", tmp_path / "parent"))
    released = parent.config()
    trained_on = {"type": "perplexity", "data": released["data"] | {"limit": 2}, "bootstrap": 0}
    job = released | {
        "model": {"name": str(parent.path), "lora": True},
        "data": released["data"] | {"split": "test"},
        "eval": {"heldout": released["eval"]["heldout"], "old": trained_on},
        "fsdp": {},
    }
    child = run(tmp_path / "child", base=job)
    assert curve(child, "heldout/perplexity")[0] == pytest.approx(parent.results()["best"]["value"], rel=1e-5)
    assert curve(child, "old/seen_in_training")[0] == 2
    assert not child.manifest()["overlap_gaps"]

    weights = load_file(parent / "model/model.safetensors")
    save_file({name: tensor * 2 for name, tensor in weights.items()}, parent / "model/model.safetensors")
    with pytest.raises(GenexpError, match="model.name: the model of .*parent has changed since .*child started"):
        run(child.path, {"resume": "auto", "trainer": {"max_steps": 6}}, base=job, before=forbid_loading)
    with pytest.raises(GenexpError, match="parent has changed since"):  # The child's adapter lies on those weights.
        preflight(parse_config(job | {"model": {"name": str(child.path)}}))


def test_a_parents_adapter_is_not_merged_for_data_that_is_refused(family, tmp_path):
    data = {"rows": [{"question": "Sky?"}]}
    with pytest.raises(GenexpError, match="data: a causal model trains on"):
        run(tmp_path, {"model": {"name": str(family[0].path)}, "data": data}, base=STAGE)
    assert not (tmp_path / "merged_parent").exists()


@pytest.mark.parametrize("weights", ["", "model"])
def test_a_run_resumes_after_its_parent_has_moved(family, tmp_path, weights):
    parent = shutil.copytree(family[2 if weights else 0].path, tmp_path / "old/parent")  # A whole model, or an adapter.
    job = STAGE | {"model": {"name": str(parent / weights), "lora": True}, "data": DEV}
    run(tmp_path / "old/child", {"trainer": {"max_steps": 1, "save_steps": 1}}, base=job)
    child = RunFolder((tmp_path / "old").rename(tmp_path / "new") / "child")
    assert saved_config(child)["model"]["name"] == str(tmp_path / "new/parent" / weights)
    checkpoint = open_model(ModelSettings(name=str(child / "checkpoints/checkpoint-1")))
    assert checkpoint.settings.name == str(tmp_path / "new/parent/model" if weights else child / "merged_parent")

    alone = (tmp_path / "new/parent").rename(tmp_path / "alone")
    further = child.config() | {"resume": "auto"}
    with pytest.raises(GenexpError, match="changed config: model.name"):
        run(child.path, {"model": {"name": str(family[1].path / weights)}}, base=further)
    run(child.path, {"model": {"name": str(alone / weights)}, "trainer": {"max_steps": 2}}, base=further)
    assert child.results()["step"] == 2


def test_an_ancestor_whose_data_cannot_be_read_is_named(tmp_path):
    parent = RunFolder(shutil.copytree(ROOT / "tests/stored_runs/version-1", tmp_path / "parent"))
    released = parent.config()
    parent.write_config(released | {"data": released["data"] | {"path": "gone.jsonl"}})
    job = released | {"mode": "eval", "select": None, "model": {"name": str(parent.path)}, "fsdp": {}}
    child = run(tmp_path / "child", base=job)
    (gap,) = child.manifest()["overlap_gaps"]
    assert str(parent.path) in gap
    assert "gone.jsonl" in gap
    assert gap in (child / "logs/rank0.log").read_text()
    assert "The overlap check leaves out" in (child / "report.html").read_text()


@pytest.mark.reference
def test_the_documented_stages_run_and_can_be_moved_together(tmp_path):
    brief = ["launch.device=cpu", "wandb.mode=disabled", "trainer.max_steps=2", "fsdp=none", "launch.nproc=1"]
    *trainings, report = commands_in("docs/lineage.md")
    for arguments in trainings:
        command(*arguments, *brief, cwd=tmp_path)
    assert "second: change from first" in command(*report, cwd=tmp_path)
    second = RunFolder((tmp_path / "runs").rename(tmp_path / "moved") / "second")
    job = second.config() | {"mode": "eval", "model": {"name": str(second.path)}}
    scored = run(tmp_path / "scored", base=job)
    assert curve(scored, "heldout/perplexity")[0] == pytest.approx(second.results()["best"]["value"], rel=1e-5)


def test_a_run_with_no_export_is_refused_with_what_to_do():
    unfinished = ROOT / "tests/stored_runs/version-1-unfinished"
    with pytest.raises(GenexpError, match=r"(?s)model.name: .* has no exported model.*resume=.*checkpoint-2"):
        preflight(parse_config(merged(TINY_JOB, {"model": {"name": str(unfinished)}})))


def test_a_run_cannot_overwrite_its_own_parent(tmp_path):
    parent = shutil.copytree(ROOT / "tests/stored_runs/version-1", tmp_path / "parent")
    with pytest.raises(GenexpError, match="would delete .*model, which this run reads"):
        run(parent, {"model": {"name": str(parent)}, "overwrite": True})
    assert (parent / "model/model.safetensors").exists()
