"""One rank of a job, started by genexp's supervisor or by an outer launcher such as torchrun."""

import atexit
import datetime
import json
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from genexp.app import lifecycle
from genexp.app.evaluate_command import Request
from genexp.app.rank_message import RankMessage
from genexp.app.serving import Serving
from genexp.app.watchdog import Watchdog
from genexp.core import secrets
from genexp.core.errors import GenexpError, Interrupted, SettingError
from genexp.runs import failures, resume
from genexp.runs.added_scores import AddedScores
from genexp.runs.config import RunConfig, parse_config
from genexp.runs.folder import RunFolder
from genexp.tracking import console

# Ranks get this long to find each other. After that the watchdog decides, since it knows whether any rank advances.
_LEAST_JOINING_SECONDS = 120
_COLLECTIVE_TIMEOUT = datetime.timedelta(days=7)


def main(message_json: str) -> None:
    message: RankMessage = json.loads(message_json)
    run = RunFolder(Path(message["folder"]))
    rank = int(os.environ["RANK"])
    request = Request(*message["evaluate"]) if message.get("evaluate") else None
    secrets.known.update(message["secrets"])
    console.attach_rank(run / "logs" / f"rank{rank}.log", rank)
    watchdog = Watchdog(run, rank, message["parent"], message["timeout"])

    def work() -> None:
        config = parse_config(message["values"])
        if int(os.environ["WORLD_SIZE"]) > 1 or config.fsdp.enabled:
            _join_group(config, message["device"], store=message["store"])
        else:
            del os.environ["LOCAL_RANK"]  # or accelerate would set up a process group for one rank
        _execute(config, message["values"], run, message["device"], watchdog, request, message.get("serving"))

    _guarded(work, watchdog)


def join_outer_launcher(job: lifecycle.Job, config: RunConfig, device: str) -> None:
    """Run this process as one rank of a job that torchrun or a similar launcher started.

    Every rank has run Hydra by itself, so all of them adopt rank 0's folder. There is no supervisor, so rank 0
    opens and closes the run.
    """
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if os.environ.pop("ACCELERATE_USE_FSDP", "").lower() == "true" and not config.fsdp.enabled:
        raise SettingError("fsdp", "the launcher asks for FSDP, and the config doesn't. Add fsdp=full_shard.")
    from genexp.core import ranks

    _join_group(config, device, store=None)
    rank = ranks.rank()
    hydra_folder = job.folder.path
    job = replace(job, folder=RunFolder(ranks.from_first(hydra_folder)))
    run = job.folder
    if hydra_folder != run.path:
        with suppress(OSError):
            hydra_folder.rmdir()
    with ExitStack() as stack:
        refusal = None
        try:
            if rank == 0:
                stack.enter_context(lifecycle.open_run(job, config))
        except GenexpError as error:
            refusal = str(error)
        if refusal := ranks.from_first(refusal):
            raise GenexpError(refusal)
        if not ranks.minimum(run.exists()):
            raise GenexpError(f"not every node can see {run.path}. The run folder must be on a shared file system.")
        console.attach_rank(run / "logs" / f"rank{rank}.log", rank)
        if ranks.from_first(rank == 0 and resume.is_done(run, config)):
            console.say(f"{run.path} has already finished.")
            return
        parent = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        watchdog = Watchdog(run, rank, parent, config.launch.timeout)
        watchdog.before_exit.append(lambda status: _report_early_exit(run, rank, status))
        _guarded(lambda: _execute(config, job.values, run, device, watchdog), watchdog)
        if rank == 0:
            lifecycle.close_run(run, "finished")
            console.say(f"Run folder: {run.path}")


def _report_early_exit(run: RunFolder, rank: int, status: int) -> None:
    causes = failures.recorded(run)
    error = failures.explain(causes[0], run) if causes else None
    if error and rank in (0, causes[0].rank):  # the launcher may kill rank 0 before it has noticed
        console.error(error)
    if rank == 0:
        lifecycle.close_run(run, "interrupted" if status == failures.EXIT_INTERRUPTED else "failed", error)


def _guarded(work: Callable[[], None], watchdog: Watchdog) -> None:
    """Call `work`. If it is interrupted or fails, end this process through the watchdog."""
    try:
        work()
    except Interrupted:
        watchdog.exit(failures.EXIT_INTERRUPTED)
    except BaseException as error:
        watchdog.fail(error)


def _join_group(config: RunConfig, device: str, store: str | None) -> None:
    """Initialise torch.distributed's process group, through the file `store` or else the launcher's variables."""
    import torch
    import torch.distributed as dist

    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    seconds = max(_LEAST_JOINING_SECONDS, config.launch.timeout)
    advice = (
        f"rank {rank} can't reach the other ranks. If they are on several nodes, set GLOO_SOCKET_IFNAME (and "
        "NCCL_SOCKET_IFNAME) to the network interface that joins those."
    )

    def give_up() -> None:
        console.error(advice)
        os._exit(1)

    # gloo waits five times its timeout for a peer to connect, even if that peer has failed long since.
    deadline = threading.Timer(seconds + 5, give_up)
    deadline.start()
    try:
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo",
            store=dist.FileStore(store, size) if store else None,
            rank=rank,
            world_size=size,
            timeout=datetime.timedelta(seconds=seconds),
        )
    except RuntimeError as error:
        raise GenexpError(f"{advice} {str(error).splitlines()[0]}") from None
    finally:
        deadline.cancel()
    world: Any = dist.group.WORLD
    world.set_timeout(_COLLECTIVE_TIMEOUT)


def _execute(
    config: RunConfig,
    values: dict[str, Any],
    run: RunFolder,
    device: str,
    watchdog: Watchdog,
    request: Request | None = None,
    serving: Serving | None = None,
) -> None:
    import torch
    import torch.distributed as dist

    from genexp.app.checkpoint_scorer import CheckpointScorer
    from genexp.app.runner import Runner

    if config.launch.threads:
        torch.set_num_threads(config.launch.threads)
    torch_device = torch.device("cuda", torch.cuda.current_device()) if device == "cuda" else torch.device("cpu")
    saved_values = lifecycle.saved_values(values)
    if request and serving:
        from genexp.app.served_scorer import ServedScorer

        ServedScorer(config, saved_values, AddedScores(run.path), torch_device, watchdog, serving).run(request)
    elif request:
        CheckpointScorer(config, saved_values, AddedScores(run.path), torch_device, watchdog).run(request)
    else:
        Runner(config, saved_values, run, torch_device, watchdog).run()
    if dist.is_initialized():
        dist.destroy_process_group()


def _exit_without_teardown() -> None:
    """The last exit hook. Tearing the interpreter down can abort in gloo's threads, and so fail a finished job."""
    if not hasattr(sys, "last_value"):  # An uncaught exception sets this, and then the exit status must show it.
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    atexit.register(_exit_without_teardown)
    main(sys.stdin.read())
