"""Writing files so that a crash leaves the old version or the new one, never half of either."""

import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from genexp.errors import GenexpError

FORMAT_VERSION = 1


def write_text(path: Path, text: str | Iterable[str]) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
            stream.writelines([text] if isinstance(text, str) else text)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    except OSError as error:
        if partial.is_file():
            partial.unlink()
        raise write_error(path, error) from error


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_versioned(path: Path) -> dict[str, Any]:
    values: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
    if values.get("format_version", 0) > FORMAT_VERSION:
        raise GenexpError(f"{path} has format version {values['format_version']}. Upgrade genexp to open it.")
    return values


def partial_folder(path: Path) -> Path:
    """Where `path` is assembled before `publish_folder` gives it its name."""
    return path.with_name(f".{path.name}.partial")


def publish_folder(path: Path) -> None:
    partial, replaced = partial_folder(path), path.with_name(f".{path.name}.replaced")
    for each in (*partial.rglob("*"), partial):
        _sync(each)
    if path.exists():
        remove(replaced)
        path.rename(replaced)
    partial.rename(path)
    _sync(path.parent)
    remove(replaced)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_error(path: Path, cause: BaseException) -> GenexpError:
    existing = next(each for each in path.absolute().parents if each.exists())
    free = shutil.disk_usage(existing).free
    return GenexpError(f"can't write {path}: {cause}. Is the disk full? It has {free / 1e6:,.0f} MB free.")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
