"""Timing one pass in fresh processes, so that no contender inherits another's memory or warm caches."""

import functools
import gc
import io
import logging
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from genexp.core import ranks
from genexp.models import onednn
from genexp.models.memory import return_freed_memory
from tests.support.ranks import on_ranks

Pass = Callable[[], Any]
"""The work to time. It returns its answers."""

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
CORES = len(os.sched_getaffinity(0))
FSDP_RANKS = min(2, torch.cuda.device_count()) or 2


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int
    """On the largest rank: resident memory on a CPU, allocated memory on a GPU."""
    answers: Any


def measure(prepare: Callable[[], Pass], sharded: bool = False, timeout: float = 3600) -> Measurement:
    """Time the pass that `prepare` returns. `prepare` itself loads and warms up, and is not timed."""
    size = FSDP_RANKS if sharded else 1
    by_rank = on_ranks(
        size, _timed, prepare, grouped=sharded, **rank_options(size) | {"timeout": timeout}, device=DEVICE
    )
    return Measurement(
        max(rank.seconds for rank in by_rank), max(rank.peak_bytes for rank in by_rank), by_rank[0].answers
    )


def rank_options(world_size: int) -> dict[str, int]:
    return {"threads": max(1, CORES // world_size), "timeout": 3600}


def median(measurements: Sequence[Measurement]) -> Measurement:
    seconds, peaks, answers = zip(*measurements, strict=True)
    return Measurement(statistics.median(seconds), statistics.median(peaks), answers[0])


def best_batch_size(measure_at: Callable[[int], Measurement], start: int, max_size: int) -> tuple[int, Measurement]:
    """Return the fastest batch size and its measurement, found by doubling from `start`, or else by halving."""
    measure_at = functools.cache(measure_at)
    best = start = min(start, max_size)
    while best < max_size and measure_at(min(2 * best, max_size)).seconds < measure_at(best).seconds:
        best = min(2 * best, max_size)
    while 1 < best <= start and measure_at(best // 2).seconds < measure_at(best).seconds:
        best //= 2
    return best, measure_at(best)


def device_name() -> str:
    """Return the GPU's name, or the CPU's with its family and vector instructions, which a virtual CPU's name omits."""
    if DEVICE == "cuda":
        return torch.cuda.get_device_name()
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name, family = fields.get("model name", platform.machine()), fields.get("cpu family", "unknown")
    return f"{name} (family {family}, {torch.backends.cpu.get_cpu_capability()})"


def best_matrix_products() -> dict[str, float]:
    """Return the most FLOP/s that each library's float32 product reaches here, on all cores."""
    libraries = {"torch's default": torch.nn.functional.linear}
    if DEVICE == "cpu" and torch.backends.mkldnn.is_available():
        libraries["oneDNN"] = onednn.product
    rates = {}
    for name, linear in libraries.items():
        rates[name] = on_ranks(1, _best_rate, linear, **rank_options(1), device=DEVICE)[0]
    return rates


def _best_rate(linear: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> float:
    rates = []
    shapes = [(2048, 768, 3072), (1024, 2048, 2048)]
    if DEVICE == "cuda":
        shapes.append((8192, 8192, 8192))
    for rows, inner, columns in shapes:
        inputs, weight = torch.rand(rows, inner, device=DEVICE), torch.rand(columns, inner, device=DEVICE)
        product = functools.partial(linear, inputs, weight)
        rates += [2 * rows * inner * columns / _seconds(product)[0] for _ in range(10)]
    return max(rates)


def memory_bytes(field: str = "VmHWM") -> int:
    """Return the peak memory, or for any `field` of /proc/self/status other than VmHWM the current memory."""
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated() if field == "VmHWM" else torch.cuda.memory_allocated()
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _timed(prepare: Callable[[], Pass]) -> Measurement:
    sys.stderr = io.StringIO()  # lm-eval's progress bars can't all be turned off
    logging.disable(logging.WARNING)
    work = prepare()
    gc.collect()
    return_freed_memory()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    ranks.barrier()
    seconds, answers = _seconds(work)
    return Measurement(seconds, memory_bytes(), answers)


def _seconds(work: Pass) -> tuple[float, Any]:
    start = time.perf_counter()
    answers = work()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start, answers
