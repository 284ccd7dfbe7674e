"""What a script's run records of itself, and how it is listed beside a run of the command line."""

import csv
import io
import json
import shutil

import pytest
import transformers

import genexp
from genexp.app import commands
from genexp.runs.folder import RunFolder
from genexp.tracking import console
from tests.support.jobs import ROOT
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow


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
    genexp.Trainer(
        model=transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(parent / "model")),
        args=transformers.TrainingArguments(folder / "out", eval_on_start=True, **options),
        train_dataset=[{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 3,
        run_folder=folder / "runs/plain",
        **shared,
    ).train()
    (folder / "pairs.jsonl").write_text((json.dumps({"prompt": "ISO:", "chosen": " 1", "rejected": " no"}) + "\n") * 5)
    MyTrainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(parent / "model"),
        args=trl.DPOConfig(folder / "out", eval_on_start=True, **options),
        train_dataset=datasets.Dataset.from_json(str(folder / "pairs.jsonl"), cache_dir=str(folder / "cache")),
        peft_config=peft.LoraConfig(r=2),
        run_folder=folder / "runs/pairs",
        **shared,
    ).train()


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
