"""Counting what the ranks exchange."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch.distributed as dist


@contextmanager
def counted_collectives():
    """Yield a counter of votes, which are all-reduces, and of FSDP's all-gathers with the bytes that they deliver."""
    counts = Counter()
    # torch 2.13 renamed the all-gather that FSDP calls.
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    all_reduce, all_gather = dist.all_reduce, getattr(dist, name)

    def vote(*arguments, **options):
        counts["votes"] += 1
        return all_reduce(*arguments, **options)

    def gather(output, *arguments, **options):
        counts.update({"all-gathers": 1, "bytes": output.nbytes})
        return all_gather(output, *arguments, **options)

    with mock.patch.object(dist, "all_reduce", vote), mock.patch.object(dist, name, gather):
        yield counts
