"""Where an evaluation session's progress and results go."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from genexp.evaluation.result import Result


class Recorder:
    """The base class, which records nothing. tracking/recorder.py writes to a run folder. Every rank has a recorder."""

    @contextmanager
    def progress(self, name: str, total: int) -> Iterator[Callable[[float], None]]:
        """Yield a function that takes how many more rows have been finished since its last call."""
        yield lambda _: None

    def failed(self, error: Exception) -> None:
        """Called at once on the rank that failed, while the others may still be working."""

    def record(self, step: int, results: Mapping[str, Result], selected_step: int | None = None) -> None:
        """`selected_step` is given after training, when the model holds the weights of that earlier step."""
