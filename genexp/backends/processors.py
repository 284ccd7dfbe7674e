"""Logits processors: the generation settings that alter logits. Every row is processed as if it were alone."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch
import transformers

from genexp.core.errors import GenexpError, SettingError
from genexp.core.requests import Generate
from genexp.core.wrappers import base_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Generation settings that genexp sets itself, or that leave the choice of token alone.
_OVERRIDDEN = frozenset(
    "bos_token_id eos_token_id pad_token_id decoder_start_token_id max_length max_new_tokens do_sample temperature "
    "top_k top_p min_p typical_p num_beams num_return_sequences length_penalty early_stopping use_cache "
    "cache_implementation output_attentions output_hidden_states output_scores return_dict_in_generate "
    "transformers_version prompt_lookup_num_tokens".split()
)
_NEUTRAL = {"repetition_penalty": 1.0, "encoder_repetition_penalty": 1.0, "guidance_scale": 1.0}
_OPTIONS = ("min_new_tokens", "repetition_penalty", "no_repeat_ngram_size")
# The packed decoder applies these to the whole batch at once, on the device.
BATCHED_SETTINGS = frozenset({"repetition_penalty", "no_repeat_ngram_size", "min_new_tokens"})
# It applies the rest of these row by row. Any setting that is not here needs `model.generate`.
PACKED_SETTINGS = BATCHED_SETTINGS | frozenset(
    "sequence_bias bad_words_ids min_length forced_bos_token_id forced_eos_token_id "
    "remove_invalid_values exponential_decay_length_penalty suppress_tokens begin_suppress_tokens "
    "renormalize_logits".split()
)


def logits_settings(model: PreTrainedModel, options: Generate) -> dict[str, Any]:
    """Return the settings that alter logits, from the model's generation config and, overriding it, `options`."""
    configured = getattr(base_of(model), "generation_config", None)
    settings = configured.to_diff_dict() if configured is not None else {}
    settings |= {name: getattr(options, name) for name in _OPTIONS if getattr(options, name) is not None}
    if settings.get("min_new_tokens") is not None:  # As in transformers, even 0 overrides `min_length`.
        settings.pop("min_length", None)
    settings = {name: value for name, value in settings.items() if _alters_logits(name, value)}
    try:
        Generate(**{name: settings[name] for name in _OPTIONS if name in settings})
    except SettingError as error:  # `options` have been checked, so the value is the model's
        raise GenexpError(f"the model's generation config has a bad {error}. Set `generate.{error.key}`") from None
    return settings


def for_one_row(
    settings: Mapping[str, Any], prompt_length: int, new_tokens: int, end_ids: Collection[int], device: torch.device
) -> transformers.LogitsProcessorList:
    """Return transformers' logits processors for one unpadded row, in the order in which `generate` applies them."""
    end_tokens = torch.tensor(sorted(end_ids), device=device, dtype=torch.long)
    begin = prompt_length
    if prompt_length == 1 and "forced_bos_token_id" in settings:
        begin += 1
    makers: dict[str, Any] = {
        "sequence_bias": transformers.SequenceBiasLogitsProcessor,
        "repetition_penalty": lambda penalty: transformers.RepetitionPenaltyLogitsProcessor(float(penalty)),
        "no_repeat_ngram_size": transformers.NoRepeatNGramLogitsProcessor,
        "bad_words_ids": lambda words: transformers.NoBadWordsLogitsProcessor(words, end_tokens),
        "min_length": lambda minimum: transformers.MinLengthLogitsProcessor(minimum, end_tokens),
        "min_new_tokens": lambda minimum: transformers.MinNewTokensLengthLogitsProcessor(
            prompt_length, minimum, end_tokens
        ),
        "forced_bos_token_id": transformers.ForcedBOSTokenLogitsProcessor,
        "forced_eos_token_id": lambda token: transformers.ForcedEOSTokenLogitsProcessor(
            prompt_length + new_tokens, token, device
        ),
        "remove_invalid_values": lambda _: transformers.InfNanRemoveLogitsProcessor(),
        "exponential_decay_length_penalty": lambda decay: transformers.ExponentialDecayLengthPenalty(
            decay, end_tokens, prompt_length
        ),
        "suppress_tokens": lambda tokens: transformers.SuppressTokensLogitsProcessor(tokens, device),
        "begin_suppress_tokens": lambda tokens: transformers.SuppressTokensAtBeginLogitsProcessor(
            tokens, begin, device
        ),
    }
    return transformers.LogitsProcessorList(make(settings[name]) for name, make in makers.items() if name in settings)


def penalise_repeats(logits: torch.Tensor, history: torch.Tensor, penalty: float) -> torch.Tensor:
    """Apply the repetition penalty to a batch, in place. A row of `history` must be padded with a token that it has."""
    seen = logits.gather(1, history)
    return logits.scatter_(1, history, torch.where(seen < 0, seen * penalty, seen / penalty))


def ban_repeated_ngrams(logits: torch.Tensor, history: torch.Tensor, last: torch.Tensor, size: int) -> torch.Tensor:
    """Rule out, in place, each token that would repeat an n-gram of this size. `last` is where each row ends."""
    count = history.shape[1] - size + 1
    if count <= 0:
        return logits
    # There is one column for each n-gram of the history. It is banned if the row ends as the n-gram begins.
    is_banned = torch.arange(size - 1, history.shape[1], device=history.device) <= last[:, None]
    for offset in range(size - 1):
        token = history.gather(1, (last[:, None] - (size - 2) + offset).clamp(min=0))
        is_banned &= history[:, offset : offset + count] == token
    ceilings = torch.full_like(is_banned, torch.inf, dtype=logits.dtype).masked_fill_(is_banned, -torch.inf)
    return logits.scatter_reduce_(1, history[:, size - 1 :], ceilings, "amin")


def _alters_logits(name: str, value: Any) -> bool:
    if name in _OVERRIDDEN or name.startswith("_") or value is None:
        return False
    return name.endswith("_id") or (bool(value) and value != _NEUTRAL.get(name))  # 0 is a token's id too
