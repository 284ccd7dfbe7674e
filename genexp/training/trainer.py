"""The Trainer of a genexp run: its batches and its loss. `RunCallback` does the rest."""

import functools
import inspect
import logging
import math
import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, PrinterCallback, ProgressCallback, TrainingArguments
from transformers.trainer_utils import seed_worker

from genexp.backends.local import LocalBackend
from genexp.codecs.codec import Inputs
from genexp.codecs.vision import PlaceholderCodec
from genexp.core import heartbeat, ranks
from genexp.core.errors import GenexpError, SettingError
from genexp.core.requests import IGNORED_LABEL
from genexp.core.wrappers import replaced
from genexp.models import saved_weights
from genexp.models.checkpoint import Checkpoint
from genexp.models.gathering import is_sharded
from genexp.training import saving
from genexp.training.arguments import global_batch
from genexp.training.dataset import Collator, TrainingData
from genexp.training.fast_step import FastStep, is_patched, why_no_fast_step
from genexp.training.order import EpochOrder
from genexp.training.precision import autocasting_experts
from genexp.training.run_callback import NothingLeft, RunCallback, RunContext
from genexp.training.slow_evaluation import warn_of_slow_evaluation
from genexp.training.user_parts import UserParts

log = logging.getLogger(__name__)


class RunTrainer(transformers.Trainer):
    def __init__(
        self,
        model: PreTrainedModel,
        args: TrainingArguments,
        data: TrainingData,
        context: RunContext,
        resumed: Checkpoint | None,
        user: UserParts,
    ) -> None:
        self._user = user
        self._context, self._resumed, self._codec = context, resumed, context.blueprint.codec
        if is_sharded(model):
            model._is_accelerate_prepared = True  # Otherwise accelerate would wrap the sharded model in DDP
        if isinstance(self._codec, PlaceholderCodec) and args.ddp_find_unused_parameters is None:
            args.ddp_find_unused_parameters = True  # a batch with no image skips the vision tower
        self._use_cache = getattr(model.config, "use_cache", True)
        self._fast_step = _choose_fast_step(model, args, context, user)
        self._users_processor = context.blueprint.processor if user.trainer else None
        arguments = {"model": model, "args": args, "data_collator": Collator(self._codec), "train_dataset": data.rows}
        if _takes(super().__init__, "processing_class"):
            arguments["processing_class"] = self._users_processor
        # Trainer insists on an evaluation dataset, but evaluators bring their own data.
        super().__init__(**arguments, eval_dataset=(), **user.arguments)
        # `train` starts by rewriting the model's special tokens to match the processing class. To prevent that,
        # the processing class is unset until `get_train_dataloader`.
        self.processing_class = None
        self.callback_handler.processing_class = context.blueprint.processor
        self.model_accepts_loss_kwargs = True  # This makes Trainer count the global batch's labels for `compute_loss`.
        seed = None
        if args.train_sampling_strategy == "random":
            seed = args.seed if args.data_seed is None else args.data_seed
        self._order = EpochOrder(data.parts, global_batch(args), seed, args.dataloader_drop_last)
        if not len(self._order):
            raise SettingError("trainer.dataloader_drop_last", f"drops all {len(data.rows)} rows, which fill no batch")
        for callback_class in (PrinterCallback, ProgressCallback):
            self.remove_callback(callback_class)
        self.run_callback = RunCallback(self, context, resumed)
        for callback in (*user.callbacks, self._order, self.run_callback):
            self.add_callback(callback)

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

    def get_train_dataloader(self) -> DataLoader[Inputs]:
        args = self.args
        self.processing_class = self._users_processor
        if args.train_sampling_strategy in ("random", "sequential") and not self._user.orders_the_rows:
            options = _dataloader_options(args)
            size = args.per_device_train_batch_size
            loader = self.accelerator.prepare(
                DataLoader(self.train_dataset, size, sampler=self._order, collate_fn=self.data_collator, **options)
            )
        else:
            loader = super().get_train_dataloader()
        seed = functools.partial(seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index)
        getattr(loader, "base_dataloader", loader).worker_init_fn = functools.partial(_start_loader_worker, seed)
        return loader

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self._fast_step and is_patched(self.model):  # A callback may patch it at any time.
            log.info("Training runs the model's own forward pass from now on (it was patched).")
            self._fast_step = None
        with autocasting_experts(self.model), self._fast_step.step() if self._fast_step else nullcontext():
            return super().training_step(*args, **kwargs)

    def compute_loss(
        self,
        model: PreTrainedModel,
        inputs: Inputs,
        return_outputs: bool = False,
        num_items_in_batch: int | None = None,
    ) -> Any:
        """Return the batch's mean loss, weighted by this batch's share of the global batch's labels.

        Not every model accepts `num_items_in_batch`, and an unweighted mean of the batches' means would depend on
        the number of ranks.
        """
        heartbeat.beat()
        if return_outputs:  # Only a user's own Trainer asks for the outputs, and it handles the loss itself.
            return super().compute_loss(model, inputs, return_outputs=True)
        labels = inputs["labels"]
        labelled = (labels != IGNORED_LABEL).sum()
        # A model that reads only an image has no mask, and its tokens are its labels.
        tokens = inputs["attention_mask"].sum() if "attention_mask" in inputs else labelled
        self._context.recorder.count(rows=len(labels), tokens=int(tokens))
        if self._fast_step:
            loss = self._fast_step.summed_loss(model, inputs, self.accelerator.autocast()) / labelled
        elif self._user.loss:
            users_loss = self._user.loss
            if "num_items_in_batch" in inspect.signature(getattr(users_loss, "forward", users_loss)).parameters:
                users_loss = functools.partial(
                    users_loss, num_items_in_batch=labelled
                )  # It divides its sum by this count.
            loss = users_loss(model(**inputs), labels)
        elif self.label_smoother is None or self._user.overrides("compute_loss"):
            loss = self._inherited_loss(model, inputs, labelled)
        else:  # Trainer decides by the class's name whether to shift the labels, and FSDP renames the class
            logits = model(**inputs).logits
            if self._codec.kind != "classifier":
                logits = logits[:, -labels.shape[1] :]  # image features may come first
            loss = self.label_smoother((logits,), labels, shift_labels=self._codec.continues_prompt)
        if num_items_in_batch is not None:
            loss = loss * (labelled / num_items_in_batch) * ranks.world_size()
        if not torch.isfinite(loss):
            raise self._diverged("loss", loss.item())
        return loss

    def _inherited_loss(self, model: PreTrainedModel, inputs: Inputs, labelled: torch.Tensor) -> torch.Tensor:
        """Return the batch's mean loss from the parent class's `compute_loss`.

        A user's subclass is given the batch's label count to divide by. Trainer itself is kept from scaling by
        it.
        """
        compute = super().compute_loss
        count = {"num_items_in_batch": labelled} if _takes(compute, "num_items_in_batch") else {}
        with replaced(self, model_accepts_loss_kwargs=False):
            return compute(model, inputs, **count)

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


