"""`launch.timeout` ends a job only when no rank is advancing."""

import os
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from genexp.core import ranks
from genexp.core.errors import GenexpError
from genexp.evaluators.exact_match import ExactMatch
from tests.support.jobs import HELD_OUT, SHARDED, run
from tests.support.ranks import on_ranks

SOON = {"launch": {"timeout": 2}}


@dataclass(frozen=True, kw_only=True)
class SlowOnTheSecondRank(ExactMatch):
    seconds: float

    def shard(self, costs, world_size):
        return [[], range(len(costs))]

    def score(self, example, prediction):
        time.sleep(self.seconds)
        return super().score(example, prediction)


def scoring(seconds):
    slow = {"_target_": f"{__name__}:SlowOnTheSecondRank", "seconds": seconds, "data": HELD_OUT | {"limit": 8}}
    return {"mode": "eval", "eval": {"slow": slow}}


def test_a_slow_score_ends_neither_its_rank_nor_one_that_waits(tmp_path):
    assert run(tmp_path, SOON, scoring(1), ranks=2).results()["metrics"]["eval/slow/n"] == 8


def test_a_score_that_hangs_still_ends_the_job(tmp_path):
    with pytest.raises(GenexpError, match=r"(?s)rank 1 made no progress for 2 seconds.*time.sleep\(self.seconds\)"):
        run(tmp_path, SOON, scoring(1000), ranks=2)


@dataclass(frozen=True, kw_only=True)
class HangsUnderNccl(ExactMatch):
    """Rank 0 is stuck outside any collective, with work on its GPU. That is how a wait looks under NCCL."""

    driver_answers: bool

    def score(self, example, prediction):
        def query():
            if ranks.rank() == 0 and not self.driver_answers:
                time.sleep(1000)
            return ranks.rank() == 1

        torch.cuda.device = lambda _: nullcontext()
        torch.cuda.default_stream = lambda: SimpleNamespace(query=query)
        torch.cuda.is_initialized = lambda: True
        if ranks.rank() == 1:  # Its watchdog comes late, so rank 0's would otherwise be the first to report.
            from genexp.app import watchdog

            fail = watchdog.Watchdog._fail
            watchdog.Watchdog._fail = lambda *arguments: (time.sleep(1), fail(*arguments))
        time.sleep(1000)


@pytest.mark.parametrize("driver_answers", [True, False])
def test_under_nccl_the_rank_with_an_idle_gpu_is_blamed(tmp_path, driver_answers):
    hanging = {"_target_": f"{__name__}:HangsUnderNccl", "driver_answers": driver_answers, "data": HELD_OUT}
    with pytest.raises(GenexpError, match="rank 1 made no progress"):
        run(tmp_path, SOON, {"mode": "eval", "eval": {"hanging": hanging}}, ranks=2, timeout=60)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="a rehearsal on the CPU has no stream to ask")
def test_the_watchdog_can_tell_that_a_gpu_is_idle(monkeypatch):
    from genexp.app.watchdog import _GpuQuery

    monkeypatch.setenv("LOCAL_RANK", "0")
    torch.cuda.synchronize()
    assert torch.cuda.default_stream().query()
    assert not _GpuQuery().is_busy()


def test_ranks_that_all_wait_for_each_other_end_even_while_loading(tmp_path):
    def deadlock():
        import torch.distributed as dist

        from genexp.app import runner

        runner.load_backend = lambda *_, **__: dist.recv(torch.zeros(1), 1 - ranks.rank())

    with pytest.raises(GenexpError, match="waited for another rank"):
        run(tmp_path, SOON, ranks=2, before=deadlock, timeout=60)


def test_a_slow_checkpoint_on_rank_0_ends_nothing(tmp_path):
    def slow_disk():
        from genexp.training import saving

        write = saving.write_info
        saving.write_info = lambda *args: (time.sleep(7), write(*args))

    assert run(tmp_path, SHARDED, SOON, {"trainer": {"save_steps": 4}}, ranks=2, before=slow_disk).results()


def test_a_collective_outlasts_the_time_that_ranks_have_to_join(tmp_path):
    def work():
        import torch.distributed as dist

        from genexp.app import worker
        from genexp.runs.config import parse_config
        from tests.support.jobs import TINY_JOB

        rank = ranks.rank()
        ranks.barrier()
        dist.destroy_process_group()
        worker._LEAST_JOINING_SECONDS = 2
        worker._join_group(parse_config(TINY_JOB | SOON), "cpu", str(tmp_path / "store"))
        time.sleep(4 * (rank == 0))
        return ranks.all_gather(rank)

    assert on_ranks(2, work) == [[0, 1]] * 2


def test_it_spares_the_file_system_and_outlives_its_errors(tmp_path):
    def flaky():
        import threading

        def failing(original):
            def call(path, *args, **kwargs):
                if threading.current_thread().name != "genexp-watchdog" or time.monotonic() > until:
                    return original(path, *args, **kwargs)
                with open(tmp_path / f"looks{os.getpid()}", "a") as looks:
                    print(original.__name__, file=looks)
                raise OSError("Stale file handle")

            return call

        until = time.monotonic() + 2
        for name in ("glob", "read_bytes", "write_bytes"):
            setattr(Path, name, failing(getattr(Path, name)))

    with pytest.raises(GenexpError, match="rank 1 made no progress"):
        run(tmp_path / "run", SOON, scoring(1000), ranks=2, before=flaky, timeout=60)
    assert {word for path in tmp_path.glob("looks*") for word in path.read_text().split()} <= {
        "read_bytes",
        "write_bytes",
    }
