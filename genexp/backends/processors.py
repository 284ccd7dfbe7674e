"""The settings that alter logits before a token is chosen, applied to each row as if it were alone."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch
import transformers as tf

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
BATCHED_SETTINGS = frozenset({"repetition_penalty", "min_new_tokens"})
PACKED_SETTINGS = BATCHED_SETTINGS | frozenset(
    "sequence_bias no_repeat_ngram_size bad_words_ids min_length forced_bos_token_id forced_eos_token_id "
    "remove_invalid_values exponential_decay_length_penalty suppress_tokens begin_suppress_tokens "
    "renormalize_logits".split()
)


def logits_settings(model: PreTrainedModel, options: Generate) -> dict[str, Any]:
    """Ours and the model's."""
    configured = getattr(base_of(model), "generation_config", None)
    settings = configured.to_diff_dict() if configured is not None else {}
    settings |= {name: getattr(options, name) for name in _OPTIONS if getattr(options, name) is not None}
    if settings.get("min_new_tokens") is not None:  # also 0 takes its place
        settings.pop("min_length", None)
    settings = {name: value for name, value in settings.items() if _alters_logits(name, value)}
    try:
        Generate(**{name: settings[name] for name in _OPTIONS if name in settings})
    except SettingError as error:  # `options` have been checked, so the value is the model's
        raise GenexpError(f"the model's generation config has a bad {error}. Set `generate.{error.key}`") from None
    return settings


def for_one_row(
    settings: Mapping[str, Any], prompt: int, new_tokens: int, end_ids: Collection[int], device: torch.device
) -> tf.LogitsProcessorList:
    """transformers' own processors, in the order of `generate`, for a prompt of that length."""
    ends = torch.tensor(sorted(end_ids), device=device, dtype=torch.long)
    begin = prompt + (prompt == 1 and "forced_bos_token_id" in settings)
    makers: dict[str, Any] = {
        "sequence_bias": tf.SequenceBiasLogitsProcessor,
        "repetition_penalty": lambda penalty: tf.RepetitionPenaltyLogitsProcessor(float(penalty)),
        "no_repeat_ngram_size": tf.NoRepeatNGramLogitsProcessor,
        "bad_words_ids": lambda words: tf.NoBadWordsLogitsProcessor(words, ends),
        "min_length": lambda least: tf.MinLengthLogitsProcessor(least, ends),
        "min_new_tokens": lambda least: tf.MinNewTokensLengthLogitsProcessor(prompt, least, ends),
        "forced_bos_token_id": tf.ForcedBOSTokenLogitsProcessor,
        "forced_eos_token_id": lambda token: tf.ForcedEOSTokenLogitsProcessor(prompt + new_tokens, token, device),
        "remove_invalid_values": lambda _: tf.InfNanRemoveLogitsProcessor(),
        "exponential_decay_length_penalty": lambda decay: tf.ExponentialDecayLengthPenalty(decay, ends, prompt),
        "suppress_tokens": lambda tokens: tf.SuppressTokensLogitsProcessor(tokens, device),
        "begin_suppress_tokens": lambda tokens: tf.SuppressTokensAtBeginLogitsProcessor(tokens, begin, device),
    }
    return tf.LogitsProcessorList(make(settings[name]) for name, make in makers.items() if name in settings)


def penalise_repeats(logits: torch.Tensor, history: torch.Tensor, penalty: float) -> torch.Tensor:
    """A row of `history` is padded with one of its own tokens."""
    seen = logits.gather(1, history)
    return logits.scatter_(1, history, torch.where(seen < 0, seen * penalty, seen / penalty))


def _alters_logits(name: str, value: Any) -> bool:
    if name in _OVERRIDDEN or name.startswith("_") or value is None:
        return False
    return name.endswith("_id") or (bool(value) and value != _NEUTRAL.get(name))  # 0 is a token's id too
