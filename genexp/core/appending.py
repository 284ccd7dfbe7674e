"""Files that grow line by line. A full disk or a crash may cut the last line short, and must cost nothing else."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from genexp.core.files import write_error


def append_line(path: Path, line: str) -> None:
    """Add one line, in place of any unfinished one that ends the file. Several processes may do this at once."""
    try:
        with path.open("a+b", buffering=0) as stream:
            fcntl.flock(stream, fcntl.LOCK_EX)
            whole_size = _size_of_whole_lines(stream)
            stream.truncate(whole_size)
            try:
                unwritten = memoryview(f"{line}\n".encode())
                while unwritten:  # a disk that is nearly full takes only a part
                    unwritten = unwritten[stream.write(unwritten) :]
                os.fsync(stream.fileno())
            except OSError:
                with suppress(OSError):
                    stream.truncate(whole_size)
                raise
    except OSError as error:
        raise write_error(path, error) from error


def whole_lines(path: Path) -> list[bytes]:
    """Return the file's lines without their line breaks. A last line that has none is unfinished, and is left out."""
    return path.read_bytes().split(b"\n")[:-1] if path.is_file() else []


def _size_of_whole_lines(stream: BinaryIO) -> int:
    size = stream.seek(0, os.SEEK_END)
    if size == 0:
        return 0
    stream.seek(size - 1)
    if stream.read(1) == b"\n":
        return size
    stream.seek(0)
    return stream.read().rfind(b"\n") + 1
