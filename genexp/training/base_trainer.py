"""What every method's Trainer does in a genexp run: start, resume, and stop when training diverges."""

import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, PrinterCallback, ProgressCallback, TrainerCallback, TrainingArguments
from transformers.trainer_utils import seed_worker

from genexp.backends.local import LocalBackend
from genexp.codecs.vision import PlaceholderCodec
from genexp.core import heartbeat
from genexp.core.errors import GenexpError
from genexp.core.wrappers import replaced
from genexp.models import saved_weights
from genexp.models.checkpoint import Checkpoint
from genexp.models.gathering import is_sharded
from genexp.training import saving
from genexp.training.run_callback import NothingLeft, RunCallback, RunContext
from genexp.training.slow_evaluation import warn_of_slow_evaluation


class BaseRunTrainer(transformers.Trainer):
    """A subclass calls `_before_init` and `_after_init` around Trainer's constructor."""

    processing_class: Any
    control: transformers.TrainerControl

    def _before_init(
        self, model: PreTrainedModel, args: TrainingArguments, context: RunContext, resumed: Checkpoint | None
    ) -> None:
        self._context, self._resumed, self._codec = context, resumed, context.blueprint.codec
        keep_from_ddp(model)
        if isinstance(self._codec, PlaceholderCodec) and args.ddp_find_unused_parameters is None:
            args.ddp_find_unused_parameters = True  # a batch with no image skips the vision tower
        self._use_cache = getattr(model.config, "use_cache", True)

    def _after_init(self, *callbacks: TrainerCallback) -> None:
        # `train` starts by rewriting the model's special tokens to match the processing class. To prevent that,
        # the processing class is unset until `get_train_dataloader`.
        self._held_processor = self.processing_class
        self.processing_class = None
        self.callback_handler.processing_class = self._context.blueprint.processor
        for callback_class in (PrinterCallback, ProgressCallback):
            self.remove_callback(callback_class)
        self.run_callback = RunCallback(self, self._context, self._resumed)
        for callback in (*callbacks, self.run_callback):
            self.add_callback(callback)
        # Trainer's constructor called `on_init_end` before these callbacks were added, so it is called for them alone.
        with replaced(self.callback_handler, callbacks=list(callbacks)):
            self.control = self.callback_handler.on_init_end(self.args, self.state, self.control)

    def run(self) -> None:
        session = self._context.session
        if isinstance(session.backend, LocalBackend):
            warn_of_slow_evaluation(session.backend, session.tasks)
        with self._context.recorder.training(), heartbeat.timed():
            try:
                self.train(self._resumed and str(self._resumed.path))
            except NothingLeft:
                self.callback_handler.on_train_end(self.args, self.state, self.control)
        self.model.config.use_cache = self._use_cache  # Trainer turns it off, and the export would keep that

    def get_train_dataloader(self) -> DataLoader[Any]:
        args = self.args
        self.processing_class = self._held_processor
        loader = self._make_dataloader()
        seed = functools.partial(seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index)
        getattr(loader, "base_dataloader", loader).worker_init_fn = functools.partial(_start_loader_worker, seed)
        return loader

    def _make_dataloader(self) -> DataLoader[Any]:
        return super().get_train_dataloader()

    def save_method_state(self, folder: Path) -> None:
        """Add to a checkpoint what the method keeps beside the weights and the optimizer. Every rank must call this."""

    # No callback sees the norm before it is clipped, and no argument says how to read a checkpoint.
    # tests/training/test_upstream.py guards these private methods.

    def _get_grad_norm(self, model: PreTrainedModel, grad_norm: torch.Tensor | None = None) -> torch.Tensor | float:
        norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
        # With fp16, an overflow is the loss scaler's cue to skip the step.
        if self.accelerator.scaler is None and not math.isfinite(norm):
            raise self._diverged("gradient norm", float(norm))
        return norm

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: PreTrainedModel | None = None) -> None:
        with heartbeat.timed(False):
            saved_weights.load_weights(self.model, Path(resume_from_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        saving.load_optimizer_and_scheduler(self, Path(checkpoint))

    def _diverged(self, what: str, value: float) -> GenexpError:
        step = self.state.global_step + 1
        return self.run_callback.fault(f"the {what} is {value} at step {step}. Try a lower learning rate.")


def keep_from_ddp(model: PreTrainedModel) -> None:
    """Mark a sharded model as prepared. Otherwise accelerate would wrap it in DDP."""
    if is_sharded(model):
        model._is_accelerate_prepared = True


def _start_loader_worker(seed: Callable[[int], None], number: int) -> None:
    os.setpgrp()  # torchrun signals a rank's whole group, and a dead worker would fail the rank before it has saved
    seed(number)
