"""Whole jobs through `python -m genexp`."""

import json
import os
import pty
import re
import subprocess
import sys
import termios
import time
from contextlib import suppress

import pytest

from genexp.runs.folder import RunFolder
from tests.support.commands import command, command_line
from tests.support.jobs import QUICK_SMOKE, free_port
from tests.support.wandb_runs import wandb_records
from tests.support.weights import curve, losses, sampled

pytestmark = pytest.mark.slow

TOKEN, KEY = "hf_" + "s3cret" * 6, "0123456789abcdef" * 2 + "01234567"


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    """The smoke experiment on a terminal, with secrets in its config and environment."""
    folder = tmp_path_factory.mktemp("smoke")
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (40, 120))
    process = subprocess.Popen(
        command_line(
            "+experiment=smoke",
            f"trainer.hub_token={TOKEN}",
            "wandb.tags=['${oc.env:WANDB_API_KEY}']",
            "hydra.run.dir=run",
        ),
        cwd=folder,
        env=os.environ | {"WANDB_API_KEY": KEY, "HF_HUB_OFFLINE": "1", "COLUMNS": "120", "CUDA_VISIBLE_DEVICES": ""},
        stdout=terminal,
        stderr=terminal,
    )
    os.close(terminal)
    output = b""
    with suppress(OSError):
        while chunk := os.read(controller, 4096):
            output += chunk
    assert process.wait() == 0, output
    return RunFolder(folder / "run"), output.decode()


def test_smoke_trains_on_two_sharded_ranks_and_only_one_speaks(smoke):
    done, output = smoke
    assert (done.results()["sharded"], done.results()["world_size"]) == (True, 2)
    scores = curve(done, "heldout/perplexity")
    assert scores[40] < scores[0] / 10
    assert output.count("step 40: dates") == output.count("wandb sync") == 1
    assert all(re.search(rf"{name}: +\d+%", output) for name in ("train", "dates", "heldout"))
    assert re.search(r"heldout/perplexity .* to ", output)
    (warning,) = re.findall("(?:warn|info).*", output, re.IGNORECASE)
    assert "eval.dates: 100% of the answers were cut off" in warning  # a random model never stops


def test_secrets_reach_no_file_and_no_console(smoke):
    done, output = smoke
    everything = output + json.dumps(wandb_records(done))
    everything += "".join(path.read_text(errors="replace") for path in done.path.rglob("*") if path.is_file())
    assert TOKEN not in everything
    assert KEY not in everything


def test_score_mode_rescores_a_runs_samples(smoke, tmp_path):
    done, _ = smoke
    own = f"eval.own={{type: exact_match, data: {{path: '{done.samples_path('dates', 40)}'}}}}"
    command("mode=score", own, "model.name=no/such-model", "wandb.mode=disabled", "hydra.run.dir=run", cwd=tmp_path)
    scored = RunFolder(tmp_path / "run")
    for metric in ("exact_match", "token_f1", "truncated", "n"):
        assert curve(scored, f"own/{metric}")[0] == curve(done, f"dates/{metric}")[40]


def test_preview_marks_the_tokens_with_loss(tmp_path):
    output = command("+experiment=smoke", "mode=preview", cwd=tmp_path)
    assert re.search(r"Date: [\w ,]+\nISO:⟦ \d{4}-\d\d-\d\d<\|endoftext\|>⟧", output)
    assert re.search(r"with loss +12 +12 +12 +12 +6144", output)
    assert re.search(r"ISO:\n-> \['\d{4}-\d\d-\d\d'\]", output)
    assert not list(tmp_path.glob("outputs/*"))


@pytest.mark.reference
def test_an_ascii_terminal_gets_escapes(tmp_path):
    output = command(
        "+experiment=smoke", "mode=preview", cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "ascii"}, cold=True
    )
    assert "ISO:\\u27e6" in output


@pytest.fixture(scope="module")
def one_node(tmp_path_factory):
    """Under `accelerate launch`, with the global batch of the two-node job."""
    folder = tmp_path_factory.mktemp("one_node")
    launcher = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--use_fsdp",
        "--fsdp_version=2",
        "--num_processes=2",
    ]
    address = ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    job = ["-m", "genexp", *QUICK_SMOKE, "trainer.per_device_train_batch_size=8", "hydra.run.dir=run"]
    subprocess.run([*launcher, *address, *job], cwd=folder, check=True, timeout=300)
    return RunFolder(folder / "run")


@pytest.mark.reference
def test_two_nodes_share_one_folder_and_give_the_one_node_scores(tmp_path, one_node):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--nproc-per-node=2",
        "--local-addr=127.0.0.1",
    ]
    launcher += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "-m", "genexp", *QUICK_SMOKE]
    launcher += ["fsdp=hybrid_shard", "trainer.per_device_train_batch_size=4", "wandb.mode=offline"]
    agents = []
    try:
        for _ in range(2):
            agents.append(subprocess.Popen(launcher, cwd=tmp_path))
            time.sleep(2)
        assert [agent.wait(300) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    (done,) = map(RunFolder, (tmp_path / "outputs").iterdir())
    assert [(job.results()["world_size"], job.results()["sharded"]) for job in (done, one_node)] == [
        (4, True),
        (2, True),
    ]
    assert sorted(path.name for path in (done / "logs").iterdir()) == [f"rank{rank}.log" for rank in range(4)]
    assert losses(done) == pytest.approx(losses(one_node), rel=1e-5)
    assert curve(done, "heldout/perplexity") == pytest.approx(curve(one_node, "heldout/perplexity"), rel=1e-5)
    assert sampled(done, "dates", 4) == sampled(one_node, "dates", 4)
    assert len(wandb_records(done)["history"]) == len(done.events())
