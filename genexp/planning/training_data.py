"""What a sample of the training data says of the run: its steps, its tokens and its largest batch."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from genexp.codecs.audit import Audit
from genexp.codecs.causal import CausalCodec
from genexp.codecs.codec import Codec
from genexp.core.errors import GenexpError, under_key
from genexp.core.requests import Encoded
from genexp.data.spec import MixPart
from genexp.planning.sampling import survey
from genexp.planning.tracing import trainer_value
from genexp.runs.config import RunConfig
from genexp.training.sequences import block_size_of, packed_blocks, sequences_of, training_sequences, with_usual_columns

_SECONDS_TO_READ = 8
_SECONDS_TO_TOKENISE = 6
_FEWEST_ROWS_TOKENISED = 100
_MOST_BATCHES_DRAWN = 20_000


@dataclass(frozen=True)
class _Part:
    """One dataset of the mix."""

    sample: list[Encoded]
    longest: Encoded
    sequences: int
    weight: float


class TrainingSample:
    def __init__(self, config: RunConfig, codec: Codec) -> None:
        self.notes: list[str] = []
        self._parts = []
        for part in config.data.parts:
            with under_key(part.key):
                self._parts.append(self._sample_of(part, codec, share_of_time=1 / len(config.data.parts)))
        self.sequences = sum(part.sequences for part in self._parts)
        self.longest = max((part.longest for part in self._parts), key=_length)
        self._sample = [sequence for part in self._parts for sequence in part.sample]
        self._lengths = np.array([_length(sequence) for sequence in self._sample])
        chances = np.concatenate([np.full(len(part.sample), part.weight / len(part.sample)) for part in self._parts])
        self._chances = chances / chances.sum()

    def steps(self, config: RunConfig, gpus: int) -> int:
        if (max_steps := trainer_value(config, "max_steps", -1)) > 0:
            return int(max_steps)
        rounded = math.floor if trainer_value(config, "dataloader_drop_last") else math.ceil
        steps_per_epoch = rounded(self.sequences / global_batch(config, gpus))
        return math.ceil(float(trainer_value(config, "num_train_epochs", 3)) * steps_per_epoch)

    def tokens(self, config: RunConfig, gpus: int) -> int:
        """Return the tokens of the whole run, on all ranks and without padding."""
        return round(self.steps(config, gpus) * global_batch(config, gpus) * float(self._chances @ self._lengths))

    def largest_batch(self, config: RunConfig, gpus: int) -> list[Encoded]:
        """Return the largest batch that any rank is likely to meet in the run. It has the longest sequence."""
        rows = batch_rows(config)
        if trainer_value(config, "train_sampling_strategy", "random") != "random":  # Long rows may come together.
            positions = np.resize(np.argsort(-self._lengths), rows)
        else:
            batch_count = min(_MOST_BATCHES_DRAWN, self.steps(config, gpus) * global_batch(config, gpus) // rows)
            batches = self._random_batches(max(1, batch_count), rows)
            positions = batches[self._lengths[batches].sum(axis=1).argmax()]
        batch = sorted((self._sample[position] for position in positions), key=_length)
        return [*batch[:-1], self.longest]

    def _random_batches(self, count: int, rows: int) -> np.ndarray:
        generator = np.random.default_rng(0)
        if len(self._parts) > 1:
            return generator.choice(len(self._sample), (count, rows), p=self._chances)
        passes = [generator.permutation(len(self._sample)) for _ in range(math.ceil(count * rows / len(self._sample)))]
        return np.concatenate(passes)[: count * rows].reshape(count, rows)

    def _sample_of(self, part: MixPart, codec: Codec, share_of_time: float) -> _Part:
        spec = with_usual_columns(part.spec, codec)
        training_sequences(spec, codec)  # This reads nothing yet, and refuses fields that the model can't train on.
        data = survey(spec, _SECONDS_TO_READ * share_of_time)
        audit = Audit(codec, spec)
        deadline = time.monotonic() + _SECONDS_TO_TOKENISE * share_of_time
        sample: list[Encoded] = []
        rows_tokenised = 0
        for example in data.sample:
            sample += sequences_of(example, codec, audit)
            rows_tokenised += 1
            if rows_tokenised >= _FEWEST_ROWS_TOKENISED and time.monotonic() > deadline:
                break
        of_longest_row: Sequence[Encoded] = sequences_of(data.longest, codec, audit)
        if isinstance(codec, CausalCodec) and not (spec.target or spec.messages):
            size = block_size_of(spec, codec)
            sample, of_longest_row = (
                list(packed_blocks(texts, size, spec.packing)) for texts in (sample, of_longest_row)
            )
        if not sample:
            raise GenexpError("no row is left to train on. mode=preview shows why.")

        if data.is_lower_bound:
            self.notes.append(
                f"{part.key} is too large to count quickly. It has more than the {data.rows:,} rows read."
            )
        if rows_tokenised < data.rows:
            caveat = "" if data.was_read_whole else " Only its start was read, so a longer row may follow."
            self.notes.append(f"{part.key} is sized from {rows_tokenised:,} of its {data.rows:,} rows.{caveat}")
        sequences = max(1, round(len(sample) * data.rows / rows_tokenised))
        return _Part(sample, max([*sample, *of_longest_row], key=_length), sequences, part.weight)


def batch_rows(config: RunConfig) -> int:
    return int(trainer_value(config, "per_device_train_batch_size", 8))


def global_batch(config: RunConfig, gpus: int) -> int:
    return batch_rows(config) * int(trainer_value(config, "gradient_accumulation_steps", 1)) * gpus


def _length(sequence: Encoded) -> int:
    return len(sequence.ids)
