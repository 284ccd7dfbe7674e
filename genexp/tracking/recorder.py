"""Rank 0's record of a run: metrics.jsonl and samples first, then wandb and the console."""

import json
import logging
import resource
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch

from genexp.core import files, heartbeat, ranks
from genexp.core.errors import SettingError
from genexp.evaluation.engine import Result, logged_metrics
from genexp.evaluation.task import Task
from genexp.evaluation.teamwork import Observer
from genexp.runs import concerns
from genexp.runs.config import Objective, RunConfig
from genexp.runs.folder import Event, RunFolder
from genexp.runs.manifest import declarations, described
from genexp.tracking import console
from genexp.tracking.progress import Forecast, Progress
from genexp.tracking.wandb_mirror import WandbMirror

log = logging.getLogger(__name__)

_HEADLINE_METRICS = 2
# With more metrics than this, the last table leaves the groups to the report.
_MOST_LINES = 30


class Recorder(Observer):
    """Every rank has one and calls it alike. Only rank 0's writes."""

    def __init__(
        self,
        config: RunConfig,
        folder: RunFolder,
        device: torch.device,
        fail: Callable[[Exception], None],
        quiet: bool = False,
    ) -> None:
        """`fail` ends the rank. A `quiet` one leaves the console to Trainer."""
        self._say_line = (lambda _: None) if quiet else console.say
        self._config, self._folder, self._device, self._fail = config, folder, device, fail
        self._writes = ranks.rank() == 0
        self._hide_bars = bool(config.trainer.get("disable_tqdm"))
        self._wandb = WandbMirror(config, folder)
        self._training: Progress | None = None
        self._forecast, self._last_step = Forecast({}), 0
        self._objective: Objective | None = None
        self._started = self._window_start = time.monotonic()
        self._evaluating = 0.0
        self._rows = self._tokens = 0
        self._concerns: set[str] = set()
        self.events = 0

    def start(self, saved_values: Mapping[str, Any]) -> None:
        self.events = len(self._folder.events())
        self._wandb.start(saved_values)

    def declare(self, tasks: Sequence[Task], objective: Objective | None) -> None:
        """What only the data could tell."""
        self._objective = objective
        for task in tasks if self._writes else ():
            self._note_metrics(task.name, declarations(task.declared))
            for concern in concerns.about_overlap(task.name, task.counts | {"n": len(task.examples)}):
                log.warning("%s", concern)
        if self._writes and objective:
            self._folder.update_manifest(select=described(objective))

    def expect(self, runs: Mapping[str, int]) -> None:
        self._forecast = Forecast(runs)

    def training_data(self, counts: Mapping[str, int]) -> None:
        if self._writes:
            self._folder.update_manifest(training_data=counts)
        for concern in concerns.about_training_data(counts):
            log.warning("%s", concern)

    def abort(self, status: int) -> None:
        self._wandb.finish(status)

    @contextmanager
    def progress(self, name: str, total: int) -> Iterator[Callable[[float], None]]:
        with closing(Progress(name, total, "rows", hidden=self._hide_bars, ranks=ranks.world_size())) as progress:
            yield progress.advance

    def failed(self, error: Exception) -> None:
        self._fail(error)

    @contextmanager
    def training(self) -> Iterator[None]:
        self._started = self._window_start = time.monotonic()
        try:
            yield
        finally:
            if self._training:
                self._training.close()

    def step(self, step: int, total: int) -> None:
        heartbeat.beat()
        self._training = self._training or Progress("train", total, "steps", hidden=self._hide_bars, done=step)
        self._training.advance(step - self._training.done)
        self._forecast.stepped(step)
        self._forecast.tell(total)
        self._last_step = total

    def count(self, rows: int, tokens: int) -> None:
        self._rows += rows
        self._tokens += tokens

    def training_log(self, step: int, logs: Mapping[str, Any]) -> None:
        # Rank 0's counts stand for every rank's, which spares a collective.
        rate = ranks.world_size() / max(1e-9, time.monotonic() - self._window_start)
        event = {f"train/{name}": float(value) for name, value in logs.items()}
        if self._rows:
            event |= {"train/rows_per_second": self._rows * rate, "train/tokens_per_second": self._tokens * rate}
        self._write({"step": step, **event})
        status = f" ({self._training.status()})" if self._training else ""
        self._say_line(f"step {step}: loss {console.number(event['train/loss'])}{status}")
        self._window_start, self._rows, self._tokens = time.monotonic(), 0, 0

    def evaluation(self, step: int, results: Mapping[str, Result], **more: int) -> None:
        seconds = sum(result.metrics["seconds"] for result in results.values())
        self._evaluating += seconds
        self._window_start += seconds
        self.record(step, results, **more)
        self._forecast.evaluated({name: result.metrics["seconds"] for name, result in results.items()})
        self._forecast.tell(self._last_step)
        ranks.barrier()

    def record(self, step: int, results: Mapping[str, Result], **more: int) -> None:
        """The event comes last, so that a step is done only once its files are there."""
        if not self._writes:
            return
        with heartbeat.timed(False):
            for name, result in results.items():
                self._save(name, step, result)
                self._say(name, step, result)
            self._write({"step": step, **more, **logged_metrics(results)}, results)

    def _save(self, name: str, step: int, result: Result) -> None:
        self._note_metrics(name, declarations(result.declared))
        rows = (json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in result.samples)
        files.write_text(self._folder.samples_path(name, step), rows)
        if result.tables:
            tables = {title: table._asdict() for title, table in result.tables.items()}
            files.write_json(self._folder.tables_path(name, step), tables)
        if result.resampled:
            draws = {metric: [float(f"{each:.7g}") for each in values] for metric, values in result.resampled.items()}
            files.write_text(self._folder.resamples_path(name, step), json.dumps(draws))

    def _say(self, name: str, step: int, result: Result) -> None:
        metrics, objective = result.metrics, self._objective
        first = [objective.metric] if objective and objective.instance == name else []
        if first and first[0] not in metrics:
            raise SettingError("select", f"eval.{name} gave {list(result.declared)}, and not {first[0]!r}")
        directed = dict.fromkeys(first + [each for each, metric in result.declared.items() if metric.better])
        scores = ", ".join(f"{each} {console.number(metrics[each])}" for each in list(directed)[:_HEADLINE_METRICS])
        self._say_line(f"step {step}: {name}: {scores} ({metrics['n']} rows, {metrics['seconds']:.1f} s)")
        self._warn_once(name, metrics)

    def _note_metrics(self, name: str, declared: Mapping[str, Any]) -> None:
        known = self._folder.manifest().get("evaluators", {})
        if known.get(name) != declared:
            self._folder.update_manifest(evaluators=known | {name: declared})

    def _warn_once(self, name: str, metrics: Mapping[str, float]) -> None:
        """A share may change at every evaluation, and is then no news."""
        for concern in concerns.about_evaluator(name, metrics):
            if (kind := name + concern[-40:]) not in self._concerns:
                self._concerns.add(kind)
                log.warning("%s", concern)

    def finish(self, results: Mapping[str, Any]) -> None:
        best, metrics = results["best"], results["metrics"]
        show_best = best and self._config.mode == "train"
        rows = []
        for instance, declared in self._folder.manifest()["evaluators"].items():
            shown = [name for name in declared if len(declared) <= _MOST_LINES or not name.startswith("by/")]
            for key in filter(metrics.__contains__, (f"eval/{instance}/{name}" for name in (*shown, "n"))):
                low, high = metrics.get(f"{key}_ci_low"), metrics.get(f"{key}_ci_high")
                interval = "" if low is None else f"{console.number(low)} to {console.number(high)}"
                rows.append(
                    [
                        key.removeprefix("eval/"),
                        metrics[key],
                        interval,
                        *([best["metrics"].get(key)] if show_best else []),
                    ]
                )
        if rows:
            columns = ["metric", "final", "95% interval", *([f"selected (step {best['step']})"] if show_best else [])]
            console.table(columns, rows)
        self._wandb.summarise(results)
        self._wandb.finish(0)

    def _write(self, event: Event, results: Mapping[str, Result] | None = None) -> None:
        if not self._writes:
            return
        share = min(1.0, self._evaluating / max(1e-9, time.monotonic() - self._started))
        event |= {"run/peak_memory_gb": self._peak_bytes() / 1e9, "run/eval_time_share": share}
        self._folder.append_event(event)
        self.events += 1
        self._wandb.log(event, results or {})

    def _peak_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
