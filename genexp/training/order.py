"""The order of training rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import Sampler
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments


class EpochOrder(Sampler[int], TrainerCallback):
    """An order that depends only on the seed and the epoch, in whole global batches.

    An epoch's last batch is filled from its first rows. Left to accelerate, that filling would depend on the number of
    ranks, and so would the loss.
    """

    def __init__(self, rows: int, global_batch: int, seed: int | None, drop_last: bool) -> None:
        """With no seed, rows keep their order."""
        self._rows, self._seed = rows, seed
        self._length = (rows // global_batch if drop_last else -(-rows // global_batch)) * global_batch
        self._steps = self._length // global_batch
        self.epoch = -1

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.epoch = max(self.epoch + 1, state.global_step // self._steps)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        if self._seed is None:
            order = np.arange(self._rows)
        else:
            order = np.random.default_rng([self._seed, self.epoch]).permutation(self._rows)
        return map(int, np.resize(order, self._length))
