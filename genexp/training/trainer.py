"""The Trainer of a genexp run. Its overrides of Trainer's private methods are guarded by tests/test_upstream.py."""

import functools
import logging
import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from genexp import heartbeat, ranks
from genexp.errors import GenexpError, SettingError
from genexp.evaluation.api import logged_metrics
from genexp.evaluation.engine import Engine, Result
from genexp.evaluation.task import Task
from genexp.inference.architectures import base_of
from genexp.inference.types import IGNORED_LABEL
from genexp.inference.vision_codecs import PlaceholderCodec
from genexp.inference.weights import is_sharded
from genexp.models import weights
from genexp.models.source import ModelSource
from genexp.runs import checkpoints, files
from genexp.runs.checkpoints import Checkpoint
from genexp.runs.folder import RunFolder, write_events
from genexp.runs.selection import Selection
from genexp.tracking.recorder import Recorder
from genexp.training.arguments import METRIC_SCHEDULES, global_batch
from genexp.training.dataset import Collator
from genexp.training.mixin import EvaluatorsMixin
from genexp.training.order import EpochOrder
from genexp.watchdog import Interrupted, Watchdog

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunContext:
    folder: RunFolder
    source: ModelSource
    tasks: list[Task]
    engine: Engine
    selection: Selection
    recorder: Recorder
    watchdog: Watchdog


