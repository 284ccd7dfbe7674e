"""Which device a job uses, how many ranks it gets, and which GPUs."""

import fcntl
import getpass
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from genexp.core.errors import SettingError
from genexp.runs.config import RunConfig
from genexp.tracking import console

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


class Placement(NamedTuple):
    device: Literal["cpu", "cuda"]
    ranks: int
    gpus: list[str]
    """Every GPU that the job may choose from."""


def visible_gpus() -> list[str]:
    if not any(map(os.path.exists, _GPU_DRIVERS)):
        return []  # spares the import of torch
    import torch

    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(number) for number in range(count)]


def place(config: RunConfig, available: Sequence[str]) -> Placement:
    launch = config.launch
    gpus = [] if launch.device == "cpu" or config.mode == "score" or config.server else list(available)
    if launch.device == "cuda" and not available:
        raise SettingError("launch.device", "asks for CUDA, and torch sees no GPU. Use launch.device=cpu.")
    if config.fsdp.cpu_offload and not gpus:
        raise SettingError("fsdp.cpu_offload", "moves weights off a GPU, and this run is on the CPU")
    if launch.nproc != "auto":
        ranks = launch.nproc
    elif gpus:
        ranks = len(gpus)
    else:
        ranks = 2 if config.fsdp.enabled and config.mode != "score" else 1
    return Placement("cuda" if gpus else "cpu", ranks, gpus)


@contextmanager
def reserve_gpus(gpus: Sequence[str], count: int) -> Iterator[list[str]]:
    """Wait until `count` of the GPUs are in use by no other sweep job on this machine, and hold them."""
    folder = Path(tempfile.gettempdir()) / f"genexp-gpus-{getpass.getuser()}"
    folder.mkdir(exist_ok=True)
    lock_names = dict(zip(gpus, _uuids(), strict=False))
    has_announced_wait = False
    while True:
        with ExitStack() as locks:
            # Jobs choose one at a time. Otherwise two could each lock half of the GPUs that both need.
            with (folder / "choosing").open("a") as turn:
                fcntl.flock(turn, fcntl.LOCK_EX)
                held: list[str] = []
                for gpu in gpus:
                    if len(held) < count and _try_lock(folder / lock_names[gpu], locks):
                        held.append(gpu)
                if len(held) < count:
                    locks.close()
            if len(held) == count:
                yield held
                return
        if not has_announced_wait:
            console.say(f"Waiting for {count} free GPUs.")
            has_announced_wait = True
        time.sleep(0.5)


def _uuids() -> list[str]:
    """Return the visible GPUs' UUIDs, in order. Their numbers won't do: SLURM numbers each job's GPUs from 0."""
    import torch

    return [str(torch.cuda.get_device_properties(number).uuid) for number in range(torch.cuda.device_count())]


def _try_lock(path: Path, locks: ExitStack) -> bool:
    try:
        fcntl.flock(locks.enter_context(path.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
