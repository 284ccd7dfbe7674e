"""Recording a run as it goes: first into its folder, then to wandb and the console."""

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
from genexp.evaluation.base import presentation_of
from genexp.evaluation.recorder import Recorder
from genexp.evaluation.result import Result, logged_metrics
from genexp.evaluation.selection import Objective, Selection
from genexp.evaluation.task import Task
from genexp.runs import score_warnings
from genexp.runs.added_scores import AddedScores, all_events
from genexp.runs.config import RunConfig
from genexp.runs.folder import RunFolder
from genexp.runs.manifest import note_evaluator, selected_metric
from genexp.runs.records import Event, Outcome
from genexp.runs.results import write_results
from genexp.tracking import console, score_lines
from genexp.tracking.progress import Forecast, Progress
from genexp.tracking.wandb_mirror import WandbMirror

log = logging.getLogger(__name__)

# What the console shows of a training log. All but the loss are TRL's, for DPO or GRPO.
_SHOWN_FIGURES = {"loss": "loss", "rewards/margins": "margin", "reward": "reward", "kl": "KL"}

# A warning is repeated once its share of the rows has doubled, or has grown by this much.
_MUCH_WORSE = 0.25


class RunRecorder(Recorder):
    """Every rank has a recorder and makes the same calls, unless a method says otherwise. Only rank 0 writes."""

    def __init__(
        self,
        config: RunConfig,
        folder: RunFolder,
        device: torch.device,
        end_rank: Callable[[Exception], None],
        quiet: bool = False,
    ) -> None:
        """`end_rank` is called with an evaluation's error. A `quiet` recorder leaves the console to Trainer."""
        self._config, self._folder, self._device = config, folder, device
        self._end_rank, self._quiet = end_rank, quiet
        self._writes = ranks.rank() == 0
        self._hide_bars = bool(config.trainer.get("disable_tqdm"))
        self._wandb = WandbMirror(config, folder)
        self._objective: Objective | None = None
        self._warned_at: dict[tuple[str, str], float] = {}
        self._first_scores: dict[str, Event | None] = {}
        self._no_interval: dict[str, dict[str, str]] = {}
        self.event_count = 0

        self._training_progress: Progress | None = None
        self._forecast = Forecast({})
        self._last_step = 0
        self._start_time = time.monotonic()
        self._evaluation_seconds = 0.0
        # Throughput is measured over a window from one training log to the next, less the time spent evaluating.
        self._window_start = self._start_time
        self._window_rows = self._window_tokens = 0

    # Before the first step

    def start(self, saved_values: Mapping[str, Any]) -> None:
        """Only rank 0 calls this. `saved_values` is the config with its secrets redacted."""
        self.event_count = len(self._folder.events())
        self._wandb.start(saved_values)

    def declare(self, tasks: Sequence[Task], objective: Objective | None) -> None:
        """Save what only reading the data could tell, such as the groups' metrics."""
        self._objective = objective
        if not self._writes:
            return
        for task in tasks:
            note_evaluator(self._folder, task.name, task.declared, presentation_of(task.evaluator))
            warn_of_overlap(task)
        if objective:
            self._folder.update_manifest(select=selected_metric(objective))

    def training_data(self, counts: dict[str, int]) -> None:
        if self._writes:
            self._folder.update_manifest(training_data=counts)
        for warning in score_warnings.about_training_data(counts):
            log.warning("%s", warning)

    def expect_evaluations(self, counts: Mapping[str, int]) -> None:
        """`counts` says how often each evaluator will still run."""
        self._forecast = Forecast(counts)

    # Training

    @contextmanager
    def training(self) -> Iterator[None]:
        self._start_time = self._window_start = time.monotonic()
        try:
            yield
        finally:
            if self._training_progress:
                self._training_progress.close()

    def step(self, step: int, last_step: int) -> None:
        heartbeat.beat()
        if self._training_progress is None:
            self._training_progress = Progress("train", last_step, "steps", hidden=self._hide_bars, done=step)
        self._training_progress.advance(step - self._training_progress.done)
        self._last_step = last_step
        self._forecast.stepped(step)
        self._forecast.tell(last_step)

    def count(self, rows: int, tokens: int) -> None:
        """Count one of this rank's batches towards the throughput."""
        self._window_rows += rows
        self._window_tokens += tokens

    def training_log(self, step: int, logs: Mapping[str, Any]) -> None:
        metrics = {f"train/{name}": float(value) for name, value in logs.items()}
        if self._window_rows:
            # Rank 0's counts stand for every rank's, which spares a collective.
            per_second = ranks.world_size() / max(1e-9, time.monotonic() - self._window_start)
            metrics["train/rows_per_second"] = self._window_rows * per_second
            metrics["train/tokens_per_second"] = self._window_tokens * per_second
        if self._writes:
            self._append(Event(step=step, **metrics), {})
        status = f" ({self._training_progress.status()})" if self._training_progress else ""
        figures = [f"{label} {console.number(logs[name])}" for name, label in _SHOWN_FIGURES.items() if name in logs]
        self._say(f"step {step}: {', '.join(figures)}{status}")
        self._window_start = time.monotonic()
        self._window_rows = self._window_tokens = 0

    # Evaluation

    @contextmanager
    def progress(self, name: str, total: int) -> Iterator[Callable[[float], None]]:
        with closing(Progress(name, total, "rows", hidden=self._hide_bars, ranks=ranks.world_size())) as progress:
            yield progress.advance

    def failed(self, error: Exception) -> None:
        self._end_rank(error)

    def record(self, step: int, results: Mapping[str, Result], selected_step: int | None = None) -> None:
        seconds = {name: result.metrics["seconds"] for name, result in results.items()}
        self._evaluation_seconds += sum(seconds.values())
        self._window_start += sum(seconds.values())
        if self._writes:
            self._write_evaluation(step, results, selected_step)
        self._forecast.evaluated(seconds)
        self._forecast.tell(self._last_step)
        ranks.barrier()

    def _write_evaluation(self, step: int, results: Mapping[str, Result], selected_step: int | None = None) -> None:
        """The event comes last, so that a step counts as done only once its files are there."""
        event = Event(step=step) if selected_step is None else Event(step=step, selected_step=selected_step)
        event.update(logged_metrics(results))
        with heartbeat.timed(False):
            for name, result in results.items():
                self._write_step_files(name, step, result)
                selected_metric, first = self._selected_metric(name, result), self._first_scores_of(name)
                self._say(score_lines.evaluation_line(step, name, result, selected_metric, first))
                self._warn(step, name, result)
            self._append(event, results)

    def _write_step_files(self, name: str, step: int, result: Result) -> None:
        note_evaluator(self._folder, name, result.declared, result.presentation)
        lines = (json.dumps(sample, ensure_ascii=False, default=str) + "\n" for sample in result.samples)
        files.write_text(self._folder.samples_path(name, step), lines)
        if result.write_log:
            result.write_log(self._folder.own_log_path(name, step))
        if result.tables:
            tables = {title: table._asdict() for title, table in result.tables.items()}
            files.write_json(self._folder.tables_path(name, step), tables)
        if result.saved_variation:
            files.write_text(self._folder.resamples_path(name, step), json.dumps(result.saved_variation))
        self._no_interval[name] = result.no_interval

    def _selected_metric(self, name: str, result: Result) -> str | None:
        """Return the metric that `select` names, if it is this evaluator's."""
        objective = self._objective
        if objective is None or objective.instance != name:
            return None
        if objective.metric not in result.metrics:
            raise SettingError("select", f"eval.{name} gave {list(result.declared)}, and not {objective.metric!r}")
        return objective.metric

    def _first_scores_of(self, name: str) -> Event | None:
        """They are read from the folder, so that a resumed run and `evaluate` know them too."""
        if self._first_scores.get(name) is None:
            run = self._folder.run if isinstance(self._folder, AddedScores) else self._folder
            self._first_scores[name] = score_lines.first_scores(all_events(run), name)
        return self._first_scores[name]

    def _warn(self, step: int, name: str, result: Result) -> None:
        """Log each kind of warning once per evaluator, and again whenever it has got much worse."""
        for kind, warning in score_warnings.about_scores(name, result.metrics, result.presentation).items():
            share, before = result.metrics[kind], self._warned_at.get((name, kind))
            if before is None:
                log.warning("%s", warning)
            elif share >= min(2 * before, before + _MUCH_WORSE):
                log.warning("Worse at step %d, up from %.0f%%: %s", step, 100 * before, warning)
            else:
                continue
            self._warned_at[name, kind] = share

    # The end

    def finish(self, outcome: Outcome, selection: Selection) -> None:
        """Write results.json, and close the wandb run. Only rank 0 calls this."""
        results = write_results(self._folder, outcome, selection)
        if not self._quiet:
            has_trained = self._config.mode == "train"
            score_lines.print_final_table(self._folder, results, has_trained, self._no_interval)
        self._wandb.summarise(results)
        self.close(0)

    def close(self, exit_status: int) -> None:
        """Close the wandb run. This is all that happens when a run ends early."""
        self._wandb.finish(exit_status)

    def _say(self, line: str) -> None:
        if not self._quiet:
            console.say(line)

    def _append(self, event: Event, results: Mapping[str, Result]) -> None:
        elapsed = max(1e-9, time.monotonic() - self._start_time)
        event["run/peak_memory_gb"] = _peak_bytes(self._device) / 1e9
        event["run/eval_time_share"] = min(1.0, self._evaluation_seconds / elapsed)
        self._folder.append_event(event)
        self.event_count += 1
        self._wandb.log(event, results)


def warn_of_overlap(task: Task) -> None:
    for warning in score_warnings.about_overlap(task.name, task.counts | {"n": len(task.examples)}):
        log.warning("%s", warning)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # macOS reports bytes, and Linux kibibytes.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
