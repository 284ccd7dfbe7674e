"""Which checkpoints a run has, and which to keep."""

import re
from contextlib import suppress
from pathlib import Path

from genexp.core import files
from genexp.models.checkpoint import Checkpoint, open_checkpoint, own_files
from genexp.runs.folder import RunFolder


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"checkpoint-{step}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("checkpoint-"))


def folders_in(run: Path) -> list[Path]:
    """Return the checkpoint folders that genexp wrote, complete or not, oldest first."""
    named = (path for path in (run / "checkpoints").glob("*") if re.fullmatch(r"checkpoint-\d+", path.name))
    return sorted(filter(own_files, named), key=step_of)


def complete_checkpoints(run: Path) -> list[Checkpoint]:
    """Return the complete checkpoints, oldest first. Their files' contents are not verified."""
    checkpoints = []
    for folder in folders_in(run):
        with suppress(files.DamagedError):
            checkpoints.append(open_checkpoint(folder, contents=False))
    return checkpoints


def note_saved(run: RunFolder, step: int) -> None:
    """Record that the step has a checkpoint, so that `evaluate` knows of it also once it is rotated away."""
    run.update_manifest(checkpoint_steps=sorted({*run.manifest().get("checkpoint_steps", ()), step}))


def prune(run: Path, limit: int | None, best_step: int | None) -> None:
    """Delete old checkpoints. The newest and the best stay, and as many recent scheduled ones as `limit` allows."""
    newest, *older = reversed(complete_checkpoints(run))
    kept = {newest.step, best_step} - {None}
    for checkpoint in older:
        if checkpoint.info["scheduled"] and (not limit or len(kept) < limit):
            kept.add(checkpoint.step)
        if checkpoint.step not in kept:
            files.remove_files(files.or_its_link(checkpoint.path, own_files(checkpoint.path)), run)


def remove_unfinished(run: Path) -> None:
    for path in (run / "checkpoints").glob(".checkpoint-*.partial"):
        files.remove(path)
