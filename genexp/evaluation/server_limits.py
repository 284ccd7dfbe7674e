"""Keeping to a server's limit of requests at a time, over all ranks together."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from genexp.core import ranks


class Server(Protocol):
    concurrency: int
    outage: str | None


class AsksServer:
    """A base class for an evaluator whose `score` sends a request to a server."""

    @property
    def server(self) -> Server:
        raise NotImplementedError


def own_share(concurrency: int) -> int:
    """How many requests this rank may have open during its turn."""
    share, remainder = divmod(concurrency, ranks.world_size())
    return max(1, share + (ranks.rank() < remainder))


@contextmanager
def own_turn(server: Server) -> Iterator[None]:
    """Every rank must enter this. Where there are more ranks than `concurrency`, that many are inside at a time."""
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
    """Wait for all ranks. Later ones learn of an outage here, so they don't each sit out their retries."""
    server.outage = next(filter(None, ranks.all_gather(server.outage)), None)
