"""Where a run continues from. Everything is checked before anything is touched, and nothing is deleted."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from genexp.core import files
from genexp.core.errors import GenexpError
from genexp.models.checkpoint import Checkpoint, open_checkpoint
from genexp.runs import checkpoints
from genexp.runs.folder import SET_ASIDE, Event, RunFolder, evaluated_in, read_events, write_events
from genexp.runs.later import LaterRecord, whole_manifest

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
    added = LaterRecord.of(run)
    with added.writing() if added.exists() else nullcontext():
        _rewind(run, restart, added)
    checkpoints.remove_unfinished(run.path)


def _rewind(run: RunFolder, restart: Restart, added: LaterRecord) -> None:
    step = restart.checkpoint.step if restart.checkpoint else -1
    still_true = [event for event in read_events(added / "metrics.jsonl", strict=False) if event["step"] <= step]
    evaluated = evaluated_in([*restart.events, *still_true])
    later = [run / "results.json"]
    for instance in whole_manifest(run)["evaluators"]:
        for each in run.sample_steps(instance):
            if (instance, each) not in evaluated:
                later += run.step_files(instance, each)
    later += [folder for folder in checkpoints.folders_in(run.path) if checkpoints.step_of(folder) > step]
    records = {run / "metrics.jsonl": restart.events} | (
        {added / "metrics.jsonl": still_true} if added.exists() else {}
    )
    later += [path for path, events in records.items() if _differs(path, events)]
    if later := [path for path in later if path.exists()]:
        target = set_aside(run, later)
        for problem in restart.damage:
            log.warning("%s. Going on from step %d. What came later is in %s.", problem, step, target)
    for path, events in records.items():
        if not path.exists():
            write_events(path, events)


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


def set_aside(run: RunFolder, paths: list[Path]) -> Path:
    numbers = [int(each.name) for each in (run / SET_ASIDE).glob("*") if each.name.isdecimal()]
    target = run / SET_ASIDE / str(max(numbers, default=0) + 1)
    for path in paths:
        files.move(path, target / path.relative_to(run.path))
    return target