class RunTrainer(EvaluatorsMixin, transformers.Trainer):
    def __init__(self, model: Any, args: Any, rows: Any, context: RunContext) -> None:
        self._context = context
        if is_sharded(model):
            model._is_accelerate_prepared = True  # or accelerate would wrap the sharded model in DDP
        if isinstance(context.source.codec, PlaceholderCodec) and args.ddp_find_unused_parameters is None:
            args.ddp_find_unused_parameters = True  # a batch with no image skips the vision tower
        use_cache = getattr(model.config, "use_cache", True)
        super().__init__(model, args, Collator(context.source.codec), rows, evaluators={})
        self._use_cache = use_cache
        self._tasks = self._schedule.tasks = context.tasks
        self._engine = context.engine
        # Trainer then counts the labels of the global batch, which `compute_loss` needs.
        self.model_accepts_loss_kwargs = True
        shuffled = args.train_sampling_strategy == "random"
        seed = (args.seed if args.data_seed is None else args.data_seed) if shuffled else None
        self._order = EpochOrder(len(rows), global_batch(args), seed, args.dataloader_drop_last)
        if not len(self._order):
            raise SettingError("trainer.dataloader_drop_last", f"drops all {len(rows)} rows, which fill no batch")
        self._interrupted = self._scheduled_save = False
        self._saved_step: int | None = None
        for callback in (PrinterCallback, ProgressCallback):
            self.remove_callback(callback)
        self.callback_handler.callbacks.insert(1, _EpochsAsSteps())
        self.add_callback(_Hooks(self))

    def run(self, checkpoint: Checkpoint | None) -> None:
        self._resumed = checkpoint
        if checkpoint:
            self._context.selection.restore(checkpoint.info["selection"])
            self._saved_step = checkpoint.step
            self.args.eval_on_start = bool(checkpoint.info["due"])
        with self._context.recorder.training(), heartbeat.timed():
            transformers.Trainer.train(self, checkpoint and str(checkpoint.path))
        self.model.config.use_cache = self._use_cache  # Trainer turns it off, and the export would keep that

    def load_best(self, step: int) -> None:
        """If its checkpoint was damaged meanwhile, the last weights are saved before the run fails."""
        path, problem = checkpoints.checkpoint_path(self._context.folder.path, step), None
        try:
            if ranks.rank() == 0:
                checkpoints.open_checkpoint(path)
        except files.DamagedError as error:
            problem = str(error)
        if problem := ranks.from_first(problem):
            self._checkpoint()
            raise self._fault(f"the best step can't be exported: {problem}.")
        weights.load_weights(self.model, path)

    def run_final_evaluators(self) -> dict[str, Result]:
        return self._after_training()

    # Training

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The model's mean loss, weighted by this batch's share of the global batch's labels.

        Not every model takes that count, and a plain mean of their means would depend on the number of ranks.
        """
        heartbeat.beat()
        share = (inputs["labels"] != IGNORED_LABEL).sum() / num_items_in_batch
        self._context.recorder.count(
            rows=len(inputs["labels"]), tokens=inputs.get("input_ids", inputs["labels"]).numel()
        )
        if self.label_smoother is None:
            loss = super().compute_loss(model, inputs)
        else:  # Trainer decides by the class's name whether to shift the labels, and FSDP renames the class
            labels, logits = inputs["labels"], model(**inputs).logits
            if self._context.source.kind != "classifier":
                logits = logits[:, -labels.shape[1] :]  # image features may come first
            loss = self.label_smoother((logits,), labels, shift_labels=self._context.source.codec.continues_prompt)
        loss = loss * share * ranks.world_size()
        if not torch.isfinite(loss):
            raise self._diverged("loss", loss.item())
        return loss

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
        # With fp16, an overflow is the loss scaler's cue to skip the step.
        if self.accelerator.scaler is None and not math.isfinite(norm):
            raise self._diverged("gradient norm", float(norm))
        return norm

    def _diverged(self, what: str, value: float) -> GenexpError:
        return self._fault(f"the {what} is {value} at step {self.state.global_step + 1}. Try a lower learning rate.")

    def _fault(self, problem: str) -> GenexpError:
        kept = "" if self._saved_step is None else f" The checkpoint of step {self._saved_step} is intact."
        return GenexpError(problem + kept)

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """`load_model` has placed it, and with CPU offload the shards must stay where they are."""

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        if self.args.train_sampling_strategy in ("random", "sequential"):
            return self._order
        return super()._get_train_sampler(train_dataset)

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        base = loader.base_dataloader
        base.worker_init_fn = functools.partial(_start_loader_worker, base.worker_init_fn)
        return loader

    def _run_epoch(self, *, epoch: int, **kwargs: Any) -> None:
        # Trainer checks for the end only after a step, and a resumed run may already be there.
        if self.state.global_step >= self.state.max_steps or self._context.selection.exhausted:
            self.control.should_training_stop = True
            return
        self._order.epoch = epoch
        super()._run_epoch(epoch=epoch, **kwargs)

    # Evaluation

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> dict[str, float]:
        context, step = self._context, self.state.global_step
        results = self._run_tasks(self._schedule.take_due())
        improved = context.selection.update(step, logged_metrics(results))
        value = context.selection.value_in(logged_metrics(results))
        if step and value is not None and self.args.lr_scheduler_type in METRIC_SCHEDULES:
            self.lr_scheduler.step(value)  # before the checkpoint, where Trainer does it after
        if context.selection.exhausted:
            self._schedule.add_due(everything=True)
            results |= self._run_tasks(self._schedule.take_due())
            self.control.should_training_stop = True
            self._scheduled_save |= self.args.save_strategy != "no"
        metrics = logged_metrics(results, prefix="eval_")
        if results:
            context.recorder.evaluation(step, results)
            self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        self._interrupted = self._stop_requested()
        if improved or self._interrupted or self._scheduled_save:
            self._checkpoint()
        self.control.should_save = False
        return metrics

    def _determine_best_metric(self, metrics: Any, trial: Any) -> bool:
        return False  # `_evaluate` has selected and saved already

    def _stop_requested(self) -> bool:
        return not ranks.minimum(not self._context.watchdog.stop_requested)

    def _end_step(self) -> None:
        self._context.recorder.step(self.state.global_step, self.state.max_steps)
        self._scheduled_save, self._interrupted = self.control.should_save, self._stop_requested()
        if self._interrupted:  # there may be little time, so evaluators that are due wait for the resumed run
            self.control.should_evaluate, self.control.should_save = False, True

    # Checkpoints

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._checkpoint()

    def _checkpoint(self) -> None:
        context, step = self._context, self.state.global_step
        with heartbeat.timed(False):
            if self._saved_step != step:  # one from before this step's evaluation will do: resuming repeats that
                self._write_checkpoint(checkpoints.checkpoint_path(context.folder.path, step))
            self._saved_step = step
            if ranks.rank() == 0:
                checkpoints.prune(context.folder.path, self.args.save_total_limit, context.selection.best_step)
            ranks.barrier()
        if self._interrupted:
            raise Interrupted

    def _write_checkpoint(self, path: Path) -> None:
        partial, source = files.partial_folder(path), self._context.source
        try:
            weights.save_weights(self.model, partial)
            weights.save_optimizer(self.model, self.optimizer, partial)
            self._save_rng_state(str(partial))
            ranks.barrier()
            if ranks.rank() == 0:
                torch.save(self.lr_scheduler.state_dict(), partial / "scheduler.pt")
                self._save_scaler(str(partial))
                self.state.save_to_json(str(partial / "trainer_state.json"))
                source.config.save_pretrained(partial)
                source.processor.save_pretrained(partial)
                if base_of(self.model).can_generate():
                    base_of(self.model).generation_config.to_json_file(partial / "generation_config.json")
                if base_of(self.model) is not self.model:
                    self.model.active_peft_config.save_pretrained(str(partial))
                write_events(partial / "metrics.jsonl", self._context.folder.events())
                checkpoints.write_info(partial, self._checkpoint_info())
                files.publish_folder(path)
        except OSError as error:
            problem = files.write_error(path, error)
            shutil.rmtree(partial, ignore_errors=True)  # frees the room to say what went wrong
            raise self._fault(str(problem)) from error

    def _checkpoint_info(self) -> dict[str, Any]:
        context = self._context
        return {
            "step": self.state.global_step,
            "scheduled": self._scheduled_save,
            "world_size": ranks.world_size(),
            "global_batch": global_batch(self.args),
            "selection": context.selection.state(),
            "due": self._schedule.due,
            "done": sorted(self._schedule.done),
            "events": context.recorder.events,
            "model": context.source.saved_settings(),
        }

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        with heartbeat.timed(False):
            weights.load_weights(self.model, Path(resume_from_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        path = Path(str(checkpoint))
        with heartbeat.timed(False):
            weights.load_optimizer(self.model, self.optimizer, path)
        self.lr_scheduler.load_state_dict(torch.load(path / "scheduler.pt", weights_only=True))

    def _begin(self) -> None:
        # Trainer would keep the checkpoint's logging, saving and evaluation intervals.
        self.state.compute_steps(self.args, self.state.max_steps)
        if self._resumed:
            info = self._resumed.info
            before = transformers.TrainerState.load_from_json(str(self._resumed.path / "trainer_state.json")).max_steps
            if before != self.state.max_steps:
                log.warning("The learning-rate schedule now spans %d steps, not %d.", self.state.max_steps, before)
            self._schedule.due, self._schedule.done = list(info["due"]), set(info["done"])
            self._scheduled_save = info["scheduled"]
            if self.state.global_step >= self.state.max_steps or self._context.selection.exhausted:
                self._schedule.add_due(everything=True)
                self.args.eval_on_start = bool(self._schedule.due)
        self._context.recorder.step(self.state.global_step, self.state.max_steps)


def _start_loader_worker(seed_worker: Any, number: int) -> None:
    os.setpgrp()  # torchrun signals a rank's whole group, and a dead worker would fail the rank before it has saved
    seed_worker(number)


class _EpochsAsSteps(TrainerCallback):
    """Does what Trainer does after an epoch at the epoch's last step, so that a checkpoint never falls in between."""

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if float(state.epoch).is_integer() or state.global_step >= state.max_steps:
            control.should_log |= args.logging_strategy == "epoch"
            control.should_evaluate |= args.eval_strategy == "epoch" and args.eval_delay <= state.epoch
            control.should_save |= args.save_strategy == "epoch"
        control.should_log |= state.global_step >= state.max_steps and args.logging_strategy != "no"

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_log = control.should_evaluate = control.should_save = False


class _Hooks(TrainerCallback):
    def __init__(self, trainer: RunTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._trainer._begin()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._trainer._end_step()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if "loss" in logs:
            self._trainer._context.recorder.training_log(state.global_step, logs)
