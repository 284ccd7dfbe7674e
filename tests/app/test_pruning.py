"""`prune.after`, through `python -m genexp`."""

import csv

import pytest
import yaml

from genexp.reporting.listing import list_runs
from genexp.runs.folder import RunFolder, runs_in
from tests.support.browser import column
from tests.support.commands import command
from tests.support.jobs import QUICK_SMOKE, merged, run
from tests.support.stages import DPO, GRPO, LETTERS
from tests.support.weights import assert_same_weights, losses

pytestmark = pytest.mark.slow

JOB = [*QUICK_SMOKE, "trainer.max_steps=12", "trainer.eval_steps=4", "~eval.dates", "prune.after=8"]
SWEEP = ["-m", *JOB, "hydra.sweep.dir=sweep"]
GOOD_THEN_BAD = "trainer.learning_rate=5e-3,1e-6"


def statuses(sweep):
    with (sweep / "summary.csv").open(newline="") as stream:
        return {row["job"]: (row["status"], int(row["step"])) for row in csv.DictReader(stream)}


def test_a_pruned_job_is_marked_stays_pruned_and_resumes_to_its_end(tmp_path):
    sweep = [*SWEEP, "fsdp=none", "trainer.save_strategy=no", GOOD_THEN_BAD]
    output = command(*sweep, cwd=tmp_path)
    assert statuses(tmp_path / "sweep") == {"0": ("finished", 12), "1": ("pruned", 8)}
    assert "Pruned at step 8: heldout/perplexity was" in output
    assert [row[1] for row in list_runs(tmp_path / "sweep").rows] == ["finished", "pruned"]
    for name in ("summary.md", "summary.tex"):
        assert "pruned" in (tmp_path / "sweep" / name).read_text()
    assert '"status":"pruned"' in (tmp_path / "sweep/report.html").read_text()

    _, pruned = runs_in(tmp_path / "sweep")
    events = pruned.events()
    assert "Resuming" not in command(*sweep, "resume=auto", cwd=tmp_path)
    assert statuses(tmp_path / "sweep")["1"] == ("pruned", 8)
    assert pruned.events() == events

    assert "Resuming from step 8" in command("resume=sweep/1", cwd=tmp_path)
    assert (pruned.manifest()["status"], pruned.results()["step"]) == ("finished", 12)
    never_pruned = run(tmp_path / "alone", base=pruned.config())
    assert losses(pruned) == losses(never_pruned)
    assert_same_weights(pruned, never_pruned)


@pytest.mark.reference
def test_optuna_gets_the_best_value_that_a_pruned_job_measured(tmp_path):
    optuna = pytest.importorskip("optuna")
    storage = f"sqlite:///{tmp_path}/study.db"
    sweeper = ["hydra.sweeper.n_trials=4", f"hydra.sweeper.storage={storage}", "hydra.sweeper.study_name=study"]
    command(*SWEEP, "fsdp=none", "+sweep=optuna", *sweeper, "trainer.learning_rate=choice(1e-6,5e-3)", cwd=tmp_path)
    jobs = runs_in(tmp_path / "sweep")
    assert "pruned" in [job.manifest()["status"] for job in jobs]
    key = "eval/heldout/perplexity"
    measured = [min(event[key] for event in job.events() if key in event) for job in jobs]
    assert [trial.value for trial in optuna.load_study(study_name="study", storage=storage).trials] == measured
    assert yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())["best_value"] == min(measured)


