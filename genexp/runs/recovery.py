"""Where a run continues from. Everything is checked before anything is touched, and nothing is deleted."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from genexp.core import files
from genexp.core.errors import GenexpError
from genexp.models.checkpoint import Checkpoint, open_checkpoint
from genexp.runs import checkpoints
from genexp.runs.folder import SET_ASIDE, Event, RunFolder, read_events, write_events

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Restart:
    checkpoint: Checkpoint | None = None
    events: list[Event] = field(default_factory=list)
    """Those that came before the checkpoint."""
    damage: list[str] = field(default_factory=list)


def find_restart(run: RunFolder) -> Restart:
    """The newest checkpoint that is whole, and whose best step and events are too."""
    damage: list[str] = []
    for folder in reversed(checkpoints.folders_in(run.path)):
        try:
            checkpoint = open_checkpoint(folder)
            if (best := checkpoint.info["selection"]["best_step"]) not in (None, checkpoint.step):
                open_checkpoint(checkpoints.checkpoint_path(run.path, best))
            events = _events_before(checkpoint, run, damage)
        except files.DamagedError as error:
            damage.append(str(error))
        else:
            return Restart(checkpoint, events, list(dict.fromkeys(damage)))
    if damage:
        raise GenexpError(
            f"can't resume {run.path}: {'; '.join(dict.fromkeys(damage))}. Nothing was changed. Restore what is "
            "damaged, or start a new run with a whole checkpoint as its model.name."
        )
    return Restart()


def rewind(run: RunFolder, restart: Restart) -> None:
    """Set aside all that followed the checkpoint, because the resumed run does it again."""
    step = restart.checkpoint.step if restart.checkpoint else -1
    evaluated = {
        (key.split("/")[1], event["step"]) for event in restart.events for key in event if key.startswith("eval/")
    }
    later = [run / "results.json"]
    for instance in run.manifest()["evaluators"]:
        for each in run.sample_steps(instance):
            if (instance, each) not in evaluated:
                later += [run.samples_path(instance, each), run.tables_path(instance, each)]
    later += [folder for folder in checkpoints.folders_in(run.path) if checkpoints.step_of(folder) > step]
    record = run / "metrics.jsonl"
    if _differs(record, restart.events):
        later.append(record)
    if later := [path for path in later if path.exists()]:
        target = _set_aside(run, later)
        for problem in restart.damage:
            log.warning("%s. Going on from step %d. What came later is in %s.", problem, step, target)
    if not record.exists():
        write_events(record, restart.events)
    checkpoints.remove_unfinished(run.path)


def _events_before(checkpoint: Checkpoint, run: RunFolder, damage: list[str]) -> list[Event]:
    count, record = checkpoint.info["events"], run / "metrics.jsonl"
    events = read_events(record, strict=False)[:count]
    if "metrics.jsonl" in checkpoint.info["files"]:
        saved = read_events(checkpoint.path / "metrics.jsonl")
        if repr(saved) != repr(events):  # a NaN is not equal to itself
            damage.append(f"{record} is damaged, so the checkpoint's copy replaces it")
        return saved
    if len(events) < count:
        raise files.DamagedError(record, f"is damaged: it has only {len(events)} whole events")
    return events


def _differs(record: Path, events: list[Event]) -> bool:
    lines = record.read_bytes().splitlines(keepends=True) if record.exists() else []
    return len(lines) != len(events) or repr(read_events(record, strict=False)) != repr(events)


def _set_aside(run: RunFolder, paths: list[Path]) -> Path:
    numbers = [int(each.name) for each in (run / SET_ASIDE).glob("*") if each.name.isdecimal()]
    target = run / SET_ASIDE / str(max(numbers, default=0) + 1)
    for path in paths:
        files.move(path, target / path.relative_to(run.path))
    return target
