"""Real gloo ranks that start in a fraction of a second, because they fork from a server that has imported torch."""

import datetime
import multiprocessing
import os
import tempfile
import time
import traceback
from pathlib import Path

import cloudpickle

_PRELOADED = [
    "genexp.evaluation.check",
    "genexp.runner",
    "genexp.training.trainer",
    "peft",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.auto.tokenization_auto",
]
_CONTEXT = multiprocessing.get_context("forkserver")


def on_ranks(world_size, function, *args, timeout=240, **kwargs):
    """Call `function` on each rank of a new process group, and return the ranks' results."""
    outcomes = start_ranks(world_size, function, *args, timeout=timeout, **kwargs)
    errors = [f"rank {rank}: {value}" for rank, (ok, value) in enumerate(outcomes) if not ok]
    assert not errors, "\n".join(errors)
    return [value for _, value in outcomes]


def start_ranks(world_size, function, *args, timeout=240, **kwargs):
    """As `on_ranks`, but each rank gives (True, result) or (False, what went wrong)."""
    _CONTEXT.set_forkserver_preload(_PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        call = cloudpickle.dumps((function, args, kwargs))
        processes = [
            _CONTEXT.Process(target=_rank_main, args=(rank, world_size, folder, call, dict(os.environ), os.getcwd()))
            for rank in range(world_size)
        ]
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


def _rank_main(rank, world_size, folder, call, environment, working_folder):
    import torch
    import torch.distributed as dist

    os.chdir(working_folder)
    os.environ.update(environment, MASTER_ADDR="127.0.0.1", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    if world_size > 1:
        own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
        os.environ.update({name: str(value) for name, value in own.items()})
        store = dist.FileStore(f"{folder}/store", world_size)
        limit = datetime.timedelta(minutes=3)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=limit)
    try:
        function, args, kwargs = cloudpickle.loads(call)
        outcome = True, function(*args, **kwargs)
    except BaseException:
        outcome = False, traceback.format_exc()
    Path(folder, str(rank)).write_bytes(cloudpickle.dumps(outcome))
    if outcome[0] and dist.is_initialized():
        dist.barrier()  # a rank that left early would break a slower one's last collective
    os._exit(0)
