"""Work that all ranks do together: if it fails on one, it fails on all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar

from genexp.core import ranks
from genexp.core.errors import GenexpError, describe

T = TypeVar("T")


class Observer:
    """Told how an evaluation is going."""

    @contextmanager
    def progress(self, name: str, total: int) -> Iterator[Callable[[float], None]]:
        yield lambda _: None

    def failed(self, error: Exception) -> None:
        """Called at once on the rank that failed, while the others may still be working."""


class OtherRankError(GenexpError):
    """An evaluation failed on another rank."""


class Attempt(NamedTuple, Generic[T]):
    value: T | None
    error: Exception | None

    def agreed(self) -> T:
        """The value, unless any rank has an error. Every rank must call this."""
        try:
            messages = ranks.all_gather(self.error and describe(self.error))
        finally:
            if self.error:
                raise self.error
        for rank, message in enumerate(messages):
            if message:
                raise OtherRankError(f"rank {rank} failed: {message}")
        return self.value  # type: ignore[return-value]


def attempt(work: Callable[[], T], observer: Observer) -> Attempt[T]:
    try:
        return Attempt(work(), None)
    except Exception as error:
        observer.failed(error)
        return Attempt(None, error)
