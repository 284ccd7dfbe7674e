"""The Trainer of an SFT run: its batches and its loss. `RunCallback` does the rest."""

import functools
import inspect
import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, TrainingArguments

from genexp.codecs.codec import Inputs
from genexp.core import heartbeat, ranks
from genexp.core.errors import SettingError
from genexp.core.requests import IGNORED_LABEL
from genexp.core.wrappers import replaced
from genexp.models.checkpoint import Checkpoint
from genexp.training.arguments import global_batch
from genexp.training.base_trainer import BaseRunTrainer
from genexp.training.dataset import Collator, TrainingData
from genexp.training.fast_step import FastStep, is_patched, why_no_fast_step
from genexp.training.order import EpochOrder
from genexp.training.precision import autocasting_experts
from genexp.training.run_callback import RunContext
from genexp.training.user_parts import UserParts

log = logging.getLogger(__name__)


class RunTrainer(BaseRunTrainer):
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
        self._before_init(model, args, context, resumed)
        self._fast_step = _choose_fast_step(model, args, context, user)
        processor = context.blueprint.processor if user.trainer else None
        arguments = {"model": model, "args": args, "data_collator": Collator(self._codec), "train_dataset": data.rows}
        if _takes(super().__init__, "processing_class"):
            arguments["processing_class"] = processor
        # Trainer insists on an evaluation dataset, but evaluators bring their own data.
        super().__init__(**arguments, eval_dataset=(), **user.arguments)
        self.processing_class = processor
        self.model_accepts_loss_kwargs = True  # This makes Trainer count the global batch's labels for `compute_loss`.
        seed = None
        if args.train_sampling_strategy == "random":
            seed = args.seed if args.data_seed is None else args.data_seed
        self._order = EpochOrder(data.parts, global_batch(args), seed, args.dataloader_drop_last)
        if not len(self._order):
            raise SettingError("trainer.dataloader_drop_last", f"drops all {len(data.rows)} rows, which fill no batch")
        self._after_init(*user.callbacks, self._order)

    def _make_dataloader(self) -> DataLoader[Inputs]:
        args = self.args
        if args.train_sampling_strategy not in ("random", "sequential") or self._user.orders_the_rows:
            return super()._make_dataloader()
        options = _dataloader_options(args)
        size = args.per_device_train_batch_size
        return self.accelerator.prepare(
            DataLoader(self.train_dataset, size, sampler=self._order, collate_fn=self.data_collator, **options)
        )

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
