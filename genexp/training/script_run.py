"""Recording a user's own Trainer script in a genexp run folder. Trainer still handles checkpoints and wandb."""

import json
import numbers
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from genexp.codecs.codec import Codec
from genexp.core import ranks, secrets
from genexp.core.errors import GenexpError, describe
from genexp.evaluation.rank_errors import attempt
from genexp.evaluation.result import Result
from genexp.evaluation.session import Session
from genexp.evaluation.task import fingerprints_of
from genexp.reporting.report import write_run_report
from genexp.runs import lineage, ownership, provenance, recovery, scoring_code
from genexp.runs.config import RunConfig, WandbSettings
from genexp.runs.folder import RunFolder
from genexp.runs.manifest import start_manifest
from genexp.runs.records import Outcome, SelectedMetric, Status
from genexp.runs.results import selection_of
from genexp.tracking.recorder import RunRecorder
from genexp.training import overlap_check, script_facts


class _ScriptRecorder(RunRecorder):
    def __init__(self, config: RunConfig, folder: RunFolder, device: torch.device) -> None:
        super().__init__(config, folder, device, end_rank=lambda _: None, quiet=True)
        self.loaded_best_step: int | None = None
        """Set once Trainer has put the weights of its best step back into the model."""

    def record(self, step: int, results: Mapping[str, Result], selected_step: int | None = None) -> None:
        if self.loaded_best_step:
            # Only results from `every: end` are new. The other evaluators scored these weights during training.
            results = {name: result for name, result in results.items() if self._config.evaluators[name].every == "end"}
        if results:
            super().record(step, results, self.loaded_best_step)


class ScriptRun(TrainerCallback):
    def __init__(
        self, path: Path, trainer: Trainer, session: Session, codec: Codec | None, configs: Mapping[str, Any]
    ) -> None:
        """From now on, the session's results go to the run folder. `codec` is None if there are no evaluators."""
        self._folder = RunFolder(path)
        self._trainer = trainer
        self._session, self._codec = session, codec
        self._configs = configs
        evaluators = {task.name: task.evaluator for task in session.tasks}
        self._config = RunConfig(mode="eval", eval=evaluators, wandb=WandbSettings(mode="disabled"))
        self.recorder = _ScriptRecorder(self._config, self._folder, trainer.args.device)
        session.recorder = self.recorder
        self._was_opened_before = False
        self._is_locked = False

    @contextmanager
    def opened(self, resuming: bool = False) -> Iterator[None]:
        """Lock the run folder during training or an evaluation, and then update its results and report.

        A nested use, as for an evaluation during training, does nothing.
        """
        if self._is_locked:
            yield
            return
        with ExitStack() as stack:
            attempt(lambda: self._open(stack, resuming) if ranks.rank() == 0 else None).value_if_no_rank_failed()
            if not self._was_opened_before:
                self._declare_tasks()
            self._was_opened_before = True
            self._is_locked = True
            stack.callback(setattr, self, "_is_locked", False)
            try:
                yield
            except BaseException as error:
                self._close("interrupted" if isinstance(error, KeyboardInterrupt) else "failed", describe(error))
                raise
            self._close("finished", None)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        has_loaded_best = args.load_best_model_at_end and state.best_global_step
        self.recorder.loaded_best_step = state.best_global_step if has_loaded_best else None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Drop what was recorded after the checkpoint that the script resumes from, because those steps run again."""
        self.recorder.loaded_best_step = None
        events = self._folder.events() if ranks.rank() == 0 else []
        kept_events = [event for event in events if event.step <= state.global_step]
        if len(kept_events) < len(events):
            recovery.rewind(self._folder, recovery.Restart(state.global_step, kept_events))

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any
    ) -> None:
        if "loss" in logs:
            numeric_logs: dict[str, Any] = {
                key: value for key, value in logs.items() if isinstance(value, numbers.Real)
            }
            self.recorder.training_log(state.global_step, numeric_logs)

    def _open(self, stack: ExitStack, resuming: bool) -> None:
        run = self._folder
        ownership.check_no_clash(run, exports=False)
        stack.enter_context(run.lock())
        if not self._was_opened_before:
            tasks = self._session.tasks
            fingerprints = fingerprints_of(tasks)
            is_resumed = ownership.holds_work(run)
            model_name = script_facts.model_name(self._trainer)
            if not is_resumed:
                start_manifest(run, self._config)
                run.write_config(self._saved_values())
                run.update_manifest(
                    parent=lineage.parent_record(run, model_name),
                    training_data=script_facts.training_counts(self._trainer),
                )
                self._save_training_keys()
            elif not resuming or run.manifest().get("fingerprints") != fingerprints:
                raise GenexpError(
                    f"{run.path} already holds a run. Resume it with the same evaluators, or choose another run_folder."
                )
            lineage.check_parent_unchanged(run, model_name)
            code = scoring_code.hashes_of(tasks, run)
            scoring_code.check_loaded(run, code, scoring_code.scored_by(run))
            run.update_manifest(fingerprints=fingerprints, world_size=ranks.world_size(), scoring_code=code)
            models = [(script_facts.base_name(self._trainer), None)]
            origin = provenance.present_origin(run, tasks, models, script=sys.modules["__main__"])
            provenance.note_origin(run, origin, "resume" if is_resumed else None)
        arguments = self._trainer.args
        watched = arguments.metric_for_best_model or ""
        select: SelectedMetric = {
            "metric": f"eval/{watched.removeprefix('eval_')}",
            "better": "higher" if arguments.greater_is_better else "lower",
        }
        run.update_manifest(status="running", error=None, select=select if "/" in watched else None)

    def _save_training_keys(self) -> None:
        if self._codec:
            with script_facts.training_key_files(self._trainer) as key_files:
                overlap_check.save_training_keys(self._folder, key_files, self._codec)
            self._folder.update_manifest(overlap_column=script_facts.question_column(self._trainer))

    def _declare_tasks(self) -> None:
        """Tell the tasks which rows this run or an ancestor trains on, and record them. Every rank must call this."""
        session = self._session
        session.tasks = overlap_check.knowing_seen_rows(self._folder, session.tasks)
        attempt(lambda: self.recorder.declare(session.tasks, None)).value_if_no_rank_failed()

    def _saved_values(self) -> dict[str, Any]:
        """Return the config to save in the run folder.

        An evaluator whose config isn't JSON is left out. `compare` then uses that evaluator's saved resamples.
        """
        evaluators = {}
        for name, config in self._configs.items():
            with suppress(TypeError, ValueError):
                evaluators[name] = json.loads(json.dumps(config))
        trainer = self._trainer
        values = {
            "mode": "script",
            "model": script_facts.model_settings(trainer),
            "data": script_facts.data_settings(trainer),
            "trainer": {"method": script_facts.method(trainer), **json.loads(trainer.args.to_json_string())},
            "eval": evaluators,
        }
        return dict(secrets.redact(values))

    def _close(self, status: Status, error: str | None) -> None:
        run = self._folder
        if ranks.rank() == 0:
            if status == "finished":
                step = self._trainer.state.global_step
                # Trainer may name a best step without loading it. What the script can save is what the model holds.
                run.update_manifest(exported_step=self.recorder.loaded_best_step or step)
                outcome = {"step": step, **run.manifest().get("training_data", {})}
                self.recorder.finish(cast(Outcome, outcome), selection_of(run))
            run.update_manifest(status=status, error=error and secrets.scrub(error))
            write_run_report(run)
