"""Printing to the terminal.

Only rank 0 prints, and the output of libraries goes to each rank's log. Control characters in users' data are escaped.
"""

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
_NARROWEST_COLUMN = 11

_terminal: IO[str] | None = None
"""A rank's original stderr. It is set when `attach_rank` redirects stderr to the log."""
_speaks = True


def printable(text: object) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def for_shell(path: Path) -> str:
    return shlex.quote(str(path))


def number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if 1e-3 <= abs(value) < 1e5 or value == 0 else f"{value:.3g}"
    return "" if value is None else str(value)


def signed(value: float) -> str:
    return f"+{number(float(value))}" if value >= 0 else number(float(value))


def say(text: str) -> None:
    if _speaks:
        with tqdm.external_write_mode(file=_stderr(), nolock=True):
            print(printable(scrub(text)), flush=True)


def error(text: str) -> None:
    print(printable(scrub(f"error: {text}")), file=_stderr(), flush=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    drawn = Table(box=box.SIMPLE_HEAD, title=title and Text(printable(title)), title_justify="left", pad_edge=False)
    for position, name in enumerate(columns):
        drawn.add_column(Text(printable(name)), justify="right" if position else "left", overflow="fold")
    for row in rows:
        drawn.add_row(*(Text(printable(number(cell))) for cell in row))
    if _speaks:
        # Where columns don't fit, rich narrows them to nothing. Lines that wrap are better than a blank table.
        Console(width=max(width(), _NARROWEST_COLUMN * len(columns))).print(drawn)


def width() -> int:
    return Console().width if sys.stdout.isatty() else _WIDTH_WITHOUT_TERMINAL


def progress_bar(name: str, total: int, hidden: bool = False, **options: Any) -> Any:
    """Return a tqdm bar. It is disabled unless this is rank 0 and stderr is a terminal."""
    bar_format = "{desc}: {percentage:3.0f}%|{bar}| {n:.0f}/{total} [{elapsed}<{remaining}, {rate_fmt}]"
    hidden = hidden or not _speaks or not _stderr().isatty()
    return tqdm(
        desc=name,
        total=total,
        file=_stderr(),
        disable=hidden,
        leave=False,
        dynamic_ncols=True,
        bar_format=bar_format,
        **options,
    )


def set_up() -> None:
    """Print genexp's own warnings, each once, and escape what the terminal's encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("genexp")
    if not any(isinstance(handler, _WarningPrinter) for handler in logger.handlers):
        logger.addHandler(_WarningPrinter())


def attach_rank(log_path: Path, rank: int) -> None:
    """Send this rank's stderr and logging to its log. Only rank 0 keeps its stdout."""
    global _terminal, _speaks
    _speaks = rank == 0
    _terminal = os.fdopen(os.dup(2), "w", buffering=1, errors="replace")
    log_path.parent.mkdir(exist_ok=True)
    with log_path.open("ab") as log:
        os.dup2(log.fileno(), 2)
        if not _speaks:
            os.dup2(log.fileno(), 1)
    sys.stderr = _ScrubbedStream(sys.stderr)
    if not _speaks:
        sys.stdout = sys.stderr
    faulthandler.enable(2)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s", stream=sys.stderr, force=True)
    logging.getLogger("genexp").setLevel(logging.INFO)
    set_up()


def write_to_log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _stderr() -> IO[str]:
    return _terminal or sys.stderr


class _WarningPrinter(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if _speaks and message not in self._seen:
            self._seen.add(message)
            tqdm.write(printable(scrub(f"warning: {message}")), file=_stderr())


class _ScrubbedStream:
    """A stream that removes secrets from whatever is written to it."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(scrub(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
