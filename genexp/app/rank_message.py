"""The JSON message that the supervisor writes to each rank's stdin, to tell it what to run."""

from typing import Any, Literal, NotRequired, TypedDict

from genexp.app.evaluate_command import Request
from genexp.app.serving import Serving


class RankJob(TypedDict):
    """The part that describes the job."""

    values: dict[str, Any]
    """The resolved config, secrets included."""
    folder: str
    device: Literal["cpu", "cuda"]
    secrets: list[str]
    """Texts that must not appear in a log."""
    timeout: float
    evaluate: NotRequired[Request]
    """Present if the ranks score a run's checkpoints. JSON turns it into a list."""
    serving: NotRequired[Serving | None]


class RankMessage(RankJob):
    """The job, and what the supervisor adds to it."""

    store: str
    """The path of the FileStore through which the ranks find each other."""
    parent: int
    """The supervisor's process id. A rank ends when that process is gone."""
