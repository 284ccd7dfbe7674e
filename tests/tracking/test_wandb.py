"""What real offline wandb runs hold."""

import os
import re
import time
from urllib.parse import urlparse

import pytest
import wandb

from genexp.core.errors import GenexpError
from genexp.tracking import wandb_mirror
from genexp.tracking.wandb_mirror import resolve_mode
from genexp.tracking.workspace import build_workspace, save_workspace
from tests.support.jobs import EVALUATORS, SHARDED, TINY_JOB, composed, run
from tests.support.ranks import on_ranks
from tests.support.vision import captioned_images, save_vision_model
from tests.support.wandb_runs import wandb_records, wandb_summary, wandb_table, wandb_uploads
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
    history = [record["item"] for record in records["history"]]
    assert [
        {key: row[key] for key in event} for row, event in zip(history, tracked.events(), strict=True)
    ] == tracked.events()
    assert {metric.get("step_metric") for metric in records["metric"] if metric.get("name") != "step"} == {"step"}
    assert wandb_summary(records)["best/heldout/perplexity"] == min(curve(tracked, "heldout/perplexity").values())
    assert {"train/tokens_per_second", "run/peak_memory_gb", "run/eval_time_share"} < history[1].keys()
    assert records["exit"][0].get("exit_code", 0) == 0
    assert not records["stats"]


def test_samples_accumulate_over_steps(tracked):
    rows = wandb_table(tracked, "samples/dates")
    expected = [(step, text) for step in (0, 2, 4) for text in sampled(tracked, "dates", step)[:3]]
    assert [(row["step"], row["prediction"]) for row in rows] == expected
    assert list(map(len, wandb_uploads(tracked, "samples/dates"))) == [3, 3, 3]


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


@pytest.mark.parametrize("logged_in", [False, True])
def test_auto_is_online_only_with_credentials(tmp_path, logged_in):
    """The key lies under whichever host wandb itself would use."""

    def modes():
        os.environ["NETRC"] = str(tmp_path / "netrc")
        asked_offline = resolve_mode("auto")
        del os.environ["WANDB_MODE"]
        return asked_offline, resolve_mode("auto")

    host = urlparse(os.environ["WANDB_BASE_URL"]).netloc if logged_in else "elsewhere.invalid"
    (tmp_path / "netrc").write_text(f"machine {host}\n  login user\n  password {'0' * 40}\n")
    assert on_ranks(1, modes) == [("offline", "online" if logged_in else "offline")]


@pytest.mark.parametrize("cause", ["has no credentials", "couldn't connect"])
def test_online_that_cannot_be_had_says_so_at_both_ends(tmp_path, cause):
    def arrange():
        os.environ["NETRC"] = str(tmp_path / "none")
        if cause == "couldn't connect":
            os.environ["WANDB_API_KEY"] = "0" * 40
        init = wandb.init
        wandb.init = lambda **options: init(**options) if options["mode"] == "offline" else 1 / 0

    done = run(tmp_path, {"wandb": {"mode": "online"}}, before=arrange)
    (folder,) = (done / "wandb").glob("offline-run-*")
    said = [line for line in (done / "logs/rank0.log").read_text().splitlines() if cause in line]
    assert [line.endswith(f"wandb sync {folder}") for line in said] == [True, True]


def test_names_that_wandb_refuses_are_mended(tmp_path):
    layer = {"wandb": {"project": "team/llm", "tags": ["t" * 70]}}
    done = run(tmp_path, OFFLINE, layer, before=lambda: os.environ.update(WANDB_PROJECT="team/llm"))
    started = wandb_records(done)["run"][0]
    assert (started["project"], started["tags"]) == ("team-llm", ["t" * 64])
    assert "wandb would refuse 'team/llm'" in (done / "logs/rank0.log").read_text()


def test_wandb_project_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "theirs")
    assert composed("+experiment=smoke").wandb.project == "theirs"
    assert composed("+experiment=smoke", "wandb.project=mine").wandb.project == "mine"


@pytest.mark.parametrize("method", ["log", "finish"])
def test_wandb_that_hangs_holds_nothing_up(tmp_path, method):
    def hang():
        wandb_mirror._FINISH_SECONDS = 1
        setattr(wandb.Run, method, lambda *_, **__: time.sleep(1000))

    done = run(tmp_path, OFFLINE, before=hang, timeout=40)
    assert done.results()["step"] == TINY_JOB["trainer"]["max_steps"]
    assert re.search("didn't finish.*wandb sync", (done / "logs/rank0.log").read_text())


def test_the_workspace_plots_what_the_run_logs(tracked):
    workspace = build_workspace(tracked.path, None, None)
    plotted = {key for section in workspace.sections for panel in section.panels for key in getattr(panel, "y", ())}
    assert {"eval/dates/exact_match", "eval/heldout/perplexity"} < plotted
    assert plotted < {key for event in tracked.events() for key in event}
    with pytest.raises(GenexpError, match="--dry-run"):
        save_workspace(workspace)
