"""Reading and writing the files of a run folder. docs/run-folder.md describes their format."""

import fcntl
import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Unpack, cast

import yaml

from genexp import compat
from genexp.core import files
from genexp.core.appending import append_line, whole_lines
from genexp.core.errors import GenexpError
from genexp.evaluation.sample import Sample
from genexp.runs import replacement
from genexp.runs.records import Event, Manifest, Parent, Results, metrics_in

SET_ASIDE = "set_aside"
ADDED_SCORES = "evaluated_later"
TRAINING_KEYS = "training.keys"
_LOCK_TRIES = 10

# config.yaml starts and ends with these lines, so that a truncated file is noticed even if it is valid YAML.
_CONFIG_START = "# The resolved config of a genexp run.\n"
_CONFIG_END = "# End of the config.\n"


@dataclass(frozen=True)
class RunFolder:
    path: Path
    manifest_name: ClassVar[str] = "run.json"

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def exists(self) -> bool:
        return (self / self.manifest_name).is_file()

    def is_genexps(self) -> bool:
        """Whether this is a run of genexp's. Other programs write a run.json too, and `rescore` makes copies of one."""
        if self.path.parent.name == SET_ASIDE or self.path.name in (replacement.STAGING, replacement.READY):
            return False
        values = files.read_json(self / "run.json")
        return isinstance(values, dict) and {"format_version", "wandb_id"} <= values.keys()

    def holds_run(self, run_id: str) -> bool:
        """Whether the run with this `wandb_id` is here. A moved run keeps its id, and one that replaces it doesn't."""
        with suppress(GenexpError):
            return self.exists() and self.is_genexps() and self.manifest()["wandb_id"] == run_id
        return False

    def find_parent(self, parent: Parent) -> "RunFolder | None":
        """Return the parent where it was, or where it is if both runs were moved together. None if it is in neither."""
        for path in (Path(parent["path"]), self.path.resolve() / parent["relative_path"]):
            folder = RunFolder(path.resolve())
            if folder.holds_run(parent["id"]):
                return folder
        return None

    @contextmanager
    def lock(self) -> Iterator[int]:
        """Lock the folder, and yield the lock's file descriptor. The lock lasts while any process keeps that open."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            stream = (self / ".lock").open("a")
        except OSError as error:
            raise GenexpError(f"can't use {self.path} as a run folder: {error}") from None
        with stream:
            for _ in range(_LOCK_TRIES):  # Another process's `is_locked` may hold the lock for an instant.
                with suppress(BlockingIOError):
                    fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.02)
            else:
                raise GenexpError(f"{self.path} is in use by a running job")
            yield stream.fileno()

    def is_locked(self) -> bool:
        try:
            with (self / ".lock").open() as stream:
                fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def config(self) -> dict[str, Any]:
        path = self / "config.yaml"
        try:
            text = path.read_text(encoding="utf-8")
            values = yaml.safe_load(text)
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise files.DamagedError(path, f"is damaged: {str(error).splitlines()[0]}") from None
        lacks_end = not text.endswith("\n") or (text.startswith(_CONFIG_START) and _CONFIG_END not in text)
        if lacks_end or not isinstance(values, dict):
            raise files.DamagedError(path, "is damaged: its end is missing")
        return values

    def write_config(self, values: Mapping[str, Any]) -> None:
        text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        files.write_text(self / "config.yaml", [_CONFIG_START, text, _CONFIG_END])

    def manifest(self) -> Manifest:
        if not self.exists():
            raise GenexpError(f"{self.path} is not a run folder: it has no run.json")
        # Every reader starts here, so none sees half of a `rescore` that was killed.
        replacement.finish(self.path)
        return cast(Manifest, files.read_versioned(self / self.manifest_name))

    def write_manifest(self, **values: Unpack[Manifest]) -> None:
        files.write_json(self / self.manifest_name, {"format_version": files.FORMAT_VERSION, **values})

    def update_manifest(self, **values: Unpack[Manifest]) -> None:
        self.write_manifest(**self.manifest() | values)

    def results(self) -> Results | None:
        """Return None unless the run has finished."""
        path = self / "results.json"
        return cast(Results, files.read_versioned(path)) if path.is_file() else None

    def events(self) -> list[Event]:
        return read_events(self / "metrics.jsonl")

    def append_event(self, event: Event) -> None:
        append_line(self / "metrics.jsonl", json.dumps(event))

    def latest_metrics(self, step: int | None = None) -> dict[str, float]:
        return metrics_in(self.events(), step)

    def step_files(self, instance: str, step: int) -> list[Path]:
        """Return the paths of one evaluation's files. Here and below, `instance` is the evaluator's name."""
        return [
            self.samples_path(instance, step),
            self.tables_path(instance, step),
            self.resamples_path(instance, step),
            self.own_log_path(instance, step),
        ]

    def own_log_path(self, instance: str, step: int) -> Path:
        """Return where an Inspect task's log lies."""
        return self.samples_path(instance, step).with_suffix(".eval")

    def resamples_path(self, instance: str, step: int) -> Path:
        return self.path / "resamples" / instance / f"step-{step}.json"

    def samples_path(self, instance: str, step: int) -> Path:
        return self.path / "samples" / instance / f"step-{step}.jsonl"

    def tables_path(self, instance: str, step: int) -> Path:
        return self.path / "tables" / instance / f"step-{step}.json"

    def sample_steps(self, instance: str) -> list[int]:
        numbers = (path.stem.removeprefix("step-") for path in (self / "samples" / instance).glob("step-*.jsonl"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def samples(self, instance: str, step: int) -> list[Sample]:
        path = self.samples_path(instance, step)
        try:
            with path.open(encoding="utf-8", newline="\n") as stream:
                return [Sample(json.loads(line)) for line in stream]
        except (OSError, ValueError, TypeError) as error:
            raise files.DamagedError(path, f"is damaged: {error}") from None

    def next_set_aside_folder(self) -> Path:
        numbers = [int(folder.name) for folder in (self / SET_ASIDE).glob("*") if folder.name.isdecimal()]
        return self / SET_ASIDE / str(max(numbers, default=0) + 1)

    def wandb_folders(self) -> list[Path]:
        """Return this run's wandb folders. There is one for each time that the run was started."""
        return sorted((self / "wandb").glob(f"*run-*-{self.manifest()['wandb_id']}"))


def read_events(path: Path, strict: bool = True) -> list[Event]:
    """Read a file of events. A damaged line is an error if `strict`, and otherwise ends the list."""
    events = []
    for number, line in enumerate(whole_lines(path), 1):
        try:
            event = Event(json.loads(compat.without_torn_start(line)))
            event["step"] = event.step  # This raises if the step is missing or is not a number.
        except (ValueError, TypeError, KeyError):
            if strict:
                raise files.DamagedError(path, f"is damaged in line {number}") from None
            break
        events.append(event)
    return events


def write_events(path: Path, events: Iterable[Event]) -> None:
    files.write_text(path, (json.dumps(event) + "\n" for event in events))


def runs_in(sweep: Path) -> list[RunFolder]:
    """Return the run folders of a sweep's jobs, in the order in which they were launched."""
    folders = (RunFolder(path.parent) for path in sweep.rglob("run.json"))
    runs = [folder for folder in folders if folder.is_genexps()]
    if not runs:
        raise GenexpError(f"{sweep} is neither a run folder nor a sweep folder: there is no run.json in it")
    return sorted(runs, key=lambda run: (len(run.path.name), run.path))
