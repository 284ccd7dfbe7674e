"""Which checkpoints a run has, which are whole, and which to keep."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from genexp.runs import files
from genexp.runs.folder import RunFolder

INFO_NAME = "checkpoint.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    info: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.info["step"])


def checkpoint_path(run: RunFolder, step: int) -> Path:
    return run / "checkpoints" / f"checkpoint-{step}"


def open_checkpoint(path: Path) -> Checkpoint | None:
    """None unless every file that the checkpoint lists is there at its full size."""
    try:
        info = files.read_versioned(path / INFO_NAME)
        whole = all((path / name).stat().st_size == size for name, size in info["files"].items())
    except (OSError, ValueError, KeyError):
        return None
    return Checkpoint(path, info) if whole else None


def complete_checkpoints(run: RunFolder) -> list[Checkpoint]:
    """Oldest first."""
    found = map(open_checkpoint, (run / "checkpoints").glob("checkpoint-*"))
    return sorted(filter(None, found), key=lambda each: each.step)


def write_info(path: Path, info: dict[str, Any]) -> None:
    contents = (each for each in sorted(path.rglob("*")) if each.is_file() and INFO_NAME not in each.name)
    sizes = {each.relative_to(path).as_posix(): each.stat().st_size for each in contents}
    files.write_json(path / INFO_NAME, {"format_version": files.FORMAT_VERSION, **info, "files": sizes})


def prune(run: RunFolder, limit: int | None, best_step: int | None) -> None:
    """Keep the newest and the best, and as many recent scheduled ones as `limit` leaves room for."""
    newest, *older = reversed(complete_checkpoints(run))
    kept = {newest.step, best_step} - {None}
    for checkpoint in older:
        if checkpoint.info["scheduled"] and (not limit or len(kept) < limit):
            kept.add(checkpoint.step)
        if checkpoint.step not in kept:
            (checkpoint.path / INFO_NAME).unlink()  # first, so that a half-deleted checkpoint is never picked
            files.remove(checkpoint.path)


def remove_unfinished(run: RunFolder) -> None:
    for path in (run / "checkpoints").glob(".checkpoint-*"):
        files.remove(path)