def trainer_class(user: UserParts) -> type[RunTrainer]:
    """Return `RunTrainer`, combined with the user's Trainer class if any. genexp's methods call that class's through
    `super`.
    """
    if user.trainer in (None, transformers.Trainer):
        return RunTrainer
    bases: tuple[Any, ...] = (RunTrainer, user.trainer)
    return type(bases[1].__name__, bases, {})


def _choose_fast_step(
    model: PreTrainedModel, args: TrainingArguments, context: RunContext, user: UserParts
) -> FastStep | None:
    """Return the fast training step, or None if this run needs the model's own forward pass. Log which it is."""
    settings = context.blueprint.settings
    obstacle: str | None
    if user.trainer or user.loss or settings._target_:
        obstacle = "the user's own code may need it"
    elif not settings.fast_training:
        obstacle = "model.fast_training is off"
    else:
        obstacle = why_no_fast_step(model, args)
    if obstacle:
        log.info("Training runs the model's own forward pass (%s).", obstacle)
        return None
    log.info("Training runs with shortcuts.")
    return FastStep(model, args, attention_is_chosen=bool(settings.attention))


def _dataloader_options(args: TrainingArguments) -> dict[str, Any]:
    """Return the DataLoader arguments for which the installed transformers has a `dataloader_*` setting."""
    names = (
        "num_workers",
        "pin_memory",
        "persistent_workers",
        "prefetch_factor",
        "multiprocessing_context",
        "in_order",
    )
    settings = vars(args)
    return {name: settings[f"dataloader_{name}"] for name in names if f"dataloader_{name}" in settings}


def _takes(method: Callable[..., Any], name: str) -> bool:
    """Whether `method` accepts the keyword argument `name`."""
    parameters = inspect.signature(method).parameters
    return name in parameters or any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())


def _start_loader_worker(seed: Callable[[int], None], number: int) -> None:
    os.setpgrp()  # torchrun signals a rank's whole group, and a dead worker would fail the rank before it has saved
    seed(number)
