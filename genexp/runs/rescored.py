"""Staging a run's records with new scores: its events, its checkpoints' copies of them, its config and its results."""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from genexp.core import files, secrets
from genexp.evaluation.selection import EarlyStopping, Objective, Selection
from genexp.models.checkpoint import INFO_NAME, Checkpoint, digest_of_info, file_digest, open_checkpoint
from genexp.runs import checkpoints, replacement, resume
from genexp.runs.added_scores import AddedScores
from genexp.runs.folder import ADDED_SCORES, RunFolder, read_events, write_events
from genexp.runs.manifest import objective_of
from genexp.runs.records import Event
from genexp.runs.results import best_of, selection_of

_RECORDS = (
    "run.json",
    "config.yaml",
    "results.json",
    "metrics.jsonl",
    f"{ADDED_SCORES}/{AddedScores.manifest_name}",
    f"{ADDED_SCORES}/metrics.jsonl",
)


class NewScores(NamedTuple):
    evaluator: str
    answers_from: str
    """The evaluator whose event they go into."""
    step: int
    metrics: dict[str, float]


class StagedRun:
    """A copy of the run's records, to be changed and then put in their place all at once."""

    def __init__(self, run: RunFolder, staging_folder: Path) -> None:
        self._run = run
        self.folder = RunFolder(staging_folder)
        try:
            for name in _RECORDS:
                if (run / name).is_file():
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(run / name, self.folder / name)
        except OSError as error:
            raise files.write_error(staging_folder, error) from error

    def record_of(self, evaluator: str) -> RunFolder:
        """Return the staged record that has this evaluator's config: the run's, or that of `evaluate`."""
        added = AddedScores.of(self.folder)
        return added if evaluator in added.configs() else self.folder

    def set_config(self, evaluator: str, settings: dict[str, Any], record: RunFolder) -> None:
        settings = secrets.redact(settings)
        if isinstance(record, AddedScores) or Path(self._run.manifest()["working_folder"]) != Path.cwd():
            settings = resume.relocated({"eval": {evaluator: settings}}, Path.cwd())["eval"][evaluator]
        if isinstance(record, AddedScores):
            record.update_manifest(configs=record.configs() | {evaluator: settings})
        else:
            config = record.config()
            record.write_config(config | {"eval": config.get("eval", {}) | {evaluator: settings}})

    def set_scores(self, scores: list[NewScores], selection_changes: bool) -> None:
        for record in (self.folder, AddedScores.of(self.folder)):
            if events := record.events():
                write_events(record / "metrics.jsonl", _with_scores(events, scores))
        usable = _undamaged_checkpoints(self._run)
        for checkpoint in usable:
            self._stage_checkpoint(checkpoint, scores, {other.step for other in usable} if selection_changes else None)

    def publish(self, scores: Iterable[NewScores] = ()) -> Path:
        """Bring results.json up to date, and replace the run's files. Return the folder that keeps the old ones."""
        if results := self.folder.results():
            manifest = self.folder.manifest()
            results["metrics"] = self.folder.latest_metrics()
            results["best"] = best_of(self.folder, selection_of(self.folder), results["step"])
            results["fingerprints"], results["provenance"] = manifest["fingerprints"], manifest["provenance"]
            files.write_json(self.folder / "results.json", results)
        outdated = [self._run / name for name in _RECORDS]
        for score in scores:
            outdated += self._run.step_files(score.evaluator, score.step)
        kept_in = self._run.next_set_aside_folder()
        replacement.replace(self._run.path, outdated, kept_in)
        return kept_in

    def _stage_checkpoint(self, checkpoint: Checkpoint, scores: list[NewScores], saved_steps: set[int] | None) -> None:
        """A resume takes the events and the selection from a checkpoint, so those must not keep the old scores.

        With `saved_steps`, the steps that have a checkpoint, the selection is made anew.
        """
        info = dict(checkpoint.info)
        staged = self.folder.path / checkpoint.path.relative_to(self._run.path)
        events = self.folder.events()[: info["events"]]
        if "metrics.jsonl" in info["files"]:
            events = _with_scores(read_events(checkpoint.path / "metrics.jsonl"), scores)
            write_events(staged / "metrics.jsonl", events)
            info["files"] = info["files"] | {"metrics.jsonl": (staged / "metrics.jsonl").stat().st_size}
            info["digests"] = info["digests"] | {"metrics.jsonl": file_digest(staged / "metrics.jsonl")}
        if saved_steps is not None:
            stopping = EarlyStopping(**self.folder.config().get("early_stopping", {}))
            info["selection"] = _selection_state(objective_of(self.folder), stopping, events, saved_steps)
        if "digest" in info:
            info["digest"] = digest_of_info(info)
        files.write_json(staged / INFO_NAME, info)


def _with_scores(events: Iterable[Event], scores: list[NewScores]) -> list[Event]:
    updated_events = []
    for event in events:
        updated = event
        for score in scores:
            if score.step == event.step and score.answers_from in event.evaluators:
                prefix = f"eval/{score.evaluator}/"
                updated = Event({key: value for key, value in updated.items() if not key.startswith(prefix)})
                updated.update({prefix + name: value for name, value in score.metrics.items()})
        updated_events.append(updated)
    return updated_events


def _selection_state(
    objective: Objective | None, stopping: EarlyStopping, events: list[Event], saved_steps: set[int]
) -> Mapping[str, Any]:
    """A resumed run must be able to export its best step, so that is the best of those that have a checkpoint."""
    of_all_steps = Selection(objective, stopping)
    for event in events:
        of_all_steps.update(event.step, event)
    of_saved_steps = Selection.replay(objective, [event for event in events if event.step in saved_steps])
    return {**of_saved_steps.state(), "waited": of_all_steps.waited}


def _undamaged_checkpoints(run: RunFolder) -> list[Checkpoint]:
    undamaged = []
    for folder in checkpoints.folders_in(run.path):
        with suppress(files.DamagedError):
            undamaged.append(open_checkpoint(folder))
    return undamaged
