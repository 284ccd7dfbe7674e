"""What the predict step asks of a back end. A new one implements these two protocols, and no evaluator changes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

from genexp.core.requests import Encoded, Generate, Generation, Likelihood


class Model(Protocol):
    """What an evaluator's `predict` is handed. Results come in the order of the requests.

    A model whose single requests can fail gives a placeholder for each, and has the attribute `failures`. That maps
    the request's `index` to the reason, so that the row counts as failed whatever `predict` makes of the placeholder.
    """

    paths: list[str]
    """How the answers were computed, for the log."""

    def generate(self, prompts: Sequence[Encoded], options: Generate) -> list[Generation]: ...

    def loglikelihood(self, groups: Sequence[Sequence[Encoded]]) -> list[list[Likelihood]]: ...

    def classify(self, texts: Sequence[Encoded]) -> list[list[Any]]: ...


class Backend(Protocol):
    reproducible: bool
    """Whether requests must come in batches that the data alone fixes."""

    def serve(
        self, name: str, batch_size: int | Literal["auto"], advance: Callable[[float], None]
    ) -> AbstractContextManager[Model]:
        """Hold what answering needs, such as gathered weights, for one evaluator's pass.

        All ranks enter and leave this together, and in between never wait for each other's results. The model calls
        `advance` with each number of requests that it finishes.
        """
        ...
