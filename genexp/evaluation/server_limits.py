"""Evaluators that ask a server while they score, within its `concurrency`."""

from genexp.backends.concurrency import Server


class AsksServer:
    """A base class for an evaluator whose `score` sends a request to a server."""

    @property
    def server(self) -> Server:
        raise NotImplementedError
