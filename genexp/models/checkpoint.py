"""Writing a checkpoint's checkpoint.json, which lists its files, and checking the files against that list.

Importing this loads no torch.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from genexp.core import files
from genexp.core.errors import GenexpError

INFO_NAME = "checkpoint.json"

# A larger file is hashed in this many evenly spaced blocks, so that checking takes the same time for any model.
_BLOCKS = 64
_BLOCK_BYTES = 64 * 1024


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    info: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.info["step"])


def open_checkpoint(path: Path, *, contents: bool = True) -> Checkpoint:
    """Return the checkpoint, or raise a DamagedError that names a file that has changed since it was saved.

    With `contents=False` only the files' sizes are checked, which is quicker.
    """
    info = files.read_versioned(path / INFO_NAME)
    digest_differs = "digest" in info and info["digest"] != digest_of_info(info)
    if digest_differs or not isinstance(info.get("files"), dict):
        raise files.DamagedError(path / INFO_NAME, "has changed since it was saved")
    for name, saved_size in info["files"].items():
        file = path / name
        if not file.is_file():
            raise files.DamagedError(file, "is missing")
        size = file.stat().st_size
        if size != saved_size:
            raise files.DamagedError(file, f"is damaged: it has {size:,} bytes, and was saved with {saved_size:,}")
        if contents and "digests" in info and file_digest(file) != info["digests"][name]:
            raise files.DamagedError(file, "is damaged: it has changed since it was saved")
    return Checkpoint(path, info)


def write_info(path: Path, info: dict[str, Any]) -> None:
    """Write checkpoint.json, with `info` and the size and digest of every file that is in the folder by now."""
    contents = {file.relative_to(path).as_posix(): file for file in sorted(path.rglob("*")) if file.is_file()}
    info = {
        "format_version": files.FORMAT_VERSION,
        **info,
        "files": {name: file.stat().st_size for name, file in contents.items()},
        "digests": {name: file_digest(file) for name, file in contents.items()},
    }
    files.write_json(path / INFO_NAME, info | {"digest": digest_of_info(info)})


def own_files(path: Path) -> list[Path]:
    """Return the files in a checkpoint folder that genexp wrote, in the order in which to delete them.

    checkpoint.json comes first, so that a half-deleted checkpoint is never taken for a complete one.
    """
    listed: list[Path] = []
    with suppress(GenexpError, KeyError, TypeError):
        names = set(files.read_versioned(path / INFO_NAME)["files"])
        listed = [file for file in path.rglob("*") if file.relative_to(path).as_posix() in names]
    return sorted({*listed, *files.saved_files(path)}, key=lambda file: file.name != INFO_NAME)


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    size = path.stat().st_size
    with path.open("rb") as stream:
        for start in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
            stream.seek(start)
            digest.update(stream.read(_BLOCK_BYTES))
    return digest.hexdigest()[:16]


def digest_of_info(info: dict[str, Any]) -> str:
    content = {key: value for key, value in info.items() if key != "digest"}
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
