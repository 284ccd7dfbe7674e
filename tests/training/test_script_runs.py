"""What a script's run records of itself, and how it is listed beside a run of the command line."""

import csv
import io
import json
import shutil

import pytest
import transformers

import genexp
from genexp.app import commands
from genexp.app.hydra_app import run_app
from genexp.core.errors import GenexpError
from genexp.runs.folder import RunFolder
from genexp.tracking import console
from tests.support.jobs import ROOT
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow

ASKED = {"rows": [{"q": "iso: ", "a": "1"}, {"q": "Other:", "a": "2"}], "prompt": "q", "target": "a"}


def two_scripts(folder, parent):
    import datasets
    import peft
    import trl

    class MyTrainer(genexp.EvaluatorsMixin, trl.DPOTrainer):
        pass

    options = {"use_cpu": True, "bf16": False, "max_steps": 1, "save_strategy": "no", "report_to": []}
    shared = {
        "processing_class": transformers.AutoTokenizer.from_pretrained(parent / "model", pad_token="<|endoftext|>"),
        "evaluators": {"heldout": parent.config()["eval"]["heldout"]},
    }
    plain = genexp.Trainer(
        model=transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(parent / "model")),
        args=transformers.TrainingArguments(folder / "out", eval_on_start=True, **options),
        train_dataset=[{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 3,
        run_folder=folder / "runs/plain",
        **shared,
    )
    plain.train()
    plain.save_model(folder / "runs/plain/model")
    plain.evaluate()  # The model that it saved is not in the way.
    released = parent.config()
    shared["evaluators"] |= {
        "old": {"type": "perplexity", "data": released["data"] | {"limit": 2}, "bootstrap": 0},
        "own": {"type": "perplexity", "data": ASKED, "bootstrap": 0},
    }
    (folder / "pairs.jsonl").write_text((json.dumps({"prompt": "ISO:", "chosen": " 1", "rejected": " no"}) + "\n") * 5)
    pairs = MyTrainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(parent / "model"),
        args=trl.DPOConfig(folder / "out", eval_on_start=True, **options),
        train_dataset=datasets.Dataset.from_json(str(folder / "pairs.jsonl"), cache_dir=str(folder / "cache")),
        peft_config=peft.LoraConfig(r=2),
        run_folder=folder / "runs/pairs",
        **shared,
    )
    pairs.train()
    pairs.save_model(folder / "runs/pairs/model")
    shared["processing_class"] = transformers.AutoTokenizer.from_pretrained(folder / "runs/pairs/model")
    models = {
        "adapted": peft.AutoPeftModelForCausalLM.from_pretrained(folder / "runs/pairs/model"),
        "fresh": peft.get_peft_model(
            transformers.AutoModelForCausalLM.from_pretrained(parent / "model"), peft.LoraConfig(r=2)
        ),
        "of_tokens": transformers.AutoModelForCausalLM.from_pretrained(folder / "runs/plain/model"),
    }
    for name, model in models.items():
        arguments = transformers.TrainingArguments(folder / "out", **options)
        genexp.Trainer(model=model, args=arguments, run_folder=folder / name, **shared).evaluate()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    parent = RunFolder(shutil.copytree(ROOT / "tests/stored_runs/version-1", folder / "runs/command"))
    on_ranks(1, two_scripts, folder, parent)
    return folder / "runs"


def test_a_script_records_its_model_data_method_and_parent(runs):
    pairs = RunFolder(runs / "pairs")
    config, results = pairs.config(), pairs.results()
    assert config["model"] == {"name": str(runs / "command/model"), "lora": {"r": 2, "alpha": 8}}
    assert (config["trainer"]["method"], config["data"]["columns"][:3]) == ("dpo", ["prompt", "chosen", "rejected"])
    assert (results["provenance"]["parent"], results["train_rows"]) == (str(runs / "command"), 5)


def test_a_saved_adapter_names_its_own_run_as_the_parent_and_a_fresh_one_its_bases(runs):
    parents = [RunFolder(runs.parent / name).results()["provenance"]["parent"] for name in ("adapted", "fresh")]
    assert parents == [str(runs / "pairs"), str(runs / "command")]


def test_a_scripts_overlap_check_covers_its_prompts_and_its_ancestors_data(runs):
    for run in (RunFolder(runs / "pairs"), RunFolder(runs.parent / "adapted")):
        metrics = run.results()["metrics"]
        assert (metrics["eval/old/seen_in_training"], metrics["eval/own/seen_in_training"]) == (2, 1)
        assert run.manifest()["overlap_gaps"] == []
    (gap,) = RunFolder(runs.parent / "of_tokens").manifest()["overlap_gaps"]
    assert str(runs / "plain") in gap


def test_evaluate_and_resume_say_what_to_do_with_a_scripts_run(runs):
    with pytest.raises(GenexpError, match="is a script's run.*mode=eval"):
        commands.run(["evaluate", str(runs / "pairs")])
    with pytest.raises(GenexpError, match="is a script's run.*resume_from_checkpoint"):
        run_app([f"resume={runs / 'pairs'}"])


def test_a_model_built_from_a_config_has_no_parent(runs):
    plain = RunFolder(runs / "plain")
    assert (plain.config()["trainer"]["method"], plain.results()["train_rows"]) == ("sft", 3)


@pytest.mark.parametrize("width", [80, 200])
def test_runs_lists_scripts_beside_a_run_of_the_command_line(runs, capsys, monkeypatch, width):
    monkeypatch.chdir(runs)
    monkeypatch.setattr(console, "width", lambda: width)
    commands.run(["runs", "."])
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= width
    firsts = [line.split()[:2] for line in printed.splitlines() if line.strip()]
    assert all([name, "finished"] in firsts for name in ("command", "pairs", "plain"))
    commands.run(["runs", ".", "--csv"])
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert {row["run"]: row["trainer.method"] for row in rows} == {"command": "sft", "pairs": "dpo", "plain": "sft"}
    assert len(rows[0]) < 25


def test_the_summary_names_the_scripts_runs(runs):
    commands.run(["report", str(runs)])
    lines = (runs / "summary.md").read_text().splitlines()
    assert {line.split("|")[1].strip() for line in lines if line.startswith("|")} >= {"command", "pairs", "plain"}
