"""From a file's bytes to its text, within the limits on size."""

import codecs
import io
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import charset_normalizer
from xopen import xopen

from genexp.core.errors import GenexpError
from genexp.data import limits

log = logging.getLogger(__name__)

# In order of preference. The library's own ranking reads a UTF-8 file with a few symbols as Windows-1252.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "utf_16_le"]
_MOST_CHAOS = 0.5
_SAMPLE_BYTES = 4 << 20


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Open the file as text: decompressed, without a byte-order mark, and with every line break as `\\n`."""
    name = codecs.lookup(encoding or _encoding_of(path)).name
    with _open_bytes(path) as stream:
        try:
            yield io.TextIOWrapper(stream, encoding="utf-8-sig" if name == "utf-8" else name)
        except UnicodeError as error:
            raise GenexpError(f"{path}: not valid {name} ({error}). Set `encoding` to the file's.") from None


def bounded_lines(stream: IO[str], path: Path) -> Iterator[str]:
    """Yield the lines, and raise an error for one that is too long or for too many blank ones."""
    blank = 0
    for number, line in enumerate(iter(lambda: stream.readline(limits.MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > limits.MAX_ROW_CHARACTERS:
            raise GenexpError(f"{path}, line {number}: {limits.ROW_TOO_LARGE}")
        blank = blank + 1 if line.isspace() else 0
        if blank > limits.MAX_BLANK_LINES:
            raise GenexpError(f"{path}, line {number}: over the limit of {limits.MAX_BLANK_LINES:,} blank lines")
        yield line


def _encoding_of(path: Path) -> str:
    with _open_bytes(path) as stream:
        sample = stream.read(_SAMPLE_BYTES + 1)
    if len(sample) > _SAMPLE_BYTES:
        # Cut between two characters: before an ASCII byte, at a multiple of 4 for the sake of UTF-16 and UTF-32.
        boundaries = (end for end in range(_SAMPLE_BYTES, 0, -4) if sample[end] < 0x80)
        sample = sample[: next(boundaries, _SAMPLE_BYTES)]
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    # `chaos` is the library's measure of how garbled a decoding looks. Control codes in models' outputs raise it, so
    # valid UTF-8 is accepted whatever its chaos: bytes are hardly ever valid UTF-8 by chance.
    likely = [
        match.encoding
        for match in matches
        if match.chaos < _MOST_CHAOS or match.bom or (match.encoding == "utf_8" and 0 not in sample)
    ]
    if not likely:
        raise GenexpError(f"{path}: not UTF-8, UTF-16 or Windows-1252 text. Set `encoding` to the file's.")
    encoding = min(likely, key=_ENCODINGS.index)
    if encoding == "cp1252":
        log.warning("%s is not UTF-8: reading it as Windows-1252. Set `encoding` if that is wrong.", path)
    return encoding


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        # Opened by descriptor, the stream has no name, so its content alone decides how it is unpacked.
        with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as raw:
            yield io.BufferedReader(_SizeLimitedStream(xopen(raw, "rb", threads=0), path))
    except OSError as error:
        raise GenexpError(f"{path}: can't be read: {error}") from None


class _SizeLimitedStream(io.RawIOBase):
    """A decompressed stream that raises an error once it has expanded beyond the limit."""

    def __init__(self, stream: IO[bytes], path: Path) -> None:
        self._stream, self._path = stream, path
        self._bytes_left = limits.most_expanded_bytes(path.stat().st_size)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            chunk = self._stream.read(len(buffer))
        except Exception as error:  # Every decompressor has its own type of error.
            raise OSError(error) from None
        self._bytes_left -= len(chunk)
        if self._bytes_left < 0:
            raise GenexpError(f"{self._path}: {limits.EXPANDS_TOO_FAR}")
        buffer[: len(chunk)] = chunk
        return len(chunk)
