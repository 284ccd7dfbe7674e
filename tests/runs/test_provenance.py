"""What a run records of the code, the packages and the commits behind it, and the model card that shows it."""

import hashlib
import importlib.metadata
import os
import re
import runpy
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
from markdown_it import MarkdownIt

from genexp.app import commands
from genexp.core.source_files import with_dependencies
from genexp.data import hub
from genexp.reporting.model_card import write_run_cards
from genexp.runs import provenance
from genexp.runs.folder import RunFolder
from tests.support.harness import write_rows
from tests.support.jobs import ROOT, run
from tests.support.ranks import start_ranks

TOKEN = "s3cretTokenOfTheRemote"
MARKUP = "```\n<img src=x> [a](http://b) | "


def git(folder, *arguments):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
    return subprocess.check_output(["git", "-C", folder, *identity, *arguments], text=True).strip()


def commit_all(folder):
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "start")
    return git(folder, "rev-parse", "HEAD")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A LoRA run in a git repository, with a metric of the user's own."""
    folder = tmp_path_factory.mktemp("repository")
    (folder / "metric.py").write_text("def size(prediction, references, row):\n    return row['number']\n")
    rows = write_rows(folder / "rows.jsonl", [{"q": f"{n}+0=", "a": str(n), "number": n} for n in range(8)])
    commit_all(folder)
    git(folder, "remote", "add", "origin", f"https://me:{TOKEN}@example.org/me/study.git")
    data = {"path": str(rows), "prompt": "q", "target": "a"}
    dates = {"type": "exact_match", "extract": r"(\d+)/(\d+)/2020", "data": data | {"instruction": f"See {rows}. "}}
    own = {"type": "function", "function": f"{folder}/metric.py:size", "data": data | {"instruction": MARKUP}}
    values = {
        "model": {"lora": {"merge": True}},
        "data": data | {"split": None},
        "trainer": {"save_steps": 2, "eval_steps": 2, "hub_token": TOKEN},
        "eval": {
            "own": own | {"generate": {"max_new_tokens": 2}},
            "loss": {"type": "perplexity", "data": data | {"instruction": "/no_think"}},
            "dates": dates | {"generate": {"max_new_tokens": 1}},
        },
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return run(folder / "run", values)


def test_the_results_name_the_commit_the_packages_and_the_code(project):
    folder, recorded = project.path.parent, project.results()["provenance"]
    commit = git(folder, "rev-parse", "HEAD")
    assert recorded["git"] == {"commit": commit, "dirty": False, "remote": "example.org/me/study.git"}
    assert recorded["code"] == {"metric.py": hashlib.sha256((folder / "metric.py").read_bytes()).hexdigest()}
    assert recorded["packages"]["peft"] == importlib.metadata.version("peft")
    assert (recorded["hub"], recorded["parent"]) == ({}, None)
    assert provenance.commit_columns(project) == {"commit": commit, "later_commits": ""}
    assert not [path for path in project.path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


def test_an_edit_or_untracked_code_makes_it_dirty_and_other_untracked_files_do_not(tmp_path):
    (tmp_path / "tracked.txt").write_text("a")
    assert provenance.git_state(tmp_path) is None
    commit_all(tmp_path)
    (tmp_path / "new.py").write_text("")
    assert not provenance.git_state(tmp_path)["dirty"]
    assert provenance.git_state(tmp_path, ["new.py"])["dirty"]
    (tmp_path / "tracked.txt").write_text("b")
    assert provenance.git_state(tmp_path)["dirty"]


@pytest.mark.parametrize(
    ("remote", "recorded"),
    [
        (f"https://{TOKEN}@example.org/a.git", "example.org/a.git"),
        (f"https://me:x@{TOKEN}@example.org:8080/a", "example.org:8080/a"),
        (f"https://example.org/a.git?private_token={TOKEN}", "example.org/a.git"),
        (f"https://me:{TOKEN}/x@example.org/a.git", None),
        ("git@example.org:me/a.git", "example.org:me/a.git"),
        ("/home/me/a.git", None),
        ("file:///home/me/a.git", None),
    ],
)
def test_a_remote_is_recorded_without_credentials(tmp_path, remote, recorded):
    (tmp_path / "a").touch()
    commit_all(tmp_path)
    git(tmp_path, "remote", "add", "origin", remote)
    assert provenance.git_state(tmp_path)["remote"] == recorded


def test_the_users_imports_are_followed_and_installed_packages_are_not(tmp_path):
    sources = {
        "metric.py": "import json, numpy\ndef score():\n    from scoring import rules\n",
        "scoring/__init__.py": "",
        "scoring/rules.py": "from . import words\nfrom .numbers import parse\n",
        "scoring/words.py": "import genexp",
        "scoring/numbers.py": "",
    }
    (tmp_path / "scoring").mkdir()
    for name, text in (sources | {"scoring/unused.py": ""}).items():
        (tmp_path / name).write_text(text)
    assert set(with_dependencies([tmp_path / "metric.py"])) == {tmp_path / name for name in sources}


def test_the_process_that_starts_the_ranks_imports_no_torch():
    code = "import sys, genexp.app.hydra_app; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_hub_commits_are_read_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    reference = (
        tmp_path / huggingface_hub.file_download.repo_folder_name(repo_id="a/b", repo_type="dataset") / "refs/v2"
    )
    reference.parent.mkdir(parents=True)
    reference.write_text("1" * 40)
    assert hub.cached_commit("a/b", "v2", "dataset") == "1" * 40
    assert hub.cached_commit("a/b", "v2", "model") is None
    assert hub.cached_commit("a/b", "2" * 40, "model") == "2" * 40


@pytest.mark.reference
def test_a_hub_models_commit_is_in_the_results_and_the_card(tmp_path):
    name = "distilbert/distilgpt2"
    folder = run(tmp_path, {"model": {"name": name, "lora": True}, "trainer": {"max_steps": 1}})
    commit = os.path.basename(os.path.dirname(huggingface_hub.hf_hub_download(name, "config.json")))
    assert folder.results()["provenance"]["hub"] == {name: commit}
    card = huggingface_hub.ModelCard.load(folder / "model/README.md")
    assert (card.data.base_model, commit in card.text) == (name, True)


@pytest.mark.parametrize("name", ["model", "merged", "exported"])
def test_a_card_has_the_scores_of_its_weights_loads_them_and_hides_what_is_local(project, tmp_path, monkeypatch, name):
    folder, step = project / name, 4
    if name == "exported":
        folder, step = tmp_path / name, 2
        commands.run(["export", str(project / "checkpoints/checkpoint-2"), str(folder), "--merge"])
    card = huggingface_hub.ModelCard.load(folder / "README.md")
    metrics = project.latest_metrics(step)
    listed = {(result.dataset_name, result.metric_type): result.metric_value for result in card.data.eval_results}
    assert listed["loss", "perplexity"] == metrics["eval/loss/perplexity"]
    assert card.data.library_name == ("peft" if name == "model" else "transformers")
    score, low, high = re.search(r"\| own \| size \| (\S+) \| (\S+) to (\S+) \| 8 \|", card.text).groups()
    expected = (3.5, metrics["eval/own/size_ci_low"], metrics["eval/own/size_ci_high"])
    assert tuple(map(float, (score, low, high))) == pytest.approx(expected, abs=1e-3)
    assert project.results()["provenance"]["git"]["commit"] in card.text
    for private in (TOKEN, project.path.parent.name, "<redacted>"):
        assert private not in card.content
    for text in ("/no_think", r"(\d+)/(\d+)/2020", "See rows.jsonl."):
        assert text in card.text
    rendered = MarkdownIt().enable("table").render(card.text)
    assert "&lt;img src=x&gt;" in rendered
    assert "<img" not in rendered
    monkeypatch.chdir(folder)
    loaded = {}
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], loaded)
    assert any("lora" in weight for weight in loaded["model"].state_dict()) == (name == "model")


