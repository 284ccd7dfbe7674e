"""Jobs under a real SLURM, and on two network namespaces. `make slurm` runs these, as root."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from genexp.runs.folder import RunFolder, runs_in
from tests.support import faulty
from tests.support.commands import command
from tests.support.jobs import QUICK_SMOKE, ROOT, run, wait_until
from tests.support.slurm import ask, local_slurm
from tests.support.weights import assert_same_weights, curve, losses, sampled, without_timings

pytestmark = pytest.mark.cluster


def lasting(steps):
    """A job that takes over a second a step, nearly all of it asleep."""
    slow = [f"eval.dates._target_={faulty.__file__}:Faulty", "eval.dates.fault=dawdle", "eval.dates.data.limit=2"]
    return [*QUICK_SMOKE, *slow, f"trainer.max_steps={steps}", "eval.dates.every=1", "model.config.resid_pdrop=0.1"]


def uninterrupted(folder, like):
    return run(folder, {"eval": {"dates": {"fault": "none"}}}, base=like.config(), ranks=like.results()["world_size"])


@pytest.fixture(scope="module")
def slurm():
    with tempfile.TemporaryDirectory() as folder, local_slurm(Path(folder)) as environment:  # sockets need a short path
        yield environment


def test_the_job_script_survives_two_time_limits(tmp_path, slurm):
    small = ["--gpus-per-node=1", "--cpus-per-task=1", "--time=2", "--signal=B:USR1@45", "--parsable"]
    local = slurm | {"HEAD_NODE": "127.0.0.1", "PET_LOCAL_ADDR": "127.0.0.1", "RUN_DIR": "run"}
    job = ask(local, "sbatch", *small, ROOT / "docs/slurm.sbatch", *lasting(110), cwd=tmp_path)

    def state():
        time.sleep(2)
        return dict(re.findall(r"(\w+)=(\S+)", ask(slurm, "scontrol", "show", "job", job)))

    wait_until(lambda: state()["JobState"] in ("COMPLETED", "FAILED", "TIMEOUT"), 1500)
    output, done = (tmp_path / f"slurm-{job}.out").read_text(), RunFolder(tmp_path / "run")
    assert state()["JobState"] == "COMPLETED", output
    assert int(state()["Restarts"]) >= output.count("Resuming from step") >= 2, output
    whole = uninterrupted(tmp_path / "whole", done)
    assert_same_weights(done, whole)
    assert list(map(without_timings, done.events())) == list(map(without_timings, whole.events()))
    assert (done.results()["world_size"], done.results()["sharded"]) == (2, True)


def test_a_submitit_sweep_is_requeued_and_loses_nothing(tmp_path, slurm):
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=2", "hydra.launcher.signal_delay_s=45"]
    sweep = ["fsdp=none", "seed=1,2", "overwrite=true", "hydra.sweep.dir=sweep"]
    command("-m", *lasting(80), *launcher, *sweep, cwd=tmp_path, env=slurm, cold=True, timeout=1500)
    logs = [path.read_text() for path in tmp_path.glob("sweep/.submitit/*/*_log.out")]
    assert ["Resuming from step" in log for log in logs] == [True, True]
    for job in runs_in(tmp_path / "sweep"):
        assert_same_weights(job, uninterrupted(tmp_path / job.path.name, job))


def test_a_submitit_sweep_asks_for_gpus_and_cores(tmp_path, slurm):
    sweep = ["launch.device=auto", "launch.nproc=1,2", "mode=preview", "hydra.sweep.dir=sweep"]
    command(
        "-m", *QUICK_SMOKE, "hydra/launcher=submitit_slurm", *sweep, cwd=tmp_path, env=slurm, cold=True, timeout=600
    )
    (script,) = (path.read_text() for path in tmp_path.glob("sweep/.submitit/*/*_submission.sh"))
    assert {"#SBATCH --gpus-per-node=2", "#SBATCH --cpus-per-task=4"} <= set(script.splitlines())


@pytest.fixture
def two_hosts():
    """Two network namespaces, each with one end of a cable named `cable`."""
    names = [f"genexp-{os.getpid()}-{number}" for number in (1, 2)]
    with ExitStack() as stack:
        for name in names:
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        cable = f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}"
        subprocess.run(["ip", *cable.split()], check=True)
        for number, name in enumerate(names, 1):
            for step in (f"address add 10.77.0.{number}/24 dev cable", "link set cable up", "link set lo up"):
                subprocess.run(["ip", "-netns", name, *step.split()], check=True)
        yield names


def on_hosts(names, folder, interface):
    agents = []
    with ExitStack() as stack:
        for number, name in enumerate(names):
            launcher = ["ip", "netns", "exec", name, sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            launcher += [f"--node-rank={number}", "--master-addr=10.77.0.1", "--master-port=29400", "-m", "genexp"]
            agents.append(
                subprocess.Popen(
                    [*launcher, *QUICK_SMOKE, "launch.timeout=60", "hydra.run.dir=run"],
                    cwd=folder,
                    env=os.environ | {"GLOO_SOCKET_IFNAME": interface},
                    stdout=stack.enter_context((folder / f"host{number}").open("w")),
                    stderr=subprocess.STDOUT,
                )
            )
            stack.callback(agents[-1].terminate)
        return [agent.wait(300) for agent in agents], "".join(path.read_text() for path in folder.glob("host?"))


def test_two_hosts_give_the_one_node_scores(tmp_path, two_hosts):
    statuses, output = on_hosts(two_hosts, tmp_path, "cable")
    assert statuses == [0, 0], output
    done = RunFolder(tmp_path / "run")
    one_node = run(tmp_path / "one", base=done.config(), ranks=2)
    assert losses(done) == losses(one_node)
    assert curve(done, "heldout/perplexity") == curve(one_node, "heldout/perplexity")
    assert sampled(done, "dates", 4) == sampled(one_node, "dates", 4)


def test_the_wrong_interface_is_named_as_the_cause(tmp_path, two_hosts):
    statuses, output = on_hosts(two_hosts, tmp_path, "lo")
    assert statuses == [1, 1]
    assert output.count("set GLOO_SOCKET_IFNAME") == 2, output
