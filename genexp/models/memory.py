"""Measuring a rank's free memory, recognising out-of-memory errors, and giving memory back to the system."""

import ctypes
import mmap
import os
import re
from pathlib import Path

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")
# Only torch's GPU allocator raises OutOfMemoryError. cuBLAS can't even create its handle without memory.
_OUT_OF_MEMORY = re.compile(
    "can't allocate memory|not enough memory|(CUDA|HIP)[\\w ]*:? out of memory|cudaErrorMemoryAllocation"
    "|_ALLOC(ATION)?_FAILED|CUBLAS_STATUS_NOT_INITIALIZED"
)


def free_bytes(device: torch.device) -> int:
    """Return how much this rank may still allocate. The ranks of a node share its CPU memory equally."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = min(psutil.virtual_memory().available, _free_in_container())
    return int(free) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def return_freed_memory() -> None:
    """Make glibc give freed memory back to the system. Otherwise a rank grows from one evaluation to the next."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def drop_pages(tensor: torch.Tensor) -> None:
    """Give up the memory of a tensor that is no longer needed.

    A tensor that maps a file would otherwise keep its memory until the whole file is closed.
    """
    # Only pages that lie wholly inside the tensor may go, so the start is rounded up and the length down.
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0 and tensor.is_contiguous():
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def _free_in_container() -> float:
    """Return the bytes left under the cgroup's memory limit, or infinity if there is no limit."""
    try:
        limit = int((_CGROUP / "memory.max").read_text())
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return limit - int(usage["anon"])
    except (OSError, ValueError, KeyError):
        return float("inf")