def test_an_edited_card_is_never_replaced(project, tmp_path):
    copy = RunFolder(shutil.copytree(project.path, tmp_path / "copy"))
    edited = (copy / "model/README.md").read_text().replace("## Scores", "## My scores")
    (copy / "model/README.md").write_text(edited)
    copy.update_manifest(exported_step=2)
    write_run_cards(copy)
    assert "at step 2" in (copy / "merged/README.md").read_text()
    run(copy.path, {"overwrite": True})
    assert (copy / "model/README.md").read_text() == edited
    assert not (copy / "merged").exists()


def test_a_released_checkpoint_gets_a_card_in_its_run_and_outside_it(tmp_path):
    stored = RunFolder(ROOT / "tests/stored_runs/version-1")
    moved = shutil.copytree(stored / "checkpoints/checkpoint-4", tmp_path / "moved")
    commands.run(["export", str(stored / "checkpoints/checkpoint-4"), str(tmp_path / "a")])
    commands.run(["export", str(moved), str(tmp_path / "b")])
    results = huggingface_hub.ModelCard.load(tmp_path / "a/README.md").data.eval_results
    assert stored.latest_metrics(4)["eval/heldout/perplexity"] in [result.metric_value for result in results]
    assert "at step 4" in (tmp_path / "b/README.md").read_text()


SCRIPT = """
import transformers, genexp
from genexp.models import tiny

def helper(prediction):
    return len(prediction) + {bonus}

def size(prediction, references, row):
    return helper(prediction)

data = {{"rows": [{{"q": "a"}}, {{"q": "b"}}], "prompt": "q"}}
genexp.Trainer(
    transformers.AutoModelForCausalLM.from_config(tiny.tiny_config()),
    transformers.TrainingArguments("out", max_steps={steps}, save_steps=1, eval_strategy="steps", eval_steps=1),
    train_dataset=[{{"input_ids": [1, 2], "labels": [1, 2]}}] * 8,
    data_collator=transformers.default_data_collator,
    processing_class=tiny.tiny_tokenizer(),
    evaluators={{"own": {{"type": "function", "function": size, "data": data, "generate": {{"max_new_tokens": 1}}}}}},
    run_folder="run",
).train(resume_from_checkpoint={steps} > 1)
"""


@pytest.mark.slow
def test_a_script_may_be_edited_between_attempts_except_for_its_metric(tmp_path):
    def attempt(**values):
        (tmp_path / "train.py").write_text(SCRIPT.format(**values))
        [(succeeded, problem)] = start_ranks(1, _run_script, tmp_path)
        return None if succeeded else problem

    (tmp_path / "notes.txt").touch()
    commit = commit_all(tmp_path)
    assert attempt(bonus=0, steps=1) is None
    recorded = RunFolder(tmp_path / "run").results()["provenance"]
    assert (recorded["git"]["commit"], recorded["git"]["dirty"], list(recorded["code"])) == (commit, True, ["train.py"])
    assert attempt(bonus=0, steps=2) is None
    assert "train.py (the metric in it) changed" in attempt(bonus=1, steps=3)
    commands.run(["rescore", str(tmp_path / "run"), "--keep-scores"])
    assert attempt(bonus=1, steps=3) is None


def _run_script(folder):
    os.chdir(folder)
    runpy.run_path(str(folder / "train.py"), run_name="__main__")
