"""The scores that the `evaluate` command has added to a run. They have a record of their own, beside the run's."""

import fcntl
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from genexp.evaluation.unanswered import UNANSWERED_ROWS
from genexp.runs.folder import ADDED_SCORES, RunFolder, write_events
from genexp.runs.records import Event, Manifest, Served


@dataclass(frozen=True)
class AddedScores(RunFolder):
    """A subfolder of the run with its own events, manifest and lock. Its samples are stored with the run's."""

    manifest_name: ClassVar[str] = "record.json"

    @classmethod
    def of(cls, run: RunFolder) -> "AddedScores":
        return cls(run / ADDED_SCORES)

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.path.parent)

    def manifest_if_any(self) -> Manifest:
        return self.manifest() if self.exists() else {}

    def configs(self) -> dict[str, Any]:
        """Return the config of each evaluator that the run itself doesn't have."""
        return self.manifest_if_any().get("configs", {})

    def served(self) -> dict[str, Served]:
        """Return the evaluators whose scores came from `evaluate --serve`."""
        return self.manifest_if_any().get("served", {})

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold a short lock, so that `evaluate` can't add a step while a resume takes out the steps that it redoes."""
        with (self / ".writing").open("a") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX)
            yield

    def take_back(self, evaluators: Collection[str], step: int) -> None:
        """Remove these evaluators' scores at a step, if they have any, since more complete ones are about to follow."""
        prefixes = tuple(f"eval/{name}/" for name in evaluators)
        events = self.events()
        outdated = [event for event in events if event.step == step and not event.evaluators.isdisjoint(evaluators)]
        for event in outdated:
            for key in [key for key in event if key.startswith(prefixes)]:
                del event[key]
        if outdated:
            write_events(self / "metrics.jsonl", [event for event in events if event.evaluators])

    def samples_path(self, instance: str, step: int) -> Path:
        return self.run.samples_path(instance, step)

    def tables_path(self, instance: str, step: int) -> Path:
        return self.run.tables_path(instance, step)

    def resamples_path(self, instance: str, step: int) -> Path:
        return self.run.resamples_path(instance, step)


def all_events(run: RunFolder) -> list[Event]:
    """Return the run's events and the added ones, sorted by step.

    At the same step the run's own event comes last, so its values win.
    """
    return sorted([*AddedScores.of(run).events(), *run.events()], key=lambda event: event.step)


def fully_scored(run: RunFolder) -> set[tuple[str, int]]:
    """Return (evaluator's name, step) for every evaluation, except those with rows that a server failed on."""
    done = set()
    for event in all_events(run):
        done |= {(name, event.step) for name in event.evaluators if f"eval/{name}/{UNANSWERED_ROWS}" not in event}
    return done


def whole_manifest(run: RunFolder) -> Manifest:
    """Return the run's manifest, with the evaluators that were added to it."""
    manifest, added = run.manifest(), AddedScores.of(run).manifest_if_any()
    manifest["evaluators"] = _filled_in(manifest.get("evaluators", {}), added.get("evaluators", {}))
    manifest["presentations"] = _filled_in(manifest.get("presentations", {}), added.get("presentations", {}))
    manifest["fingerprints"] = _filled_in(manifest.get("fingerprints", {}), added.get("fingerprints", {}))
    manifest["scoring_code"] = _filled_in(manifest.get("scoring_code", {}), added.get("scoring_code", {}))
    return manifest


def _filled_in(of_run: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    """Return the run's entries, and the added ones for the names that the run lacks or has left empty."""
    return of_run | {name: entry for name, entry in added.items() if not of_run.get(name)}
