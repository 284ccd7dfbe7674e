"""Real gloo ranks that start in a fraction of a second, because they fork from a server that has imported torch."""

import datetime
import multiprocessing
import os
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import cloudpickle

_PRELOADED = [
    "genexp.evaluation.check",
    "genexp.app.runner",
    "genexp.training.trainer",
    "genexp.training.dpo",
    "genexp.training.grpo",
    "genexp.app.hydra_app",
    "pytest",
    "tests.support.jobs",
    "tests.support.models",
    "peft",
    "sklearn.metrics",
    "tests.support.warm",
]


def fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


def on_ranks(world_size, function, *args, **options):
    """Call `function` on each rank of a new process group, and return the ranks' results."""
    outcomes = start_ranks(world_size, function, *args, **options)
    errors = [f"rank {rank}: {value}" for rank, (ok, value) in enumerate(outcomes) if not ok]
    assert not errors, "\n".join(errors)
    return [value for _, value in outcomes]


def start_ranks(world_size, function, *args, timeout=240, threads=1, device="cpu", grouped=False):
    """As `on_ranks`, but each rank gives (True, result) or (False, what went wrong).

    A single rank has no process group unless it is `grouped`.
    """
    context = fork_server() if device == "cpu" else multiprocessing.get_context("spawn")
    environment = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": str(threads),  # or accelerate chooses
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
    }
    with tempfile.TemporaryDirectory() as folder:
        setup = _Setup(world_size, grouped or world_size > 1, threads, device, folder, environment, os.getcwd())
        call = cloudpickle.dumps((function, args))
        processes = [context.Process(target=_rank_main, args=(rank, setup, call)) for rank in range(world_size)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = [rank for rank, process in enumerate(processes) if process.is_alive()]
        for process in processes:
            process.kill()
        assert not hung, f"ranks {hung} still ran after {timeout} seconds"
        paths = [Path(folder, str(rank)) for rank in range(world_size)]
        return [
            cloudpickle.loads(path.read_bytes()) if path.exists() else (False, f"exit status {process.exitcode}")
            for path, process in zip(paths, processes, strict=True)
        ]


class _Setup(NamedTuple):
    world_size: int
    grouped: bool
    threads: int
    device: str
    folder: str
    environment: dict
    working_folder: str


def _rank_main(rank, setup, call):
    import torch
    import torch.distributed as dist

    os.chdir(setup.working_folder)
    os.environ.update(setup.environment)
    torch.set_num_threads(setup.threads)
    if setup.device == "cuda":
        torch.cuda.set_device(rank)
    if setup.grouped:
        size = setup.world_size
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        dist.init_process_group(
            "gloo" if setup.device == "cpu" else "cpu:gloo,cuda:nccl",
            store=dist.FileStore(f"{setup.folder}/store", size),
            rank=rank,
            world_size=size,
            timeout=datetime.timedelta(minutes=10),
        )
    try:
        function, args = cloudpickle.loads(call)
        outcome = True, function(*args)
    except BaseException:
        outcome = False, traceback.format_exc()
    Path(setup.folder, str(rank)).write_bytes(cloudpickle.dumps(outcome))
    if outcome[0] and dist.is_initialized():
        dist.barrier()  # a rank that left early would break a slower one's last collective
    os._exit(0)
