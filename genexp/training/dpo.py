"""`trainer.method=dpo`: TRL's DPOTrainer, on pairs that genexp has tokenised."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import datasets
import numpy as np
import pyarrow.compute as pc
import torch
import trl
from torch.utils.data import DataLoader, Sampler
from transformers import PreTrainedModel, TrainerCallback

from genexp.codecs.codec import Codec
from genexp.core.errors import SettingError
from genexp.core.wrappers import replaced
from genexp.models.lockstep import reshard
from genexp.models.tiny import tiny_model
from genexp.runs.config import RunConfig
from genexp.tracking import console
from genexp.training.arguments import global_batch
from genexp.training.dataset import TrainingData
from genexp.training.order import EpochOrder
from genexp.training.trl_data import preference_data
from genexp.training.trl_trainer import TrlRunTrainer

log = logging.getLogger(__name__)


def read_pairs(config: RunConfig, codec: Codec, args: trl.DPOConfig) -> TrainingData:
    data: TrainingData = preference_data(config.data, codec)
    if args.max_length and args.truncation_mode == "keep_start":
        data = _without_pairs_cut_to_nothing(data, args.max_length)
    if args.dataloader_drop_last and len(data.rows) < global_batch(args):
        raise SettingError("trainer.dataloader_drop_last", f"drops all {len(data.rows)} rows, which fill no batch")
    return data


def _without_pairs_cut_to_nothing(data: TrainingData, max_length: int) -> TrainingData:
    """Drop the pairs whose prompt alone fills `trainer.max_length`, as TRL does when it tokenises."""
    prompts = data.rows.with_format("arrow")[:]["prompt_ids"]
    is_kept = pc.list_value_length(prompts).to_numpy() < max_length
    if is_kept.all():
        return data
    sizes, weights = zip(*data.parts, strict=True)
    kept_sizes = [int(part.sum()) for part in np.split(is_kept, np.cumsum(sizes)[:-1])]
    if not all(kept_sizes):
        raise SettingError("trainer.max_length", f"every prompt of a dataset has {max_length} tokens or more")
    log.warning("%d pairs are left out, because their prompts fill trainer.max_length.", (~is_kept).sum())
    return replace(
        data,
        rows=data.rows.select(np.flatnonzero(is_kept), keep_in_memory=True),
        counts=data.counts | {"train_rows": sum(kept_sizes)},
        parts=list(zip(kept_sizes, weights, strict=True)),
    )


class DpoRunTrainer(TrlRunTrainer, trl.DPOTrainer):
    _resumed_attributes = ("_total_train_tokens",)

    def _needs_reference(self, args: trl.DPOConfig) -> bool:
        return not args.precompute_ref_log_probs

    @contextmanager
    def _constructor_arguments(self, model: PreTrainedModel, args: trl.DPOConfig) -> Iterator[dict[str, Any]]:
        # Any model will do as the reference until `_set_reference`. It only keeps TRL from making one.
        with replaced(args, precompute_ref_log_probs=False):
            yield {"train_dataset": self._data.rows, "ref_model": tiny_model()}

    def _prepare_dataset(self, dataset: datasets.Dataset, *_: Any, **__: Any) -> datasets.Dataset:
        """The pairs are tokenised already, with the prompt exactly as an evaluator has it."""
        return dataset

    def _set_reference(self, reference: PreTrainedModel | None, **head_options: Any) -> None:
        super()._set_reference(reference, **head_options)
        if self.args.precompute_ref_log_probs:
            self._add_reference_log_probs()

    def _add_reference_log_probs(self) -> None:
        """Score every pair with the model, which has not been trained yet. Then no reference model is needed.

        TRL's own pass keeps a cache under a hash of the weights, which can't be taken of sharded ones.
        """
        size = self.args.precompute_ref_batch_size or self.args.per_device_train_batch_size
        loader = self.accelerator.prepare(DataLoader(self.train_dataset, size, collate_fn=self.data_collator))
        batches = []
        with replaced(self, ref_model=self.model):  # Otherwise TRL would switch off an adapter.
            for batch in console.progress_bar("reference", len(loader), self.args.disable_tqdm, iterable=loader):
                chosen, rejected = self.accelerator.gather_for_metrics(self.compute_ref_log_probs(self.model, batch))
                batches.append(torch.stack([chosen, rejected]).float().cpu())
        reshard(self.model)
        chosen, rejected = torch.cat(batches, dim=1).numpy()
        self.train_dataset = self.train_dataset.add_column("ref_chosen_logps", chosen)
        self.train_dataset = self.train_dataset.add_column("ref_rejected_logps", rejected)
        self.precompute_ref_logps = True

    def _own_callbacks(self) -> list[TrainerCallback]:
        """One dataset is visited in Trainer's own order, as in a script. Only a mix needs genexp's."""
        args = self.args
        self._order = None
        if len(self._data.parts) > 1:
            seed = args.seed if args.data_seed is None else args.data_seed
            is_random = args.train_sampling_strategy == "random"
            self._order = EpochOrder(
                self._data.parts, global_batch(args), seed if is_random else None, args.dataloader_drop_last
            )
        return [self._order] if self._order else []

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Sampler[int] | None:
        return self._order or super()._get_train_sampler(*args, **kwargs)

    def compute_loss(self, model: PreTrainedModel, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        mask = inputs["attention_mask"]
        self._context.recorder.count(rows=len(mask) // 2, tokens=int(mask.sum()))
        return super().compute_loss(model, inputs, *args, **kwargs)
