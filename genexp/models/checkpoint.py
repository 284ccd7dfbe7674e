"""A checkpoint's record of itself, and whether it is whole. Importing this loads no torch."""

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
_BLOCKS, _BLOCK_BYTES = 64, 1 << 16


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    info: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.info["step"])


def open_checkpoint(path: Path, *, contents: bool = True) -> Checkpoint:
    """Raises DamagedError, naming the file, unless every file is as it was saved. Sizes are quicker to check."""
    info = files.read_versioned(path / INFO_NAME)
    if not isinstance(info.get("files"), dict) or info.get("digest", _info_digest(info)) != _info_digest(info):
        raise files.DamagedError(path / INFO_NAME, "has changed since it was saved")
    for name, size in info["files"].items():
        if not (path / name).is_file():
            raise files.DamagedError(path / name, "is missing")
        if (found := (path / name).stat().st_size) != size:
            raise files.DamagedError(path / name, f"is damaged: it has {found:,} bytes, and was saved with {size:,}")
        if contents and "digests" in info and _digest(path / name) != info["digests"][name]:
            raise files.DamagedError(path / name, "is damaged: it has changed since it was saved")
    return Checkpoint(path, info)


def write_info(path: Path, info: dict[str, Any]) -> None:
    contents = {each.relative_to(path).as_posix(): each for each in sorted(path.rglob("*")) if each.is_file()}
    info = {
        "format_version": files.FORMAT_VERSION,
        **info,
        "files": {name: each.stat().st_size for name, each in contents.items()},
        "digests": {name: _digest(each) for name, each in contents.items()},
    }
    files.write_json(path / INFO_NAME, info | {"digest": _info_digest(info)})


def own_files(path: Path) -> list[Path]:
    """checkpoint.json comes first, so that a half-deleted checkpoint is never picked."""
    listed: list[Path] = []
    with suppress(GenexpError, KeyError, TypeError):
        names = set(files.read_versioned(path / INFO_NAME)["files"])
        listed = [each for each in path.rglob("*") if each.relative_to(path).as_posix() in names]
    return sorted({*listed, *files.saved_files(path)}, key=lambda each: each.name != INFO_NAME)


def _digest(path: Path) -> str:
    digest, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as stream:
        for start in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
            stream.seek(start)
            digest.update(stream.read(_BLOCK_BYTES))
    return digest.hexdigest()[:16]


def _info_digest(info: dict[str, Any]) -> str:
    content = {key: value for key, value in info.items() if key != "digest"}
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
