"""The training data in the form that TRL's trainers take.

genexp tokenises it, and TRL gets token ids. So a prompt has exactly the tokens that evaluation gives it, whatever the
template, the tools and the tokenizer's BOS. The cache, mixtures, counts and overlap keys are those of dataset.py.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc

from genexp.backends.stopping import StopConditions
from genexp.codecs.audit import Audit
from genexp.codecs.causal import CausalCodec
from genexp.codecs.codec import Codec
from genexp.codecs.pairs import encode_pair
from genexp.core.errors import GenexpError, under_key
from genexp.core.requests import Generate
from genexp.data.example import Example
from genexp.data.spec import DataSpec
from genexp.rewards.scoring import Case, RewardFunction, TokenReader, cases_for
from genexp.rewards.settings import Reward
from genexp.training.dataset import SequenceLayout, TrainingData, prepare_dataset
from genexp.training.sequences import encoded_examples, streamed, with_usual_columns

if TYPE_CHECKING:
    from transformers import GenerationConfig

_IDS = pa.list_(pa.int32())
_SHARED_COLUMNS = [("origin", pa.string()), ("chat", pa.bool_()), ("cut", pa.bool_()), ("length", pa.int32())]


@dataclass(frozen=True)
class PairLayout(SequenceLayout):
    """The columns of TRL's `DataCollatorForPreference`."""

    method = "dpo"
    schema = pa.schema([("prompt_ids", _IDS), ("chosen_ids", _IDS), ("rejected_ids", _IDS), *_SHARED_COLUMNS])

    def rows(self, spec: DataSpec, codec: Codec, audit: Audit, keys: IO[bytes] | None) -> Iterator[dict[str, Any]]:
        return encoded_examples(spec, codec, audit, keys, self._row)

    def _row(self, example: Example, codec: Codec, audit: Audit) -> list[dict[str, Any]]:
        pair = encode_pair(example, _text_decoder(codec, example, self.method), audit)
        if pair is None:
            return []
        length = len(pair.prompt) + max(len(pair.chosen), len(pair.rejected))
        ids = {"prompt_ids": pair.prompt, "chosen_ids": pair.chosen, "rejected_ids": pair.rejected}
        return [ids | _shared_columns(example, pair.cut, length)]


@dataclass(frozen=True)
class PromptLayout(SequenceLayout):
    """A prompt's token ids, which leave room for the completion, and the index of its example."""

    max_completion_length: int

    method = "grpo"
    schema = pa.schema([("prompt", _IDS), ("index", pa.int64()), *_SHARED_COLUMNS])

    def rows(self, spec: DataSpec, codec: Codec, audit: Audit, keys: IO[bytes] | None) -> Iterator[dict[str, Any]]:
        return encoded_examples(spec, codec, audit, keys, self._row)

    def _row(self, example: Example, codec: Codec, audit: Audit) -> list[dict[str, Any]]:
        limit = _text_decoder(codec, example, self.method).max_length(example)
        if limit - self.max_completion_length < 2:
            raise GenexpError(
                f"trainer.max_completion_length is {self.max_completion_length}, "
                f"which leaves no room for a prompt in {limit} tokens"
            )
        prompt = codec.prompt(example, room=self.max_completion_length)
        audit.note(example, [prompt])
        if prompt.cut and example.spec.too_long == "skip":
            return []
        return [{"prompt": prompt.ids, "index": example.index} | _shared_columns(example, prompt.cut, len(prompt.ids))]


@dataclass(frozen=True)
class PreferenceData(TrainingData):
    def labelled_tokens(self) -> set[int]:
        token_ids: set[int] = set()
        for chunk in self.rows.data.column("chosen_ids").chunks:
            token_ids.update(pc.unique(chunk.flatten()).to_pylist())
        return token_ids


@dataclass(frozen=True)
class PromptData(TrainingData):
    """The column `example` is a row's position. TRL hands it to the rewards, which look the row up by it."""

    codec: Codec
    rewards: Sequence[Reward]
    cases: Sequence[Sequence[Case]]
    """For each reward, what it needs to know of each row."""
    max_completion_length: int

    def labelled_tokens(self) -> set[int]:
        return set()

    @property
    def reward_weights(self) -> list[float]:
        return [reward.weight for reward in self.rewards]

    @property
    def end_ids(self) -> list[int]:
        """The tokens that end an answer in evaluation, beside those of the model's generation config."""
        shared_stops = set.intersection(*(set(reward.evaluator.generate.stop_strings) for reward in self.rewards))
        return sorted(StopConditions(self.codec, Generate(stop=tuple(shared_stops)), None, self.has_conversations).ids)

    def reward_functions(self, generation_config: GenerationConfig | None) -> list[RewardFunction]:
        return [
            _RewardOfRows(reward, cases, TokenReader(reward, self.codec, generation_config, self.max_completion_length))
            for reward, cases in zip(self.rewards, self.cases, strict=True)
        ]


class _RewardOfRows(RewardFunction):
    def __init__(self, reward: Reward, cases: Sequence[Case], reader: TokenReader) -> None:
        super().__init__(reward, list({id(case.evaluator): case.evaluator for case in cases}.values()))
        self._cases, self._reader = cases, reader

    def answered(self, columns: dict[str, Any]) -> list[tuple[Case, Any]]:
        cases = [self._cases[position] for position in columns["example"]]
        return list(zip(cases, self._reader.read(cases, columns["completion_ids"]), strict=True))


def preference_data(spec: DataSpec, codec: Codec) -> PreferenceData:
    """Return DPO's data. Every rank must call this."""
    return PreferenceData(**vars(prepare_dataset(spec, codec, PairLayout())))


def prompt_data(spec: DataSpec, codec: Codec, rewards: Sequence[Reward], max_completion_length: int) -> PromptData:
    """Return GRPO's data. Every rank must call this, and keeps the examples in memory for the rewards."""
    data = prepare_dataset(spec, codec, PromptLayout(max_completion_length))
    rows = datasets.Dataset(data.rows.with_format("arrow")[:])  # One table in memory, in the shuffled order.
    indexes = rows.data.column("index").to_pylist()
    cases: list[list[Case]] = [[] for _ in rewards]
    start = 0
    for part, (size, _) in zip(spec.parts, data.parts, strict=True):
        with under_key(part.key):
            part_spec = with_usual_columns(part.spec, codec, "grpo")
            examples = list(streamed(part_spec))
        for reward, cases_so_far in zip(rewards, cases, strict=True):
            part_cases = cases_for(reward, part_spec, examples, codec)
            cases_so_far += [part_cases[index] for index in indexes[start : start + size]]
        start += size
    return PromptData(
        **vars(data) | {"rows": rows.add_column("example", list(range(len(rows))))},
        codec=codec,
        rewards=rewards,
        cases=cases,
        max_completion_length=max_completion_length,
    )


def _shared_columns(example: Example, cut: bool, length: int) -> dict[str, Any]:
    return {"origin": example.origin, "chat": example.messages is not None, "cut": cut, "length": length}


def _text_decoder(codec: Codec, example: Example, method: str) -> CausalCodec:
    """Return the codec, or raise if the method can't train this model or this row."""
    if not isinstance(codec, CausalCodec):
        raise GenexpError(f"trainer.method={method} needs a decoder-only model, and this one is a {codec.kind} model")
    if example.images:
        raise GenexpError(f"{example.origin}: the row has an image, and trainer.method={method} takes only text")
    return codec
