"""The record of what `evaluate` has scored after the fact. It lies beside the run's own, which it never touches."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from genexp.runs.folder import LATER, Event, RunFolder


@dataclass(frozen=True)
class LaterRecord(RunFolder):
    """Its lock keeps a second `evaluate` out. Samples go among the run's."""

    manifest_name: ClassVar[str] = "record.json"

    @classmethod
    def of(cls, run: RunFolder) -> "LaterRecord":
        return cls(run / LATER)

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.path.parent)

    def known(self, section: str) -> dict[str, Any]:
        """By evaluator: its declared metrics as `evaluators`, its `configs`, or its data's `fingerprints`."""
        return dict(self.manifest().get(section, {})) if self.exists() else {}

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Held briefly, by `evaluate` to add a step and by a resume to take out those that it redoes."""
        with (self / ".writing").open("a") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX)
            yield

    def samples_path(self, instance: str, step: int) -> Path:
        return self.run.samples_path(instance, step)

    def tables_path(self, instance: str, step: int) -> Path:
        return self.run.tables_path(instance, step)

    def resamples_path(self, instance: str, step: int) -> Path:
        return self.run.resamples_path(instance, step)


def all_events(run: RunFolder) -> list[Event]:
    """By step. Where both have scored a step, the run's own event comes last, and so counts."""
    return sorted([*LaterRecord.of(run).events(), *run.events()], key=lambda event: event["step"])


def whole_manifest(run: RunFolder) -> dict[str, Any]:
    manifest, later = run.manifest(), LaterRecord.of(run)
    for section in ("evaluators", "fingerprints"):
        own = manifest.get(section, {})
        manifest[section] = own | {name: each for name, each in later.known(section).items() if not own.get(name)}
    return manifest
