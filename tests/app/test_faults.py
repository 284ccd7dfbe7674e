"""Real signals and failures in real processes."""

import os
import signal

import pytest

from genexp.runs import checkpoints
from genexp.runs.folder import RunFolder
from tests.support import faulty
from tests.support.commands import command, started
from tests.support.jobs import QUICK_SMOKE, alive, run, wait_until
from tests.support.weights import assert_same_weights, without_timings

pytestmark = pytest.mark.slow

ENDLESS = [*QUICK_SMOKE, "trainer.max_steps=100000", "hydra.run.dir=run"]


def training(folder, job, steps=3):
    """Wait until the job has trained a little, and return its ranks."""
    wait_until(lambda: job.poll() is not None or len(RunFolder(folder / "run").events()) > steps)
    assert job.poll() is None, (folder / "output").read_text()
    return job.children(recursive=True)


@pytest.mark.reference
def test_ctrl_c_sigterm_and_a_killed_parent_lose_nothing(tmp_path):
    arguments, folder = [*QUICK_SMOKE, "trainer.max_steps=70", "hydra.run.dir=run"], RunFolder(tmp_path / "run")
    # A requeued job repeats its command.
    for number, steps in ((signal.SIGINT, 3), (signal.SIGTERM, 15)):
        with started(*arguments, "resume=auto", cwd=tmp_path) as job:
            ranks = training(tmp_path, job, steps)
            os.killpg(job.pid, number)
            assert job.wait(60) == 128 + number
        assert not alive(ranks)
        assert "To continue: python -m genexp resume=" in (tmp_path / "output").read_text()
        assert checkpoints.complete_checkpoints(folder.path)[-1].step == folder.events()[-1]["step"]
    with started("resume=run", cwd=tmp_path) as job:
        ranks = training(tmp_path, job, 35)
        job.kill()
        wait_until(lambda: not alive(ranks), 30)
    assert folder.results() is None
    (tmp_path / "elsewhere").mkdir()
    command("resume=../run", cwd=tmp_path / "elsewhere")

    whole = run(tmp_path / "whole", base=folder.config(), ranks=2)
    assert_same_weights(folder, whole)
    assert list(map(without_timings, folder.events())) == list(map(without_timings, whole.events()))
    assert "has already finished" in command("resume=run", cwd=tmp_path)


def test_sigterm_to_a_ranks_whole_group_saves_despite_loader_workers(tmp_path):
    """This is how torchrun passes the signal on."""
    with started(*ENDLESS, "fsdp=none", "trainer.dataloader_num_workers=1", cwd=tmp_path) as job:
        training(tmp_path, job)
        os.killpg(job.children()[0].pid, signal.SIGTERM)
        assert job.wait(60) == 143, (tmp_path / "output").read_text()
    assert checkpoints.complete_checkpoints(tmp_path / "run")


def test_a_killed_rank_ends_the_job(tmp_path):
    with started(*ENDLESS, cwd=tmp_path) as job:
        ranks = training(tmp_path, job)
        max(job.children(), key=lambda rank: rank.pid).kill()
        assert job.wait(30) == 1
    assert not alive(ranks)
    assert "error: rank 1 was killed by SIGKILL" in (tmp_path / "output").read_text()
    assert RunFolder(tmp_path / "run").manifest()["status"] == "failed"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "error: ValueError: the original cause\n\nOn rank 1"),
        ("reduce", "error: ValueError: the original cause\n\nOn rank 0"),
        ("hang", "error: rank 1 made no progress for 8 seconds, which is launch.timeout"),
    ],
)
def test_a_faulty_evaluator_ends_the_job_with_its_cause(tmp_path, fault, message):
    plugin = [f"eval.dates._target_={faulty.__file__}:Faulty", f"eval.dates.fault={fault}", "fsdp.eval_weights=sharded"]
    with started(*ENDLESS, *plugin, "launch.timeout=8", cwd=tmp_path) as job:
        wait_until(lambda: len(job.children()) == 2)
        ranks = job.children()
        wait_until(lambda: job.poll() is not None or "Loading" in (tmp_path / "output").read_text())
        assert job.wait(30) == 1
    assert not alive(ranks)
    output = (tmp_path / "output").read_text()
    assert message in output
    assert output.count("error:") == 1
