"""The base class of the codecs. A codec turns examples into the inputs of one kind of model.

It works in two steps. `prompt`, `pair` and `choice` tokenise one example into an `Encoded`. The methods that end in
`_inputs` then pad a batch of those into the tensors that the model takes.
"""

from __future__ import annotations

import datetime
import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np
import torch
import transformers

from genexp.codecs import long_texts
from genexp.codecs.chat.answers import AnswerReader
from genexp.codecs.chat.turns import ChatTemplate, conversation_of
from genexp.codecs.positions import declared_positions, usable_positions
from genexp.core.errors import GenexpError
from genexp.core.requests import IGNORED_LABEL, Encoded, Kind
from genexp.data.example import Example

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

Inputs = dict[str, Any]
Processor: TypeAlias = "PreTrainedTokenizerBase | ProcessorMixin"

# Tokenizers report a huge number when they know no limit.
_NO_LIMIT = 1_000_000_000
# A text with this many characters for each token that fits is surely too long, so the rest needn't be tokenised.
_MAX_CHARS_PER_TOKEN = 64


class Codec:
    kind: ClassVar[Kind]
    continues_prompt: ClassVar[bool] = True
    """Whether the answer extends the prompt's own sequence, as in a decoder-only model."""

    def __init__(self, config: PreTrainedConfig, processor: Processor, date: datetime.date | None = None) -> None:
        """`date` is the day that a chat template takes for today."""
        self.config = config
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        template_owner = processor if processor.chat_template else self.tokenizer
        self.chat = ChatTemplate(template_owner, self.tokenizer, self.image_token, date)
        self.answers = AnswerReader(self.chat, self.tokenizer)
        self.vocabulary_size: int | None = getattr(config.get_text_config(), "vocab_size", None)
        self.eos_id: int | None = first_set(self.tokenizer.eos_token_id, self.tokenizer.sep_token_id)
        self.pad_id: int = first_set(self.tokenizer.pad_token_id, self.eos_id, 0)
        self.positions = usable_positions(config.get_text_config())
        """How many tokens the model can read at once, or None if it has no limit."""

    @property
    def image_token(self) -> str:
        """What stands for an image in the text, if anything does."""
        return ""

    def prompt(self, example: Example, room: int = 0) -> Encoded:
        """The input to generate from, leaving `room` for the new tokens."""
        raise NotImplementedError

    def pair(self, example: Example, target: str, *, training: bool = False) -> Encoded:
        """The prompt and `target`, with labels on the target alone. For training it ends with EOS."""
        raise GenexpError(f"a {self.kind} model can't score or learn a `target`")

    def pairs(self, example: Example, target: str, *, training: bool = False) -> list[Encoded]:
        """As `pair`, with an extra sequence for each earlier answer that the chat template rewrites in later turns."""
        return [self.pair(example, target, training=training)]

    def choice(self, example: Example, text: str) -> Encoded:
        """As `pair`, but a conversation's earlier answers are only context."""
        return self.pair(example, text)

    def prompt_inputs(self, batch: Sequence[Encoded]) -> Inputs:
        return self.padded_inputs([sequence.ids for sequence in batch])

    def training_inputs(self, batch: Sequence[Encoded]) -> Inputs:
        return self.prompt_inputs(batch) | {"labels": pad([sequence.labels for sequence in batch], IGNORED_LABEL)}

    def scoring_inputs(self, batch: Sequence[Encoded]) -> tuple[Inputs, torch.Tensor]:
        """Return the inputs and the targets, which hold at each position the token that its logits should predict."""
        inputs = self.training_inputs(batch)
        if not self.continues_prompt:
            return inputs, inputs["labels"]
        return inputs, inputs.pop("labels").roll(-1, dims=1)

    def new_tokens(self, output: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        """Return what `generate` added: everything after the prompt, or after the decoder's start token."""
        start = inputs["input_ids"].shape[1] if self.continues_prompt else 1
        return output[:, start:]

    def generate_options(self, end_ids: Iterable[int]) -> dict[str, Any]:
        return {"eos_token_id": sorted(end_ids) or None, "pad_token_id": self.pad_id}

    def tokenize(self, text: str, *, special: bool = False) -> list[int]:
        """Return the text's token ids. With `special`, the tokenizer adds its special tokens, such as BOS."""
        in_pieces = len(text) > long_texts.PIECE and not special and self.tokenizer.is_fast
        if in_pieces and (ids := long_texts.tokenize_in_pieces(self.tokenizer, text)):
            return ids
        backend = None if special else self._plain_backend
        if backend and not (backend.truncation or backend.padding):  # an earlier call may have left those on
            return list(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        return list(self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])

    @functools.cached_property
    def _plain_backend(self) -> Any:
        """The Rust tokenizer, or None if the Python class adds steps to it. Called directly, it takes half the time."""
        for method in ("__call__", "_encode_plus"):
            if getattr(type(self.tokenizer), method, None) is not getattr(transformers.PreTrainedTokenizerFast, method):
                return None
        return None if self.tokenizer.split_special_tokens else self.tokenizer.backend_tokenizer

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def prompt_text(self, example: Example) -> str:
        """The prompt as the model reads it, chat template included."""
        if example.messages:
            return self.chat.served(conversation_of(example)).context
        return example.prompt or example.text or ""

    @functools.cached_property
    def context_length(self) -> int | None:
        """The model's limit in tokens, according to its config or its tokenizer. None if neither states one."""
        stated = self.tokenizer.model_max_length if self.tokenizer.model_max_length < _NO_LIMIT else None
        if self.continues_prompt:
            return self.positions or stated
        # An encoder's tokenizer may know of a lower limit.
        return min(filter(None, (self.positions, stated)), default=None)

    def max_length(self, example: Example) -> int:
        """Return how many tokens the example may have: its data's `max_length`, or else the model's limit."""
        asked = example.spec.max_length
        if not asked:
            return self.context_length or _NO_LIMIT
        declared = declared_positions(self.config.get_text_config())
        if declared and asked > declared:
            raise GenexpError(f"`max_length` is {asked}, and the model has {self.positions} positions")
        return min(asked, self.positions or asked)

    def must_cut(self, example: Example, length: int, limit: int) -> bool:
        """Whether `length` is over the limit. If it is and the data says `too_long: error`, this raises."""
        if length > limit and example.spec.too_long == "error":
            raise GenexpError(
                f"{example.origin}: {length} tokens, and {limit} fit. Set `too_long` to truncate or skip."
            )
        return length > limit

    def padded_inputs(self, ids: Sequence[Any], *, left: bool = False) -> Inputs:
        masks = [np.ones(len(row), dtype=np.int64) for row in ids]
        return {"input_ids": pad(ids, self.pad_id, left=left), "attention_mask": pad(masks, 0, left=left)}

    def encoded(
        self, example: Example, ids: Sequence[int], labels: Sequence[int] | None = None, **more: Any
    ) -> Encoded:
        """Return an `Encoded` of these tokens, with the example's images, tools and origin."""
        if example.image is not None and self.kind != "vision":
            raise GenexpError(f"{example.origin}: the data has an image, and a {self.kind} model can't see it")
        has_calls = example.tool_calls or any("tool_calls" in message for message in example.messages or ())
        # Calls are looked for in the answer unless `tools` is None. So a row with calls but no tools gets ().
        return Encoded(
            ids=np.asarray(ids, dtype=np.int32),
            more_images=example.more_images,
            tools=example.tools or (() if has_calls else None),
            labels=None if labels is None else np.asarray(labels, dtype=np.int32),
            image=example.image,
            index=example.index,
            origin=example.origin,
            chat=example.messages is not None,
            **more,
        )

    def encoder_input(self, example: Example, text: str, pair: str | None = None) -> tuple[Any, bool]:
        """Return (the tokenizer's output, whether it was cut) for an encoder."""
        limit = self.max_length(example)
        max_chars = max(long_texts.PIECE, _MAX_CHARS_PER_TOKEN * limit)
        kept = slice(max_chars) if self.tokenizer.truncation_side == "right" else slice(-max_chars, None)
        text = text[kept]
        if pair:
            pair = pair[kept]
        tokens = self.tokenizer(text, pair, verbose=False)
        cut = self.must_cut(example, len(tokens["input_ids"]), limit)
        if cut:
            tokens = self.tokenizer(text, pair, truncation=True, max_length=limit)
        return tokens, cut

    def target_ids(self, example: Example, target: str, training: bool) -> tuple[list[int], bool]:
        """Return (labels, whether they were cut) for an encoder-decoder. The labels have the special tokens."""
        ids = list(self.tokenizer(text_target=target, verbose=False)["input_ids"])
        if training and self.eos_id is not None and self.eos_id not in ids[-2:]:  # mBART's language follows its EOS
            ids.append(self.eos_id)
        # LED's decoder has fewer positions than its encoder.
        limit = min(self.max_length(example), getattr(self.config, "max_decoder_position_embeddings", _NO_LIMIT))
        return ids[:limit], self.must_cut(example, len(ids), limit)


def pad(rows: Sequence[Any], value: int, *, left: bool = False) -> torch.Tensor:
    width = max(map(len, rows))
    padded = np.full((len(rows), width), value, dtype=np.int64)
    for line, row in zip(padded, rows, strict=True):
        start = width - len(row) if left else 0
        line[start : start + len(row)] = row
    return torch.from_numpy(padded)


def first_set(*values: Any) -> Any:
    """Return the first value that is not None. Unlike with `or`, a token id of 0 counts."""
    return next((value for value in values if value is not None), None)
