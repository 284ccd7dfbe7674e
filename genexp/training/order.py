"""The order of training rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Sampler
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments


class EpochOrder(Sampler[int], TrainerCallback):
    """An order that depends only on the seed and the epoch, in whole global batches.

    An epoch's last batch is filled from its first rows. Left to accelerate, that filling would depend on the number of
    ranks, and so would the loss.
    """

    def __init__(
        self, parts: Sequence[tuple[int, float]], global_batch: int, seed: int | None, drop_last: bool
    ) -> None:
        """`parts` are the size and weight of each set. With no seed, a set's rows keep their order."""
        self._sizes, self._seed = [size for size, _ in parts], seed
        self._shares = np.array([weight for _, weight in parts]) / sum(weight for _, weight in parts)
        rows = sum(self._sizes)
        self._length = (rows // global_batch if drop_last else -(-rows // global_batch)) * global_batch
        self._steps = self._length // global_batch
        self.epoch = -1

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.epoch = max(self.epoch + 1, state.global_step // self._steps)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        if len(self._sizes) > 1:
            return map(int, self._mixed(max(0, self.epoch) * self._length))
        return map(int, np.resize(self._one_pass(self._sizes[0], max(0, self.epoch)), self._length))

    def _one_pass(self, size: int, *which: int) -> np.ndarray:
        return np.arange(size) if self._seed is None else np.random.default_rng([self._seed, *which]).permutation(size)

    def _mixed(self, start: int) -> np.ndarray:
        """A stretch of one endless stream, in which each set comes at even intervals.

        So any batch has about the right shares, and a set repeats no row before it has given all of them.
        """
        margin, times, rows = len(self._sizes), [], []
        firsts = np.maximum(0, np.floor((start - margin) * self._shares)).astype(int)
        for number, (size, share, first) in enumerate(zip(self._sizes, self._shares, firsts, strict=True)):
            draws = np.arange(first, int((start + self._length + margin) * share) + 1)
            passes = range(first // size, draws[-1] // size + 1)
            order = np.concatenate([self._one_pass(size, number, each) for each in passes])
            rows.append(sum(self._sizes[:number]) + order[draws - passes[0] * size])
            times.append((draws + 0.5) / share)
        stream = np.concatenate(rows)[np.argsort(np.concatenate(times), kind="stable")]
        return stream[start - firsts.sum() :][: self._length]
