"""A run folder. docs/run-folder.md describes its format."""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from genexp.errors import GenexpError
from genexp.runs import files

Event = dict[str, Any]

_WORK = ("metrics.jsonl", "results.json", "samples", "tables", "checkpoints", "model", "merged")
_RECORDS = ("run.json", "config.yaml", "report.html", "logs", "wandb")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def exists(self) -> bool:
        return (self / "run.json").is_file()

    def holds_work(self) -> bool:
        """Whether starting afresh here would destroy something. A run that failed during set-up holds nothing."""
        names = _WORK if self.exists() else (*_WORK, "config.yaml", "report.html")
        return any(path.is_file() or any(path.glob("*")) for path in map(self.__truediv__, names))

    def clear(self) -> None:
        for name in (*_WORK, *(_RECORDS if self.exists() else ())):
            files.remove(self / name)

    @contextmanager
    def lock(self) -> Iterator[int]:
        """Hold the folder. The lock lasts while any process keeps the descriptor, and no longer."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            stream = (self / ".lock").open("a")
        except OSError as error:
            raise GenexpError(f"can't use {self.path} as a run folder: {error}") from None
        with stream:
            try:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise GenexpError(f"{self.path} is in use by a running job") from None
            yield stream.fileno()

    def config(self) -> dict[str, Any]:
        return dict(yaml.safe_load((self / "config.yaml").read_text(encoding="utf-8")))

    def write_config(self, values: Mapping[str, Any]) -> None:
        files.write_text(self / "config.yaml", yaml.safe_dump(values, sort_keys=False, allow_unicode=True))

    def manifest(self) -> dict[str, Any]:
        if not self.exists():
            raise GenexpError(f"{self.path} is not a run folder: it has no run.json")
        return files.read_versioned(self / "run.json")

    def update_manifest(self, **values: Any) -> None:
        before = self.manifest() if self.exists() else {"format_version": files.FORMAT_VERSION}
        files.write_json(self / "run.json", before | values)

    def results(self) -> dict[str, Any] | None:
        return files.read_versioned(self / "results.json") if (self / "results.json").is_file() else None

    def events(self) -> list[Event]:
        path = self / "metrics.jsonl"
        lines = path.read_text(encoding="utf-8").split("\n") if path.is_file() else []
        return [json.loads(line) for line in lines[:-1]]  # a last line with no break was cut off by a crash

    def append_event(self, event: Event) -> None:
        path = self / "metrics.jsonl"
        try:
            with path.open("a", encoding="utf-8") as stream:
                stream.write(json.dumps(event) + "\n")
                stream.flush()
                os.fsync(stream.fileno())
        except OSError as error:
            raise files.write_error(path, error) from error

    def latest_metrics(self, step: int | None = None) -> dict[str, float]:
        """Each evaluation metric's last value, or its value at `step`."""
        events = (event for event in self.events() if step in (None, event.get("selected_step", event["step"])))
        return {key: value for event in events for key, value in event.items() if key.startswith("eval/")}

    def samples_path(self, instance: str, step: int) -> Path:
        return self.path / "samples" / instance / f"step-{step}.jsonl"

    def tables_path(self, instance: str, step: int) -> Path:
        return self.path / "tables" / instance / f"step-{step}.json"

    def sample_steps(self, instance: str) -> list[int]:
        return sorted(map(_step_of, (self.path / "samples" / instance).glob("step-*.jsonl")))

    def samples(self, instance: str, step: int, every: int = 1) -> list[dict[str, Any]]:
        with self.samples_path(instance, step).open(encoding="utf-8", newline="\n") as stream:
            return [json.loads(line) for number, line in enumerate(stream) if number % every == 0]

    def rewind(self, events: int) -> None:
        """Forget all that followed the first `events` events, because a resumed run does it again."""
        kept = self.events()[:events]
        files.remove(self / "results.json")
        files.write_text(self / "metrics.jsonl", (json.dumps(event) + "\n" for event in kept))
        evaluated = {(key.split("/")[1], event["step"]) for event in kept for key in event if key.startswith("eval/")}
        for path in (*self.path.glob("samples/*/step-*"), *self.path.glob("tables/*/step-*")):
            if (path.parent.name, _step_of(path)) not in evaluated:
                path.unlink()


def runs_in(sweep: Path) -> list[RunFolder]:
    """A sweep's jobs, in the order they were launched."""
    runs = [RunFolder(path.parent) for path in sweep.rglob("run.json")]
    if not runs:
        raise GenexpError(f"{sweep} is neither a run folder nor a sweep folder: there is no run.json in it")
    return sorted(runs, key=lambda run: (len(run.path.name), run.path))


def _step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))
