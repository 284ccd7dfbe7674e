"""Finding out which rows may share a batch when a model runs its own forward pass, by probing it on made-up rows.

An attention mask doesn't make padding harmless. Some models take a token's place in the batch for its position,
some let padding into a convolution or a recurrent state, and some attend differently once there is a mask at all.
"""

from __future__ import annotations

import enum
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch

from genexp.backends import probing
from genexp.backends.batching import on_device
from genexp.codecs.codec import Codec
from genexp.core.errors import GenexpError, describe
from genexp.core.requests import IGNORED_LABEL, Encoded
from genexp.core.wrappers import base_of
from genexp.models import architectures
from genexp.models.memory import is_out_of_memory

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger(__name__)

Task = Literal["generate", "score", "classify"]

_NARROW_WIDTH = 64
_NEW_TOKENS = 2
_POSITIONS_COMPARED = 16


class Batching(enum.Enum):
    PADDED = "padded"
    EQUAL_LENGTHS = "rows of equal length"
    ONE_ROW = "one row at a time"


class _Output(NamedTuple):
    """What the model made of one row."""

    logits: torch.Tensor
    """The logits of the compared positions or steps, as (positions, vocabulary)."""
    first_token: int | None = None
    """The token that generation chose first."""


class PaddingProbe:
    """Runs rows alone and in a batch, through the codec as real rows go, and compares their logits."""

    def __init__(
        self, model: PreTrainedModel, codec: Codec, device: torch.device, task: Task, request: Encoded
    ) -> None:
        """`request` is a real row. It lends its image and languages to a model that can't run without them."""
        self._model, self._codec, self._device = model, codec, device
        self._task, self._request = task, request
        self._needs_an_image = codec.kind == "vision" and not codec.image_token
        self._verdicts: dict[int, Batching] = {}
        self.fails_alone = False
        """Whether the model raised an error even for a single row, with no padding."""

    def batching(self, width: int) -> Batching:
        """Return which rows may share a batch that is up to `width` tokens wide."""
        if self._task == "generate" and self._needs_an_image and self._codec.continues_prompt:
            return Batching.EQUAL_LENGTHS  # BLIP and GIT count positions from the start of the batch
        if self._codec.config.model_type in architectures.CHANGED_BY_A_PROBE:
            return Batching.EQUAL_LENGTHS
        if self._task != "classify" and architectures.pads_safely(self._model):
            return Batching.PADDED

        narrow = self._within_context(_NARROW_WIDTH)
        if narrow not in self._verdicts:
            self._verdicts[narrow] = self._try_short_rows(narrow)
        if self._verdicts[narrow] is Batching.PADDED and architectures.selects_keys(self._codec.config, width):
            return Batching.EQUAL_LENGTHS
        # A model may work differently beyond some length, so wide batches have their own probe. Rounding up to a power
        # of two keeps these few, and a batch's verdict independent of which batches came before it.
        wide = self._within_context(1 << (width - 1).bit_length())
        if wide <= narrow or self._verdicts[narrow] is not Batching.PADDED:
            return self._verdicts[narrow]
        if wide not in self._verdicts:
            rows = [self._made_up_row(length, seed=length) for length in (wide * 5 // 8 + 1, wide - 1)]
            pads = self._batch_matches_single_rows(rows, [self._run([row]) for row in rows], wide)
            self._verdicts[wide] = Batching.PADDED if pads else Batching.EQUAL_LENGTHS
        return self._verdicts[wide]

    def _within_context(self, width: int) -> int:
        return min(width, self._codec.positions - _NEW_TOKENS) if self._codec.positions else width

    def _try_short_rows(self, width: int) -> Batching:
        """Return the most efficient batching that changes no logits for rows of up to `width` tokens."""
        rows = [self._made_up_row(length, seed=length) for length in (width // 8 + 2, width * 5 // 8 + 1, width - 1)]
        alone = [self._run([row]) for row in rows]
        self.fails_alone = not all(alone)
        may_pad = not architectures.depends_on_batch_length(self._codec.config)
        if may_pad and self._batch_matches_single_rows(rows, alone, width):
            return Batching.PADDED
        if self._batch_matches_single_rows(rows[1:2], alone[1:2], len(rows[1].ids)):
            return Batching.EQUAL_LENGTHS
        return Batching.ONE_ROW

    def _batch_matches_single_rows(self, rows: Sequence[Encoded], alone: Sequence[list[_Output]], width: int) -> bool:
        """Whether `rows` give the logits that each gave alone, beside another row of `width` tokens."""
        if not all(alone):
            return False
        batched = self._run([self._made_up_row(width, seed=0), *rows])
        if not batched:
            return False
        for in_batch, (unbatched,) in zip(batched[1:], alone, strict=True):
            # Where two logits tie, rounding may choose another token. Only the first step is comparable then.
            steps = None if in_batch.first_token == unbatched.first_token else 1
            if not probing.within_rounding(
                in_batch.logits[:steps], unbatched.logits[:steps], base_of(self._model).dtype
            ):
                return False
        return True

    def _run(self, rows: Sequence[Encoded]) -> list[_Output]:
        """Return each row's output, or an empty list if the model raises an error."""
        run = {"generate": self._generate, "score": self._score, "classify": self._classify}[self._task]
        try:
            return run(rows)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, GenexpError):
                raise
            log.debug("The model failed on %d made-up rows. %s", len(rows), describe(error))
            return []

    def _made_up_row(self, length: int, seed: int) -> Encoded:
        ids = probing.random_tokens(length, seed)
        if self._codec.vocabulary_size:
            ids %= self._codec.vocabulary_size
        if not self._codec.continues_prompt and self._codec.eos_id is not None:
            ids[ids == self._codec.eos_id] -= 1
            ids[-1] = self._codec.eos_id  # BART's and T5's classifiers read their one EOS
        labels = ids.copy()
        if self._codec.continues_prompt:
            labels[0] = IGNORED_LABEL
        row = Encoded(ids=ids, labels=labels, origin=self._request.origin, start=self._request.start)
        return replace(row, image=self._request.image) if self._needs_an_image else row

    def _score(self, rows: Sequence[Encoded]) -> list[_Output]:
        inputs, labels = self._codec.scoring_inputs(rows)
        logits = self._model(**on_device(inputs, self._model, self._device), use_cache=False).logits
        logits = logits[:, logits.shape[1] - labels.shape[1] :]  # image features may come first
        outputs = []
        for row_logits, row_labels in zip(logits, labels, strict=True):
            scored = (row_labels != IGNORED_LABEL).nonzero()[:, 0]
            outputs.append(_Output(row_logits[scored[-_POSITIONS_COMPARED:]]))
        return outputs

    def _classify(self, rows: Sequence[Encoded]) -> list[_Output]:
        logits = self._model(**on_device(self._codec.prompt_inputs(rows), self._model, self._device)).logits
        # Rounding is judged by the spread of a row's logits. These two give one to a regression head's single logit,
        # and to a new head whose logits are all near zero.
        least_spread = logits.new_tensor([-0.1, 0.1])
        return [_Output(torch.cat([row_logits, least_spread])[None]) for row_logits in logits]

    def _generate(self, rows: Sequence[Encoded]) -> list[_Output]:
        output = self._model.generate(
            **on_device(self._codec.prompt_inputs(rows), self._model, self._device),
            **(rows[0].start or {}),
            pad_token_id=self._codec.pad_id,
            min_new_tokens=_NEW_TOKENS,
            max_new_tokens=_NEW_TOKENS,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            use_cache=True,
            prompt_lookup_num_tokens=None,
            synced_gpus=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        logits = torch.stack(output.logits, dim=1)
        first_tokens = output.sequences[:, -logits.shape[1]].tolist()
        return [_Output(row_logits, token) for row_logits, token in zip(logits, first_tokens, strict=True)]
