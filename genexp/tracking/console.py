"""The terminal: one rank speaks, libraries go to the log, and users' text can't send control codes."""

import faulthandler
import io
import logging
import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from tqdm import tqdm

from genexp.core.secrets import scrub

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_WIDTH_WITHOUT_TERMINAL = 200

_terminal: IO[str] | None = None
"""A rank's original stderr, once its own goes to the log."""
_speaks = True


def printable(text: object) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def for_shell(path: Path) -> str:
    return shlex.quote(str(path))


def number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if 1e-3 <= abs(value) < 1e5 or value == 0 else f"{value:.3g}"
    return "" if value is None else str(value)


def say(text: str) -> None:
    if _speaks:
        with tqdm.external_write_mode(file=_errors(), nolock=True):
            print(printable(scrub(text)), flush=True)


def error(text: str) -> None:
    print(printable(scrub(f"error: {text}")), file=_errors(), flush=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    drawn = Table(box=box.SIMPLE_HEAD, title=title and Text(printable(title)), title_justify="left", pad_edge=False)
    for position, name in enumerate(columns):
        drawn.add_column(Text(printable(name)), justify="right" if position else "left", overflow="fold")
    for row in rows:
        drawn.add_row(*(Text(printable(number(cell))) for cell in row))
    if _speaks:
        Console(width=None if sys.stdout.isatty() else _WIDTH_WITHOUT_TERMINAL).print(drawn)


def progress_bar(name: str, total: int, hidden: bool = False, **options: Any) -> Any:
    """Drawn only on a terminal."""
    shape = "{desc}: {percentage:3.0f}%|{bar}| {n:.0f}/{total} [{elapsed}<{remaining}, {rate_fmt}]"
    hidden = hidden or not _speaks or not _errors().isatty()
    return tqdm(
        desc=name,
        total=total,
        file=_errors(),
        disable=hidden,
        leave=False,
        dynamic_ncols=True,
        bar_format=shape,
        **options,
    )


def set_up() -> None:
    """Print genexp's own warnings, each once, and escape what the terminal's encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("genexp")
    if not any(isinstance(handler, _Warnings) for handler in logger.handlers):
        logger.addHandler(_Warnings())


def attach_rank(log_path: Path, rank: int) -> None:
    """Send this rank's stderr and logging to its log. Only rank 0 keeps its stdout."""
    global _terminal, _speaks
    _speaks = rank == 0
    _terminal = os.fdopen(os.dup(2), "w", buffering=1, errors="replace")
    log_path.parent.mkdir(exist_ok=True)
    with log_path.open("ab") as log:
        for descriptor in (2,) if _speaks else (1, 2):
            os.dup2(log.fileno(), descriptor)
    sys.stderr = _Scrubbed(sys.stderr)
    if not _speaks:
        sys.stdout = sys.stderr
    faulthandler.enable(2)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s", stream=sys.stderr, force=True)
    logging.getLogger("genexp").setLevel(logging.INFO)
    set_up()


def write_to_log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _errors() -> IO[str]:
    return _terminal or sys.stderr


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if _speaks and message not in self._seen:
            self._seen.add(message)
            tqdm.write(printable(scrub(f"warning: {message}")), file=_errors())


class _Scrubbed:
    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(scrub(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
