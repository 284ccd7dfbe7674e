"""Keeping the requests that all ranks together have open at a server within its `concurrency`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from genexp.core import ranks


class Server(Protocol):
    concurrency: int
    outage: str | None
    """Why the server is taken to be down, or None while it answers."""


def own_share(concurrency: int) -> int:
    """Return how many requests this rank may have open during its turn."""
    share, remainder = divmod(concurrency, ranks.world_size())
    if ranks.rank() < remainder:
        share += 1
    return max(1, share)


@contextmanager
def own_turn(server: Server) -> Iterator[None]:
    """Wait for this rank's turn at the server, which `concurrency` ranks have at a time. Every rank must enter this."""
    server.outage = None  # each evaluation tries afresh
    turn = ranks.rank() // server.concurrency
    last_turn = math.ceil(ranks.world_size() / server.concurrency) - 1
    for _ in range(turn):
        _end_turn(server)
    try:
        yield
    finally:
        for _ in range(turn, last_turn):
            _end_turn(server)


def _end_turn(server: Server) -> None:
    """Wait for all ranks, and share any outage, so that ranks with a later turn don't spend time on retries."""
    outages = [outage for outage in ranks.all_gather(server.outage) if outage]
    server.outage = outages[0] if outages else None
