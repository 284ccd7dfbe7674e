"""The generation config of an export, under which plain `generate` decodes as the run did."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypedDict

from transformers import GenerationConfig

from genexp.codecs.codec import Codec

# How many tokens `generate` writes when nothing sets a length.
_DEFAULT_NEW_TOKENS = 20
# genexp ignores these in a model's own generation config, and each would change what plain `generate` writes.
_NON_GREEDY_OPTIONS = (
    "do_sample temperature top_k top_p top_h min_p typical_p epsilon_cutoff eta_cutoff num_beams num_return_sequences"
).split()
_BEAM_OPTIONS = ("length_penalty", "early_stopping")


class Decoding(TypedDict):
    """How a run generated. Checkpoints and adapters keep it as JSON."""

    end_ids: list[int]
    """The tokens that ended an answer, beside those that the model's generation config lists."""
    max_new_tokens: int | None
    """The most that any evaluator allowed. None if none generated."""
    options: dict[str, Any]
    """Arguments of `generate`, such as `repetition_penalty`."""


def assumed_decoding(codec: Codec) -> Decoding:
    """Return the decoding of a model with no record of its run. A chat model stops at the end of its turn."""
    end_ids = [codec.eos_id]
    if codec.processor.chat_template or codec.tokenizer.chat_template:
        endings, added_tokens = codec.chat.endings, codec.tokenizer.get_added_vocab()
        end_ids += [added_tokens.get(token) for token in (*endings.written, *endings.of_next_turn)]
    return {
        "end_ids": [token_id for token_id in end_ids if token_id is not None],
        "max_new_tokens": None,
        "options": {},
    }


def exported_generation_config(model_config: GenerationConfig, decoding: Decoding, codec: Codec) -> GenerationConfig:
    """Return a copy of the model's generation config, changed only where it would not give the run's answers."""
    config = copy.deepcopy(model_config)
    if model_config.do_sample or (model_config.num_beams or 1) > 1:
        for name in _NON_GREEDY_OPTIONS:
            setattr(config, name, None)
    for name, value in decoding["options"].items():
        setattr(config, name, value)
    if (config.num_beams or 1) == 1:
        for name in _BEAM_OPTIONS:
            setattr(config, name, None)

    model_end_ids = _as_list(model_config.eos_token_id)
    end_ids = list(dict.fromkeys([*model_end_ids, *decoding["end_ids"]]))
    if end_ids != model_end_ids:
        config.eos_token_id = end_ids
    if decoding["max_new_tokens"]:
        _raise_length_limit(config, decoding["max_new_tokens"], codec)
    return config


def save_generation_config(config: GenerationConfig | None, folder: Path) -> None:
    """Save without validation. `save_pretrained` refuses common flaws, such as a temperature without `do_sample`."""
    if config:
        config.to_json_file(folder / "generation_config.json")


def _raise_length_limit(config: GenerationConfig, new_tokens: int, codec: Codec) -> None:
    """Let `generate` write at least `new_tokens`, the most that the run's evaluators allowed.

    Where possible this raises `max_length` and leaves `max_new_tokens` unset. The latter would override the
    `max_length` that tools such as lm-eval pass, and so cut their answers short.
    """
    if config.max_new_tokens:
        config.max_new_tokens = max(config.max_new_tokens, new_tokens)
    elif config.max_length or new_tokens > _DEFAULT_NEW_TOKENS:
        if codec.context_length:
            config.max_length = max(config.max_length or 0, codec.context_length, new_tokens + 1)
        else:
            config.max_length = None
            config.max_new_tokens = new_tokens


def _as_list(token_ids: int | Iterable[int] | None) -> list[int]:
    if token_ids is None:
        return []
    return [token_ids] if isinstance(token_ids, int) else list(token_ids)
