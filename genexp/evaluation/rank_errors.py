"""Work that all ranks do together. If it fails on one rank, it raises on all, so that none waits for ever."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from genexp.core import ranks
from genexp.core.errors import GenexpError, describe

T = TypeVar("T")


class OtherRankError(GenexpError):
    """An evaluation failed on another rank."""


class Attempt(NamedTuple, Generic[T]):
    """What some work returned or raised on this rank."""

    value: T | None
    error: Exception | None

    def value_if_no_rank_failed(self) -> T:
        """Every rank must call this."""
        try:
            messages = ranks.all_gather(self.error and describe(self.error))
        finally:
            if self.error:
                raise self.error
        for rank, message in enumerate(messages):
            if message:
                raise OtherRankError(f"rank {rank} failed: {message}")
        return self.value  # type: ignore[return-value]


def attempt(work: Callable[[], T], on_error: Callable[[Exception], None] | None = None) -> Attempt[T]:
    """Run `work`, and keep any error for later. `on_error` hears of it at once, while other ranks may still work."""
    try:
        return Attempt(work(), None)
    except Exception as error:
        if on_error:
            on_error(error)
        return Attempt(None, error)
