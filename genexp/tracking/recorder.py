"""Rank 0's record of a run: metrics.jsonl and samples first, then wandb and the console."""

import json
import logging
import resource
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from genexp.core import files, heartbeat, ranks
from genexp.evaluation.engine import Result, logged_metrics
from genexp.evaluation.teamwork import Observer
from genexp.runs import concerns
from genexp.runs.config import RunConfig
from genexp.runs.folder import Event, RunFolder
from genexp.tracking import console
from genexp.tracking.wandb_mirror import WandbMirror

log = logging.getLogger(__name__)

_HEADLINE_METRICS = 2


class Recorder(Observer):
    """Every rank has one and calls it alike. Only rank 0's writes."""

    def __init__(
        self, config: RunConfig, folder: RunFolder, device: torch.device, fail: Callable[[Exception], None]
    ) -> None:
        """`fail` ends the rank."""
        self._config, self._folder, self._device, self._fail = config, folder, device, fail
        self._writes = ranks.rank() == 0
        self._hide_bars = bool(config.trainer.get("disable_tqdm"))
        self._wandb = WandbMirror(config, folder)
        self._bar: Any = None
        self._started = self._window_start = time.monotonic()
        self._evaluating = 0.0
        self._rows = self._tokens = 0
        self._concerns: set[str] = set()
        self.events = 0

    def start(self, saved_values: Mapping[str, Any]) -> None:
        self.events = len(self._folder.events())
        self._wandb.start(saved_values)

    def training_data(self, counts: Mapping[str, int]) -> None:
        if self._writes:
            self._folder.update_manifest(training_data=counts)
        for concern in concerns.about_training_data(counts):
            log.warning("%s", concern)

    def abort(self, status: int) -> None:
        self._wandb.finish(status)

    @contextmanager
    def progress(self, name: str, total: int) -> Iterator[Callable[[float], None]]:
        def advance(amount: float) -> None:
            bar.update(min(amount, total - bar.n))

        with console.progress_bar(name, total, self._hide_bars) as bar:
            yield advance

    def failed(self, error: Exception) -> None:
        self._fail(error)

    @contextmanager
    def training(self) -> Iterator[None]:
        self._started = self._window_start = time.monotonic()
        try:
            yield
        finally:
            if self._bar is not None:
                self._bar.close()

    def step(self, step: int, total: int) -> None:
        heartbeat.beat()
        if self._bar is None:
            self._bar = console.progress_bar("train", total, self._hide_bars, initial=step)
        self._bar.update(step - self._bar.n)

    def count(self, rows: int, tokens: int) -> None:
        self._rows += rows
        self._tokens += tokens

    def training_log(self, step: int, logs: Mapping[str, Any]) -> None:
        # Rank 0's counts stand for every rank's, which spares a collective.
        rate = ranks.world_size() / max(1e-9, time.monotonic() - self._window_start)
        event = {f"train/{name}": float(value) for name, value in logs.items()}
        event |= {"train/rows_per_second": self._rows * rate, "train/tokens_per_second": self._tokens * rate}
        self._write({"step": step, **event})
        console.say(f"step {step}: loss {console.number(event['train/loss'])}")
        self._window_start, self._rows, self._tokens = time.monotonic(), 0, 0

    def evaluation(self, step: int, results: Mapping[str, Result], **more: int) -> None:
        seconds = sum(result.metrics["seconds"] for result in results.values())
        self._evaluating += seconds
        self._window_start += seconds
        if self._writes:
            with heartbeat.timed(False):
                self._record(step, results, more)
        ranks.barrier()

    def _record(self, step: int, results: Mapping[str, Result], more: Mapping[str, int]) -> None:
        for name, result in results.items():
            rows = (json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in result.samples)
            files.write_text(self._folder.samples_path(name, step), rows)
            if result.tables:
                tables = {title: table._asdict() for title, table in result.tables.items()}
                files.write_json(self._folder.tables_path(name, step), tables)
            headline = self._directed_metrics(name)[:_HEADLINE_METRICS]
            scores = ", ".join(f"{metric} {console.number(result.metrics[metric])}" for metric in headline)
            console.say(
                f"step {step}: {name}: {scores} ({result.metrics['n']} rows, {result.metrics['seconds']:.1f} s)"
            )
            self._warn_once(name, result.metrics)
        self._write({"step": step, **more, **logged_metrics(results)}, results)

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
        for instance, evaluator in self._config.evaluators.items():
            for key in (f"eval/{instance}/{name}" for name in (*evaluator.metrics, "n")):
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

    def _directed_metrics(self, instance: str) -> list[str]:
        objective = self._config.objective
        first = [objective.metric] if objective and objective.instance == instance else []
        declared = self._config.evaluators[instance].metrics
        return list(dict.fromkeys(first + [name for name, metric in declared.items() if metric.better]))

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
