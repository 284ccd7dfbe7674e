"""Finding the checkpoint that a run resumes from, and rewinding the run folder to it. Nothing saved is deleted."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from genexp.core import files
from genexp.core.errors import GenexpError
from genexp.models.checkpoint import Checkpoint, open_checkpoint
from genexp.runs import checkpoints
from genexp.runs.added_scores import AddedScores, whole_manifest
from genexp.runs.folder import RunFolder, read_events, write_events
from genexp.runs.records import Event, evaluated_in

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Restart:
    """The point that a run continues from. By default that is the very start."""

    step: int = -1
    """The last step that is kept."""
    events: list[Event] = field(default_factory=list)
    """The events that are kept."""
    checkpoint: Checkpoint | None = None
    later_checkpoints: list[Path] = field(default_factory=list)
    """Checkpoints after `step`, which couldn't be used."""
    damage: list[str] = field(default_factory=list)
    """What is wrong with any later checkpoint, or with the events."""


def find_restart(run: RunFolder) -> Restart:
    """Return the newest usable checkpoint, without changing the folder.

    A checkpoint is usable if it is undamaged, and so are the events up to it and the best checkpoint that it names.
    """
    damage: list[str] = []
    for folder in reversed(checkpoints.folders_in(run.path)):
        try:
            checkpoint = open_checkpoint(folder)
            best_step = checkpoint.info["selection"]["best_step"]
            if best_step not in (None, checkpoint.step):
                open_checkpoint(checkpoints.checkpoint_path(run.path, best_step))
            events = _events_before(checkpoint, run, damage)
        except files.DamagedError as error:
            damage.append(str(error))
        else:
            later = [path for path in checkpoints.folders_in(run.path) if checkpoints.step_of(path) > checkpoint.step]
            return Restart(checkpoint.step, events, checkpoint, later, list(dict.fromkeys(damage)))
    if damage:
        raise GenexpError(
            f"can't resume {run.path}: {'; '.join(dict.fromkeys(damage))}. Nothing was changed. Restore what is "
            "damaged, or start a new run with a whole checkpoint as its model.name."
        )
    return Restart()


def rewind(run: RunFolder, restart: Restart) -> None:
    """Set aside the events, samples and results that followed the restart, because the run does those steps again."""
    added = AddedScores.of(run)
    with added.writing() if added.exists() else nullcontext():
        kept_events = {run / "metrics.jsonl": restart.events}
        if added.exists():
            events = read_events(added / "metrics.jsonl", strict=False)
            kept_events[added / "metrics.jsonl"] = [event for event in events if event.step <= restart.step]

        if outdated := _outdated_files(run, kept_events) + restart.later_checkpoints:
            target = _set_aside(run, outdated)
            for problem in restart.damage:
                log.warning("%s. Going on from step %d. What came later is in %s.", problem, restart.step, target)
        for path, events in kept_events.items():
            if not path.exists():
                write_events(path, events)
    checkpoints.remove_unfinished(run.path)


def _outdated_files(run: RunFolder, kept_events: dict[Path, list[Event]]) -> list[Path]:
    """Return the files to set aside. `kept_events` maps each file of events to the events that stay in it."""
    kept = evaluated_in(event for events in kept_events.values() for event in events)
    paths = [run / "results.json"]
    for name in whole_manifest(run)["evaluators"]:
        for step in run.sample_steps(name):
            if (name, step) not in kept:
                paths += run.step_files(name, step)
    paths += [path for path, events in kept_events.items() if _differs(path, events)]
    return [path for path in paths if path.exists()]


def _events_before(checkpoint: Checkpoint, run: RunFolder, damage: list[str]) -> list[Event]:
    """Return the events up to the checkpoint, from its own copy if it has one. Add any problem to `damage`."""
    count = checkpoint.info["events"]
    events_path = run / "metrics.jsonl"
    events = read_events(events_path, strict=False)[:count]
    if "metrics.jsonl" in checkpoint.info["files"]:
        saved = read_events(checkpoint.path / "metrics.jsonl")
        if repr(saved) != repr(events):  # The texts are compared, because NaN is not equal to itself.
            damage.append(f"{events_path} is damaged, so the checkpoint's copy replaces it")
        return saved
    if len(events) < count:
        raise files.DamagedError(events_path, f"is damaged: it has only {len(events)} whole events")
    return events


def _differs(events_path: Path, events: list[Event]) -> bool:
    """Whether the file holds anything but exactly these events."""
    lines = events_path.read_bytes().splitlines(keepends=True) if events_path.exists() else []
    return len(lines) != len(events) or repr(read_events(events_path, strict=False)) != repr(events)


def _set_aside(run: RunFolder, paths: list[Path]) -> Path:
    """Move the paths into a new numbered folder under set_aside/, and return that folder."""
    target = run.next_set_aside_folder()
    for path in paths:
        files.move(path, target / path.relative_to(run.path))
    return target
