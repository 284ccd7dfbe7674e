"""The order in which training rows are visited, which is the same on any number of ranks."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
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
        """`parts` holds the row count and the weight of each dataset in the mix. With no seed, nothing is shuffled."""
        self._sizes = [size for size, _ in parts]
        weights = [weight for _, weight in parts]
        self._shares = np.array(weights) / sum(weights)
        self._seed = seed
        rows = sum(self._sizes)
        self._steps_per_epoch = rows // global_batch if drop_last else math.ceil(rows / global_batch)
        self._length = self._steps_per_epoch * global_batch
        self.epoch = -1

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # A resumed run doesn't start at epoch 0, so its epoch comes from the step.
        self.epoch = max(self.epoch + 1, state.global_step // self._steps_per_epoch)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        epoch = max(0, self.epoch)
        if len(self._sizes) > 1:
            return map(int, self._mixed(start=epoch * self._length))
        return map(int, np.resize(self._one_pass(self._sizes[0], epoch), self._length))

    def _one_pass(self, size: int, *seed_suffix: int) -> np.ndarray:
        """Return the order of one pass over `size` rows. `seed_suffix` gives each pass a shuffle of its own."""
        if self._seed is None:
            return np.arange(size)
        return np.random.default_rng([self._seed, *seed_suffix]).permutation(size)

    def _mixed(self, start: int) -> np.ndarray:
        """Return one epoch's rows, from position `start` of an endless stream that interleaves the datasets.

        A dataset's n-th draw belongs at position (n + 0.5) / share, and the stream is all draws sorted by that. So any
        batch has about the right shares, and a dataset repeats no row before it has given all of its rows.
        """
        # Sorting moves a draw from its ideal position by less than this, so this much extra is drawn at both ends.
        margin = len(self._sizes)
        first_draws = np.maximum(0, np.floor((start - margin) * self._shares)).astype(int)
        rows = []
        positions = []
        for part, (size, share, first_draw) in enumerate(zip(self._sizes, self._shares, first_draws, strict=True)):
            last_draw = int((start + self._length + margin) * share)
            draws = np.arange(first_draw, last_draw + 1)
            passes = range(first_draw // size, last_draw // size + 1)
            order = np.concatenate([self._one_pass(size, part, pass_number) for pass_number in passes])
            first_row_of_part = sum(self._sizes[:part])
            rows.append(first_row_of_part + order[draws - passes[0] * size])
            positions.append((draws + 0.5) / share)
        stream = np.concatenate(rows)[np.argsort(np.concatenate(positions), kind="stable")]
        offset = start - first_draws.sum()  # The draws before `first_draws` were never made.
        return stream[offset : offset + self._length]


class PromptOrder(EpochOrder):
    """GRPO's order, in which each prompt comes once for each of its completions, and for each use of them.

    For one dataset it is the order of TRL's `RepeatSampler`. That sampler knows no mix, and after a resume it would
    shuffle the current epoch as it did the first.
    """

    def __init__(
        self, parts: Sequence[tuple[int, float]], prompts_per_batch: int, seed: int | None, group_size: int, uses: int
    ) -> None:
        """Each generation batch is yielded `uses` times, with each of its prompts `group_size` times in a row."""
        super().__init__(parts, prompts_per_batch, seed, drop_last=True)
        self._prompts_per_batch, self._group_size, self._uses = prompts_per_batch, group_size, uses

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.epoch = max(self.epoch + 1, int(state.epoch or 0))

    def __len__(self) -> int:
        return self._length * self._group_size * self._uses

    def __iter__(self) -> Iterator[int]:
        prompts = np.fromiter(super().__iter__(), dtype=int)
        for batch in prompts.reshape(-1, self._prompts_per_batch):
            yield from np.tile(np.repeat(batch, self._group_size), self._uses).tolist()

    def _one_pass(self, size: int, *seed_suffix: int) -> np.ndarray:
        if self._seed is None or len(self._sizes) > 1:
            return super()._one_pass(size, *seed_suffix)
        (epoch,) = seed_suffix
        generator = torch.Generator().manual_seed(self._seed)
        for _ in range(epoch):  # TRL draws all the epochs' orders from one generator.
            torch.randperm(size, generator=generator)
        return torch.randperm(size, generator=generator).numpy()
