"""Decoding through `model.generate`, for everything that has no packed path."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from transformers import LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from genexp.backends.processors import for_one_row
from genexp.backends.sampling import DecodingStrategy, Draw, Sampler
from genexp.backends.stopping import StopConditions
from genexp.codecs.codec import Codec, Inputs
from genexp.core import heartbeat
from genexp.core.requests import Generate

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PASSED_ON = ("min_new_tokens", "repetition_penalty", "no_repeat_ngram_size", "length_penalty", "early_stopping")
# These would read a decoder's padding as text, so they are turned off and applied to each row without it.
_PROMPT_READING_SETTINGS_OFF = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
# With only these settings, padding a batch changes no answer.
ALLOW_PADDING = frozenset(
    {*_PROMPT_READING_SETTINGS_OFF, "min_new_tokens", "forced_eos_token_id", "remove_invalid_values", "suppress_tokens"}
    | {"begin_suppress_tokens", "bad_words_ids"}
)


class _WithoutPadding(LogitsProcessor):
    """Applies logits processors to each row with its left padding cut off."""

    def __init__(self, processors: LogitsProcessorList, attention_mask: torch.Tensor) -> None:
        self._processors = processors
        self._padding = (attention_mask == 0).sum(dim=1).tolist()

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        beams = len(input_ids) // len(self._padding)
        rows = (input_ids[row_index, None, self._padding[row_index // beams] :] for row_index in range(len(input_ids)))
        return torch.cat([self._processors(row, scores[row_index, None]) for row_index, row in enumerate(rows)])


class _SeededSampling(LogitsProcessor):
    """Samples with genexp's `Sampler`, and masks all other tokens so that greedy decoding takes the sampled one."""

    def __init__(self, sampler: Sampler, draws: Sequence[Draw]) -> None:
        self._sampler = sampler
        self._keys = torch.tensor([sampler.key(draw) for draw in draws])
        self._generated = 0

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        keys = self._keys = self._keys.to(scores.device)
        drawn = self._sampler.choose(scores, keys, torch.full_like(keys, self._generated))
        self._generated += 1
        return torch.full_like(scores, -torch.inf).scatter_(1, drawn[:, None], 0)


class _StopAtStrings(StoppingCriteria):
    """Stops at stop strings, and reports a heartbeat. transformers' criterion also matches text begun in the prompt."""

    def __init__(self, stopping: StopConditions, codec: Codec, inputs: Inputs, draws: Sequence[Draw]) -> None:
        self._stopping, self._codec, self._inputs, self._draws = stopping, codec, inputs, draws

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor, **_: Any) -> torch.Tensor:
        heartbeat.beat()
        if not self._stopping.has_stop_strings:
            return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        rows = self._codec.new_tokens(input_ids, self._inputs).cpu().numpy()
        beams = len(rows) // len(self._draws)
        stops = [
            self._stopping.has_stop_string(row, self._draws[row_index // beams].prompt)
            for row_index, row in enumerate(rows)
        ]
        return torch.tensor(stops).to(input_ids.device, non_blocking=True)


def generate_batch(
    model: PreTrainedModel,
    codec: Codec,
    inputs: Inputs,
    draws: Sequence[Draw],
    options: Generate,
    strategy: DecodingStrategy,
    stopping: StopConditions,
) -> list[list[int]]:
    """Return the new tokens of each row in one batch. A row that ends early is padded."""
    settings = {name: getattr(options, name) for name in _PASSED_ON if getattr(options, name) is not None}
    processors = LogitsProcessorList()
    prompt_reading_settings = {
        name: value for name, value in strategy.settings.items() if name in _PROMPT_READING_SETTINGS_OFF
    }
    if prompt_reading_settings and codec.continues_prompt and not inputs["attention_mask"].all():
        settings |= _PROMPT_READING_SETTINGS_OFF
        processors.append(
            _WithoutPadding(
                for_one_row(prompt_reading_settings, prompt_length=0, new_tokens=0, end_ids=(), device=model.device),
                inputs["attention_mask"],
            )
        )
    if options.do_sample:
        processors.append(_SeededSampling(strategy.sampler, draws))
    output = model.generate(
        **inputs,
        **codec.generate_options(stopping.ids),
        **(draws[0].prompt.start or {}),
        **settings,
        max_new_tokens=options.max_new_tokens,
        num_beams=options.num_beams,
        do_sample=False,
        num_return_sequences=1,
        logits_processor=processors,
        stopping_criteria=StoppingCriteriaList([_StopAtStrings(stopping, codec, inputs, draws)]),
        use_cache=True,
        prompt_lookup_num_tokens=None,  # Prompt lookup changes no answer, and allows only one row per batch.
        synced_gpus=False,
        return_dict_in_generate=False,
    )
    return codec.new_tokens(output, inputs).tolist()
