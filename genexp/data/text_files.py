"""Opening a text file however it was saved, and reading plain text as rows."""

import bz2
import codecs
import gzip
import io
import logging
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from genexp.data import limits
from genexp.data.row import Row
from genexp.data.spec import DataSpec
from genexp.errors import GenexpError

log = logging.getLogger(__name__)

_DECOMPRESSORS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UTF8_LETTER = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|[\xe2-\xef][\x80-\xbf]{2}|\xf0[\x90-\xbf][\x80-\xbf]{2}")
# Western text has an accent here and there. Long runs of high bytes mean another script.
_OTHER_SCRIPT = re.compile(rb"[\xc0-\xff][\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]")
_CHUNK = 1 << 20


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as raw:
            head = raw.peek(8)
            opener = next((each for magic, each in _DECOMPRESSORS.items() if re.match(magic, head)), None)
            yield opener(raw) if opener else raw
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise GenexpError(f"{path}: can't be read: {error}") from None


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """The file's text, decompressed, without a byte-order mark, and with every line break as `\\n`."""
    encoding = encoding or _detect_encoding(path)
    if codecs.lookup(encoding).name == "utf-8":
        encoding = "utf-8-sig"
    with open_bytes(path) as stream:
        try:
            yield io.TextIOWrapper(stream, encoding=encoding)
        except UnicodeError as error:
            raise GenexpError(f"{path}: not valid {encoding} ({error}). Set `encoding` to the file's.") from None


def bounded_lines(stream: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(limits.MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > limits.MAX_ROW_CHARACTERS:
            raise GenexpError(f"{path}, line {number}: {limits.ROW_TOO_LARGE}")
        yield line


def read_text(path: Path, spec: DataSpec) -> Iterator[Row]:
    """Rows with one column, `text`. Blank lines separate samples and are not samples themselves."""
    with open_text(path, spec.encoding) as stream:
        lines: list[str] = []
        start = size = 0

        def sample() -> Row:
            text = "".join(lines)
            lines.clear()
            whole = spec.sample_by == "document"
            return Row({"text": text if whole else text.removesuffix("\n")}, f"{path}, line {start}", path.parent)

        for number, line in enumerate(bounded_lines(stream, path), 1):
            if line.strip() or spec.sample_by == "document":
                if not lines:
                    start, size = number, 0
                lines.append(line)
                size += len(line)
                if size > limits.MAX_ROW_CHARACTERS:
                    raise GenexpError(f"{path}, line {start}: {limits.ROW_TOO_LARGE}. Use a smaller `sample_by`.")
                if spec.sample_by != "line":
                    continue
            if lines:
                yield sample()
        if lines:
            yield sample()


def _detect_encoding(path: Path) -> str:
    with open_bytes(path) as stream:
        head = stream.read(4096)
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    line = _first_line_that_is_not_utf8(path)
    if line is None:
        return "utf-8"
    with open_bytes(path) as stream:
        for chunk in iter(lambda: stream.read(_CHUNK), b""):
            if _UTF8_LETTER.search(chunk) or _OTHER_SCRIPT.search(chunk):
                raise GenexpError(
                    f"{path}, line {line}: not valid UTF-8, and the file doesn't look like Windows-1252 either. "
                    "Set `encoding` to the file's, or save it as UTF-8."
                )
    log.warning("%s is not UTF-8: reading it as Windows-1252. Set `encoding` if that is wrong.", path)
    return "cp1252"


def _first_line_that_is_not_utf8(path: Path) -> int | None:
    decoder = codecs.getincrementaldecoder("utf-8")()
    line = 1
    with open_bytes(path) as stream:
        try:
            for chunk in iter(lambda: stream.read(_CHUNK), b""):
                decoder.decode(chunk)
                line += chunk.count(b"\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return line + error.object.count(b"\n", 0, error.start)
    return None
