"""genexp deletes nothing that it didn't write, and nothing that the run reads."""

import json
import shutil

import pytest

from genexp.app import commands
from genexp.core.errors import GenexpError
from tests.support.commands import command
from tests.support.jobs import EVALUATORS, QUICK_SMOKE, TINY_JOB, run, scoring_run

OVERWRITE = {"overwrite": True}
SAVING = {"trainer": {"save_steps": 2}}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the user's {name}")
    return {name: f"the user's {name}" for name in names}


def contents(folder, names):
    return {name: (folder / name).read_text() for name in names}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run(tmp_path_factory.mktemp("finished"), EVALUATORS, SAVING).path


@pytest.mark.parametrize("flags", [{}, OVERWRITE, {"resume": "auto"}], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        "logs/a.txt",
        "wandb/settings",
        "model/net.py",
        "samples/a.png",
        "config.yaml",
        "run.json",
        "report.html",
        "resamples/a.json",
    ],
)
def test_a_folder_with_a_name_that_would_clash_is_refused(tmp_path, name, flags):
    mine = put(tmp_path, name)
    with pytest.raises(GenexpError, match=name.partition("/")[0]):
        run(tmp_path, flags)
    assert contents(tmp_path, mine) == mine
    assert len(list(tmp_path.iterdir())) == 1


def test_another_programs_run_json_is_not_a_runs(tmp_path):
    (tmp_path / "run.json").write_text('{"status": "mine"}')
    with pytest.raises(GenexpError, match="run.json"):
        run(tmp_path, OVERWRITE)
    assert json.loads((tmp_path / "run.json").read_text()) == {"status": "mine"}


def test_files_that_were_added_after_a_failed_attempt_stay(tmp_path):
    with pytest.raises(GenexpError, match="unknown module"):
        run(tmp_path, {"model": {"freeze": ["nothing"]}})
    mine = put(tmp_path, "logs/mine.log", "wandb/offline-run-1-theirs/run.wandb", "notes.md")
    assert run(tmp_path).results()
    assert contents(tmp_path, mine) == mine


def test_a_model_that_was_added_after_a_failed_attempt_is_not_replaced(tmp_path):
    with pytest.raises(GenexpError, match="unknown module"):
        run(tmp_path, {"model": {"freeze": ["nothing"]}})
    mine = put(tmp_path, "model/config.json")
    with pytest.raises(GenexpError, match="holds model"):
        run(tmp_path, OVERWRITE)
    assert contents(tmp_path, mine) == mine


def test_files_that_were_added_to_a_run_outlive_pruning_resuming_and_overwriting(tmp_path, finished):
    folder = shutil.copytree(finished, tmp_path / "run")
    added = ["model/README.md", "model/onnx/a.onnx", "samples/dates/notes.txt", "samples/mine/step-0.jsonl"]
    mine = put(folder, *added, "checkpoints/checkpoint-2/why.txt", "checkpoints/best.txt", "tables/a.tex")
    run(folder, EVALUATORS, SAVING, {"resume": "auto", "trainer": {"max_steps": 6, "save_total_limit": 1}})
    assert contents(folder, mine) == mine
    assert not (folder / "checkpoints/checkpoint-2/weights").exists()
    done = run(folder, OVERWRITE)
    assert contents(folder, mine) == mine
    assert (done.sample_steps("dates"), list(folder.glob("checkpoints/*/weights"))) == ([], [])
    assert not (folder / "set_aside").exists()


@pytest.mark.parametrize(
    "data",
    [
        {"path": "run/samples/dates/*.jsonl"},
        {"path": "~/run/samples/dates/step-0.jsonl"},
        {"path": "run/samples/dates"},
        {"rows": [{"prompt": "a", "references": "b"}], "fewshot": {"n": 1, "path": "run/samples/dates/step-0.jsonl"}},
    ],
    ids=["glob", "tilde", "folder", "fewshot"],
)
def test_overwriting_never_deletes_an_input(tmp_path, finished, monkeypatch, data):
    folder = shutil.copytree(finished, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(GenexpError, match="which this run reads"):
        run(folder, OVERWRITE, base=TINY_JOB | {"data": data | {"prompt": "prompt", "target": "references"}})
    assert (folder / "samples/dates/step-0.jsonl").exists()


def test_images_inside_the_run_folder_stay(tmp_path):
    scoring_run(tmp_path, ["yes"])
    mine = put(tmp_path, "samples/images/a.png")
    data = {"rows": [{"image": "a.png", "references": "a", "prediction": "a"}], "image": "image"}
    data["image_root"] = str(tmp_path / "samples/images")
    run(tmp_path, OVERWRITE, {"mode": "score", "eval": {"c": {"type": "captioning", "data": data}}})
    assert contents(tmp_path, mine) == mine


@pytest.mark.parametrize("name", ["summary.csv", "report.html"])
def test_a_sweep_replaces_only_its_own_summary(tmp_path, name):
    scoring_run(tmp_path / "0", ["yes"], sweep="s")
    mine = put(tmp_path, name)
    with pytest.raises(GenexpError, match=f"{name} is not genexp's"):
        commands.run(["report", str(tmp_path)])
    assert "is not genexp's" in command("-m", *QUICK_SMOKE, "seed=1,2", "hydra.sweep.dir=.", cwd=tmp_path, status=1)
    assert contents(tmp_path, mine) == mine


def test_an_empty_folder_of_the_users_outlives_a_refused_job(tmp_path):
    (tmp_path / "mine").mkdir()
    command("+experiment=smoke", "seed=-1", "hydra.run.dir=mine", cwd=tmp_path, status=1)
    assert (tmp_path / "mine").is_dir()


def test_overwriting_keeps_a_template_that_it_reads_and_what_lies_behind_a_link(tmp_path, finished):
    folder, other = (shutil.copytree(finished, tmp_path / name) for name in ("run", "other"))
    with pytest.raises(GenexpError, match="which this run reads"):
        run(folder, OVERWRITE, {"model": {"chat_template": str(folder / "model/chat_template.jinja")}})
    before = {path: path.read_bytes() for path in other.rglob("*") if path.is_file()}
    for name in ("model", "checkpoints/checkpoint-2"):
        shutil.rmtree(folder / name)
        (folder / name).symlink_to(other / name)
    assert run(folder, OVERWRITE).results()
    assert {path: path.read_bytes() for path in before} == before


def test_a_sweep_keeps_another_programs_hydra_record(tmp_path):
    mine = put(tmp_path, "multirun.yaml")
    assert "is not genexp's" in command("-m", *QUICK_SMOKE, "seed=1,2", "hydra.sweep.dir=.", cwd=tmp_path, status=1)
    assert contents(tmp_path, mine) == mine
