"""Decoding through `model.generate`, for everything that has no packed path."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from transformers import LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from genexp.backends.sampling import Draw, Ending, Sampler
from genexp.codecs.codec import Codec, Inputs
from genexp.core import heartbeat
from genexp.core.requests import Generate

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PASSED_ON = ("min_new_tokens", "repetition_penalty", "no_repeat_ngram_size", "length_penalty", "early_stopping")


class _SeededSampling(LogitsProcessor):
    def __init__(self, sampler: Sampler, draws: Sequence[Draw]) -> None:
        self._sampler, self._streams = sampler, [sampler.stream(draw) for draw in draws]

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return self._sampler.scores(scores, self._streams)


class _EachStep(StoppingCriteria):
    """Reports progress, and stops at stop strings. transformers' own also match text that begins in the prompt."""

    def __init__(self, ending: Ending, codec: Codec, inputs: Inputs, draws: Sequence[Draw]) -> None:
        self._ending, self._codec, self._inputs, self._draws = ending, codec, inputs, draws

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor, **_: Any) -> torch.Tensor:
        heartbeat.beat()
        rows = self._codec.new_tokens(input_ids, self._inputs).tolist()
        beams = len(rows) // len(self._draws)
        stops = [self._ending.has_stop_string(row, self._draws[at // beams].prompt) for at, row in enumerate(rows)]
        return torch.tensor(stops, device=input_ids.device)


def generate_batch(
    model: PreTrainedModel,
    codec: Codec,
    inputs: Inputs,
    draws: Sequence[Draw],
    options: Generate,
    sampler: Sampler,
    ending: Ending,
) -> list[list[int]]:
    output = model.generate(
        **inputs,
        **codec.generate_options(ending.ids),
        **draws[0].prompt.start or {},
        **{name: getattr(options, name) for name in _PASSED_ON if getattr(options, name) is not None},
        max_new_tokens=options.max_new_tokens,
        num_beams=options.num_beams,
        do_sample=False,
        num_return_sequences=1,
        logits_processor=LogitsProcessorList([_SeededSampling(sampler, draws)] if options.do_sample else []),
        stopping_criteria=StoppingCriteriaList([_EachStep(ending, codec, inputs, draws)]),
        use_cache=True,
        synced_gpus=False,
        return_dict_in_generate=False,
    )
    return codec.new_tokens(output, inputs).tolist()
