"""Errors that a user can fix. They print as one message, without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_MOST_NAMES_LISTED = 24


class GenexpError(Exception):
    """Bad configuration or data, or a failed run."""


class Interrupted(Exception):
    """The run stopped because it was asked to, after saving a checkpoint."""


class SettingError(GenexpError):
    """A bad value under a dotted config key."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}" if self.key else self.problem

    def under(self, parent: str) -> "SettingError":
        """Return this error with `parent` put before its key."""
        return SettingError(".".join(part for part in (parent, self.key) if part), self.problem)


@contextmanager
def under_key(key: str) -> Iterator[None]:
    """Name the config section that any error within belongs to."""
    try:
        yield
    except SettingError as error:
        raise error.under(key) from None
    except GenexpError as error:
        raise SettingError(key, str(error)) from None


def unknown(kind: str, name: object, valid: Iterable[object]) -> str:
    """Return a message that `name` is not valid. It suggests the nearest valid name, or lists them if they are few."""
    names = sorted(map(str, valid))
    message = f"unknown {kind} {name!r}."
    if close_matches := get_close_matches(str(name), names, n=1):
        return f"{message} Did you mean {close_matches[0]!r}?"
    if 0 < len(names) <= _MOST_NAMES_LISTED:
        return f"{message} Choose from: {', '.join(names)}."
    return message


def describe(error: BaseException) -> str:
    """Return the error's message, after its type unless it is one of genexp's."""
    return str(error) if isinstance(error, GenexpError) else f"{type(error).__name__}: {error}"