@pytest.mark.reference
@pytest.mark.parametrize(
    "launcher",
    [["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], ["hydra/launcher=submitit_local"]],
    ids=["joblib", "submitit"],
)
def test_jobs_that_run_side_by_side(tmp_path, launcher):
    (tmp_path / "waiting.py").write_text(
        "import pathlib, time, transformers\n"
        "class ForTheRival(transformers.TrainerCallback):\n"
        "    def on_train_begin(self, args, state, control, **_):\n"
        "        while args.learning_rate < 1e-5 and not pathlib.Path('sweep/0/results.json').exists():\n"
        "            time.sleep(0.1)\n"
    )
    waits = "trainer.callbacks=[waiting.py:ForTheRival]"
    command(*SWEEP, "fsdp=none", *launcher, waits, GOOD_THEN_BAD, cwd=tmp_path, cold=True)
    assert statuses(tmp_path / "sweep") == {"0": ("finished", 12), "1": ("pruned", 8)}


@pytest.mark.reference
def test_sharded_ranks_stop_together_and_go_on_once_the_key_is_unset(tmp_path):
    sweep = [*SWEEP, GOOD_THEN_BAD, "hydra.sweep.subdir='jobs/no ${hydra.job.num}'"]
    command(*sweep, cwd=tmp_path)
    assert statuses(tmp_path / "sweep") == {"jobs/no 0": ("finished", 12), "jobs/no 1": ("pruned", 8)}
    command(*sweep, "resume=auto", "prune.after=null", cwd=tmp_path)
    assert set(statuses(tmp_path / "sweep").values()) == {("finished", 12)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*SWEEP, "select=null"], "prune.after: needs `select`"),
        ([*SWEEP, "mode=eval"], "prune.after: stops training"),
        ([*SWEEP, "prune.after=-1"], "prune.after: must be 0 or more"),
    ],
)
def test_it_is_refused_where_it_cannot_work(tmp_path, arguments, message):
    assert message in command(*arguments, cwd=tmp_path, status=1)


def test_a_single_run_says_that_it_is_not_pruned(tmp_path):
    printed = command(*JOB, "hydra.run.dir=run", cwd=tmp_path)
    assert "warning: prune.after compares a sweep's jobs" in printed
    assert RunFolder(tmp_path / "run").manifest()["status"] == "finished"


@pytest.mark.reference
def test_the_report_marks_a_pruned_setting(tmp_path, open_report):
    command(*SWEEP, "fsdp=none", GOOD_THEN_BAD, "seed=1,2", cwd=tmp_path)
    page = open_report(tmp_path / "sweep")
    assert "2 of 4 jobs finished · 2 pruned" in page.locator("header").text_content()
    assert column(page, "settings", 3) == ["2", "0, and 2 pruned"]
    assert column(page, "jobs", 5) == ["finished", "finished", "pruned", "pruned"]


@pytest.mark.reference
@pytest.mark.parametrize("job", [DPO, GRPO], ids=["dpo", "grpo"])
def test_a_dpo_or_grpo_job_is_pruned_and_resumes(tmp_path, job):
    rows = [{"prompt": f"Say {number}:"} for number in range(40)]
    sampled = {"max_new_tokens": 8, "do_sample": True, "num_return_sequences": 4}
    letters = LETTERS | {"data": {"rows": rows, "prompt": "prompt"}, "generate": sampled}
    trainer = {"max_steps": 12, "eval_steps": 4, "lr_scheduler_type": "constant"}
    if job is GRPO:
        trainer |= {"num_generations": 32, "per_device_train_batch_size": 32}
    layer = {"eval": {"dev": letters}, "select": "dev/share_of_letters", "trainer": trainer, "prune": {"after": 8}}
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/stage.yaml").write_text("# @package _global_\n" + yaml.safe_dump(merged(job, layer)))
    sweep = ["--config-dir", "conf", "-m", "+experiment=stage", "fsdp=none", "hydra.sweep.dir=sweep"]
    command(*sweep, "trainer.learning_rate=2e-2,1e-7", cwd=tmp_path)
    assert statuses(tmp_path / "sweep") == {"0": ("finished", 12), "1": ("pruned", 8)}
    assert "Resuming from step 8" in command("resume=sweep/1", cwd=tmp_path)
    assert RunFolder(tmp_path / "sweep/1").results()["step"] == 12
