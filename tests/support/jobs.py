"""Whole jobs. `run` is quick and starts at the runner; `command` is the real command line, and takes ten seconds."""

import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import hydra
import psutil
from omegaconf import OmegaConf

from genexp.app import lifecycle, worker
from genexp.app.command_line import BUILT_IN_CONFIGS, parse_arguments
from genexp.app.watchdog import Watchdog
from genexp.core.errors import GenexpError
from genexp.runs import failures
from genexp.runs.config import parse_config
from genexp.runs.folder import RunFolder
from genexp.tracking import console
from tests.support.ranks import start_ranks

ROOT = Path(__file__).resolve().parents[2]

DATES = {"path": "generated:dates", "prompt": "Date: {{date}}\nISO:", "target": "iso"}
HELD_OUT = {**DATES, "split": "validation", "limit": 7}
TINY_JOB = {
    "model": {"name": "generated:gpt2"},
    "data": {**DATES, "split": "train", "limit": 48},
    "trainer": {"max_steps": 4, "logging_steps": 1, "learning_rate": 3e-3, "per_device_train_batch_size": 4},
    "launch": {"device": "cpu"},
    "wandb": {"mode": "disabled"},
}
SHARDED = {"fsdp": {"strategy": "full_shard"}}
EVALUATORS = {
    "eval": {
        "heldout": {"type": "perplexity", "data": HELD_OUT},
        "dates": {"type": "exact_match", "data": HELD_OUT, "generate": {"max_new_tokens": 12}},
    }
}
# Learning these rows by heart first helps with the held-out ones, and then harms them.
OVERFITTING = {
    **TINY_JOB,
    "model": {"name": "generated:gpt2", "config": {"resid_pdrop": 0.1}},
    "data": {"rows": [{"text": "ab" * (3 + number)} for number in range(12)], "packing": False},
    "trainer": {
        "max_steps": 24,
        "eval_steps": 2,
        "save_steps": 1,
        "logging_steps": 1,
        "learning_rate": 5e-3,
        "per_device_train_batch_size": 2,
    },
    "select": "heldout/perplexity",
    "eval": {"heldout": {"type": "perplexity", "data": {"rows": [{"text": "aabbaaab"}, {"text": "abbbaa"}]}}},
}
QUICK_SMOKE = [
    "+experiment=smoke",
    "launch.device=cpu",
    "wandb.mode=disabled",
    "trainer.max_steps=4",
    "trainer.logging_steps=1",
]


def merged(*layers):
    return OmegaConf.to_container(OmegaConf.merge(*layers))


def composed(*arguments):
    with hydra.initialize_config_dir(str(BUILT_IN_CONFIGS), version_base="1.3"):
        config = hydra.compose("config", parse_arguments(list(arguments)).overrides)
    return parse_config(OmegaConf.to_container(config, resolve=True))


def run(folder, *layers, ranks=1, base=TINY_JOB, before=None, overrides=(), sweep=None, **options):
    """Run a job on real ranks, and return its folder. Each rank calls `before` first. A failure is a GenexpError."""
    job = lifecycle.Job(
        values=merged(base, *layers), folder=RunFolder(Path(folder)), overrides=list(overrides), sweep=sweep
    )
    config = parse_config(job.values)
    with lifecycle.open_run(job, config):
        (job.folder / "logs").mkdir(exist_ok=True)
        outcomes = start_ranks(
            ranks,
            _rank,
            job.values,
            job.folder,
            before,
            device=config.launch.device,
            grouped=config.fsdp.enabled,
            **options,
        )
        causes = [failures.explain(failure, job.folder) for failure in failures.recorded(job.folder)]
        error = next(iter(causes + [problem for ok, problem in outcomes if not ok]), None)
        lifecycle.close_run(job.folder, "failed" if error else "finished", error)
    if error:
        raise GenexpError(error)
    return job.folder


def _rank(values, folder, before):
    from genexp.core import ranks

    console.attach_rank(folder / "logs" / f"rank{ranks.rank()}.log", ranks.rank())
    config = parse_config(values)
    watchdog = Watchdog(folder, ranks.rank(), None, config.launch.timeout)
    if before:
        before()
    worker._guarded(lambda: worker._execute(config, values, folder, config.launch.device, watchdog), watchdog)


def forbid_loading():
    """A `before` for a job that must stop before any weights load."""
    from genexp.app import runner

    runner.load_backend = lambda *_, **__: sys.exit("the weights would load")


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def alive(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, processes))


def scoring_run(folder, predictions, reference="yes", **options):
    """A finished run whose evaluator `qa` scored these predictions."""
    rows = [{"prediction": prediction, "references": [reference]} for prediction in predictions]
    return run(folder, {"mode": "score", "eval": {"qa": {"type": "exact_match", "data": {"rows": rows}}}}, **options)
