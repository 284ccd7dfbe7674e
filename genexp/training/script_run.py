"""A run folder for the user's own Trainer script. Checkpoints and wandb stay Trainer's."""

import json
import numbers
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from genexp.core import files, ranks, secrets
from genexp.core.errors import GenexpError, describe
from genexp.evaluation.engine import Result
from genexp.evaluation.task import Task
from genexp.evaluation.teamwork import Observer, attempt
from genexp.reporting.report import write_run_report
from genexp.runs import ownership
from genexp.runs.config import RunConfig, WandbSettings
from genexp.runs.folder import RunFolder, evaluated_in, write_events
from genexp.runs.manifest import start_manifest
from genexp.runs.recovery import set_aside
from genexp.tracking.recorder import Recorder


class ScriptRun(TrainerCallback):
    def __init__(self, path: Path, trainer: Trainer, tasks: Sequence[Task], configs: Mapping[str, Any]) -> None:
        self._folder, self._trainer, self._tasks, self._configs = RunFolder(path), trainer, tasks, configs
        evaluators = {task.name: task.evaluator for task in tasks}
        self._config = RunConfig(mode="eval", eval=evaluators, wandb=WandbSettings(mode="disabled"))
        self._recorder = Recorder(self._config, self._folder, trainer.args.device, lambda _: None, quiet=True)
        self._is_open = self._is_held = self._has_trained = False

    @contextmanager
    def held(self, resuming: bool = False) -> Iterator[None]:
        """Around training or an evaluation. The results and the report are up to date after it."""
        if self._is_held:
            yield
            return
        with ExitStack() as stack:
            attempt(lambda: self._open(stack, resuming) if ranks.rank() == 0 else None, Observer()).agreed()
            self._is_open = self._is_held = True
            stack.callback(setattr, self, "_is_held", False)
            try:
                yield
            except BaseException as error:
                self._close("interrupted" if isinstance(error, KeyboardInterrupt) else "failed", describe(error))
                raise
            self._close("finished", None)

    def evaluation(self, results: Mapping[str, Result]) -> None:
        state, more = self._trainer.state, {}
        if self._has_trained and self._trainer.args.load_best_model_at_end and state.best_global_step:
            # These are the best step's weights. The other evaluators have scored them at that step already.
            results = {task.name: results[task.name] for task in self._tasks if task.evaluator.every == "end"}
            more = {"selected_step": state.best_global_step}
        if results:
            self._recorder.evaluation(state.global_step, results, **more)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._has_trained = True

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """A resumed script does again what followed its checkpoint."""
        self._has_trained = False
        run, events = self._folder, self._folder.events() if ranks.rank() == 0 else []
        if redone := [event for event in events if event["step"] > state.global_step]:
            paths = [path for name, step in evaluated_in(redone) for path in run.step_files(name, step)]
            set_aside(run, [path for path in (run / "metrics.jsonl", *paths) if path.exists()])
            write_events(run / "metrics.jsonl", [event for event in events if event["step"] <= state.global_step])

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any
    ) -> None:
        if "loss" in logs:
            self._recorder.training_log(
                state.global_step, {key: each for key, each in logs.items() if isinstance(each, numbers.Real)}
            )

    def _open(self, stack: ExitStack, resuming: bool) -> None:
        run = self._folder
        ownership.check_no_clash(run)
        stack.enter_context(run.lock())
        if not self._is_open:
            fingerprints = {f"eval.{task.name}.data": task.fingerprint for task in self._tasks}
            if not ownership.holds_work(run):
                start_manifest(run, self._config)
                run.write_config(self._saved_values())
            elif not resuming or run.manifest().get("fingerprints") != fingerprints:
                raise GenexpError(
                    f"{run.path} already holds a run. Resume it with the same evaluators, or choose another run_folder."
                )
            run.update_manifest(fingerprints=fingerprints, world_size=ranks.world_size())
            self._recorder.declare(self._tasks, None)
        watched, arguments = self._trainer.args.metric_for_best_model or "", self._trainer.args
        select = {
            "metric": f"eval/{watched.removeprefix('eval_')}",
            "better": "higher" if arguments.greater_is_better else "lower",
        }
        run.update_manifest(status="running", error=None, select=select if "/" in watched else None)

    def _saved_values(self) -> dict[str, Any]:
        """An evaluator that isn't plain data is left out. `compare` then uses its saved resamples."""
        evaluators = {}
        for name, config in self._configs.items():
            with suppress(TypeError, ValueError):
                evaluators[name] = json.loads(json.dumps(config))
        trainer = json.loads(self._trainer.args.to_json_string())
        return dict(secrets.redact({"mode": "script", "trainer": trainer, "eval": evaluators}))

    def _close(self, status: str, error: str | None) -> None:
        run = self._folder
        if ranks.rank() == 0:
            if status == "finished":
                facts = {"step": self._trainer.state.global_step, "world_size": ranks.world_size(), "best": None}
                files.write_json(
                    run / "results.json",
                    {"format_version": files.FORMAT_VERSION, **facts, "metrics": run.latest_metrics()},
                )
            run.update_manifest(status=status, error=error and secrets.scrub(error))
            write_run_report(run)
