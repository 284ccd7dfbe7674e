"""Multiruns through `python -m genexp`."""

import csv
import json
import os
import signal

import pytest
import yaml

from genexp.runs.folder import RunFolder, runs_in
from tests.support.commands import command, started
from tests.support.jobs import QUICK_SMOKE, alive, run, wait_until
from tests.support.wandb_runs import wandb_records
from tests.support.weights import assert_same_weights, losses

pytestmark = pytest.mark.slow

ONE_RANK = [*QUICK_SMOKE, "fsdp=none", "hydra.sweep.dir=sweep"]


def summary(sweep):
    with (sweep / "summary.csv").open(newline="") as stream:
        return list(csv.DictReader(stream))


@pytest.mark.reference
def test_each_job_of_a_sweep_equals_its_standalone_run(tmp_path):
    grid = ["trainer.learning_rate=1e-3,1e-2", "seed=1,2", "wandb.mode=offline", "hydra.sweep.dir=sweep"]
    output = command("-m", *QUICK_SMOKE, *grid, cwd=tmp_path)
    jobs = runs_in(tmp_path / "sweep")
    settings = [(job.config()["trainer"]["learning_rate"], job.config()["seed"]) for job in jobs]
    assert settings == [(1e-3, 1), (1e-3, 2), (1e-2, 1), (1e-2, 2)]
    assert len({tuple(losses(job)) for job in jobs}) == 4
    for job in jobs:
        assert_same_weights(
            job, run(tmp_path / job.path.name, {"wandb": {"mode": "disabled"}}, base=job.config(), ranks=2)
        )
        (tracked,) = wandb_records(job)["run"]
        assert tracked["run_group"] == "sweep"
        assert f"seed={job.config()['seed']}" in tracked["display_name"]

    rows, by_score = summary(tmp_path / "sweep"), sorted(jobs, key=lambda job: job.results()["best"]["value"])
    assert [row["job"] for row in rows] == [job.path.name for job in by_score]
    assert [row["rank"] for row in rows] == ["1", "1", "2", "2"]  # seeds are no rivals
    assert float(rows[0]["best/heldout/perplexity"]) == by_score[0].results()["best"]["value"]
    assert output.count("finished") == 4
    assert (tmp_path / "sweep/report.html").is_file()
    compared = json.loads(command("compare", "sweep", "--json", cwd=tmp_path))[0]
    (same_seed,) = (row for row in rows[2:] if row["seed"] == rows[0]["seed"])
    assert (compared["a"]["run"], compared["b"]["run"]) == (f"sweep/{same_seed['job']}", f"sweep/{rows[0]['job']}")


def test_failing_jobs_spare_the_others(tmp_path):
    command("-m", *ONE_RANK, "trainer.learning_rate=typo,1e30,1e-3", cwd=tmp_path, status=1)
    rows = {row["job"]: row for row in summary(tmp_path / "sweep")}
    assert {job: row["status"] for job, row in rows.items()} == {"0": "failed", "1": "failed", "2": "finished"}
    assert "trainer.learning_rate: expected a number" in rows["0"]["error"]
    assert "Try a lower learning rate" in rows["1"]["error"]


def test_ctrl_c_stops_the_whole_sweep(tmp_path):
    with started("-m", *ONE_RANK, "trainer.max_steps=100000", "seed=1,2", cwd=tmp_path) as job:
        wait_until(RunFolder(tmp_path / "sweep/0").events)
        ranks = job.children(recursive=True)
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait(60) == 130
    assert not alive(ranks)
    assert [(row["job"], row["status"]) for row in summary(tmp_path / "sweep")] == [("0", "interrupted")]


@pytest.mark.reference
def test_ctrl_c_stops_parallel_jobs(tmp_path):
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    with started("-m", *ONE_RANK, *launcher, "trainer.max_steps=100000", "seed=1,2,3", cwd=tmp_path, cold=True) as job:
        wait_until(lambda: all(RunFolder(tmp_path / f"sweep/{number}").events() for number in (0, 1)))
        everything = job.children(recursive=True)
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait(60) == 130
    wait_until(lambda: not alive(everything), 30)
    assert not (tmp_path / "sweep/2/metrics.jsonl").exists()


@pytest.mark.parametrize(("metric", "pick"), [("perplexity", min), ("token_accuracy", max)])
def test_optuna_follows_the_metrics_direction(tmp_path, metric, pick):
    command(*ONE_RANK, "+sweep=optuna", f"select=heldout/{metric}", "hydra.sweeper.n_trials=2", cwd=tmp_path)
    values = [job.results()["best"]["value"] for job in runs_in(tmp_path / "sweep")]
    assert len(set(values)) == 2
    assert yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())["best_value"] == pick(values)


@pytest.mark.parametrize(
    "launcher",
    [["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], ["hydra/launcher=submitit_local"]],
    ids=["joblib", "submitit"],
)
@pytest.mark.reference
def test_other_launchers(tmp_path, launcher):
    command("-m", *QUICK_SMOKE, *launcher, "hydra.sweep.dir=sweep", "launch.nproc=1,2", cwd=tmp_path, cold=True)
    results = [job.results() for job in runs_in(tmp_path / "sweep")]
    assert [(result["world_size"], result["sharded"]) for result in results] == [(1, True), (2, True)]
    assert [row["status"] for row in summary(tmp_path / "sweep")] == ["finished"] * 2


def test_runs_started_in_the_same_second_get_two_folders(tmp_path):
    (tmp_path / "a.csv").write_text("prediction,references\na,a\n")
    arguments = ["mode=score", "eval.qa={type: exact_match, data: {path: a.csv}}", "wandb.mode=disabled"]
    with started(*arguments, cwd=tmp_path) as first, started(*arguments, cwd=tmp_path) as second:
        assert (first.wait(200), second.wait(200)) == (0, 0)
    assert len(list(tmp_path.glob("outputs/*/results.json"))) == 2


@pytest.mark.parametrize("jobs", [["-m", "seed=range(0,0)"], ["+sweep=optuna", "hydra.sweeper.n_trials=0"]], ids=str)
def test_a_sweep_in_which_nothing_ran_fails(tmp_path, jobs):
    assert "error: " in command(*ONE_RANK, *jobs, cwd=tmp_path, status=1)
