"""What real offline wandb runs hold."""

import os

import pytest

from genexp.errors import GenexpError
from genexp.tracking.wandb_mirror import resolve_mode
from genexp.tracking.workspace import build_workspace, save_workspace
from tests.support.jobs import EVALUATORS, SHARDED, TINY_JOB, run
from tests.support.vision import captioned_images, save_vision_model
from tests.support.wandb_runs import wandb_records, wandb_summary, wandb_table
from tests.support.weights import curve, sampled

OFFLINE = {"wandb": {"mode": "offline"}}


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    layer = {"trainer": {"eval_steps": 2}, "select": "heldout/perplexity", "wandb": {"tags": ["a"], "samples": 3}}
    folder = tmp_path_factory.mktemp("tracked")
    return run(folder, SHARDED, EVALUATORS, OFFLINE, layer, ranks=2, overrides=["seed=42", "fsdp=x"], sweep="my_sweep")


def test_one_run_mirrors_the_metrics_on_one_axis(tracked):
    records = wandb_records(tracked)
    started = records["run"][0]
    assert (started["display_name"], started["run_group"], started["tags"]) == ("seed=42,fsdp=x", "my_sweep", ["a"])
    assert started["config"]["update"].items() >= tracked.config().items()
    history = [each["item"] for each in records["history"]]
    assert [
        {key: row[key] for key in event} for row, event in zip(history, tracked.events(), strict=True)
    ] == tracked.events()
    assert {each.get("step_metric") for each in records["metric"] if each.get("name") != "step"} == {"step"}
    assert wandb_summary(records)["best/heldout/perplexity"] == min(curve(tracked, "heldout/perplexity").values())
    assert {"train/tokens_per_second", "run/peak_memory_gb", "run/eval_time_share"} < history[1].keys()
    assert records["exit"][0].get("exit_code", 0) == 0
    assert not records["stats"]


def test_samples_accumulate_over_steps(tracked):
    rows = wandb_table(tracked, "samples/dates")
    expected = [(step, text) for step in (0, 2, 4) for text in sampled(tracked, "dates", step)[:3]]
    assert [(row["step"], row["prediction"]) for row in rows] == expected


def test_images_and_the_confusion_matrix(tmp_path):
    captions = {
        "type": "captioning",
        "data": {"rows": captioned_images(tmp_path, 2)},
        "generate": {"max_new_tokens": 2},
    }
    model = {"name": str(save_vision_model("git", tmp_path / "git"))}
    done = run(tmp_path / "a", OFFLINE, {"mode": "eval", "model": model, "eval": {"c": captions}})
    assert [row["image"] is not None for row in wandb_table(done, "samples/c")] == [True, True]
    rows = [{"label": "a", "prediction": "b"}] * 2
    done = run(
        tmp_path / "b", OFFLINE, {"mode": "score", "eval": {"c": {"type": "classification", "data": {"rows": rows}}}}
    )
    assert wandb_table(done, "tables/c/confusion_matrix") == [{"label": "a", "prediction": "b", "count": 2}]


def test_a_failure_on_another_rank_is_the_runs_exit_status(tmp_path):
    def fail_on_second():
        from genexp.training.trainer import RunTrainer

        if os.environ["RANK"] == "1":
            RunTrainer.training_step = lambda *_: 1 / 0

    with pytest.raises(GenexpError, match="ZeroDivisionError"):
        run(tmp_path, SHARDED, OFFLINE, ranks=2, before=fail_on_second)
    assert wandb_records(tmp_path)["exit"][0]["exit_code"] != 0


@pytest.mark.parametrize("method", ["init", "log"])
def test_a_wandb_failure_does_not_end_training(tmp_path, method):
    def break_wandb():
        import wandb

        setattr(wandb if method == "init" else wandb.Run, method, lambda *_, **__: 1 / 0)

    done = run(tmp_path, EVALUATORS, OFFLINE, before=break_wandb)
    assert done.results()["step"] == TINY_JOB["trainer"]["max_steps"]
    assert "metrics.jsonl is complete" in (done / "logs/rank0.log").read_text()


def test_a_resumed_run_keeps_its_id(tmp_path):
    run(tmp_path, OFFLINE, {"trainer": {"save_steps": 4}})
    done = run(tmp_path, OFFLINE, {"trainer": {"max_steps": 5}, "resume": "auto"})
    ids = [path.name.rpartition("-")[2] for path in (done / "wandb").glob("offline-run-*")]
    assert ids == [done.manifest()["wandb_id"]] * 2


def test_auto_is_online_only_with_credentials(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert resolve_mode("auto") == "offline"
    (tmp_path / "netrc").write_text("machine api.wandb.ai\n  login user\n  password 0000\n")
    assert resolve_mode("auto") == "online"
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert resolve_mode("auto") == "offline"


def test_the_workspace_plots_what_the_run_logs(tracked):
    workspace = build_workspace(tracked.path, None, None)
    plotted = {key for section in workspace.sections for panel in section.panels for key in getattr(panel, "y", ())}
    assert {"eval/dates/exact_match", "eval/heldout/perplexity"} < plotted
    assert plotted < {key for event in tracked.events() for key in event}
    with pytest.raises(GenexpError, match="--dry-run"):
        save_workspace(workspace)
