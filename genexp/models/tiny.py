"""A tiny GPT-2 with seeded random weights and a byte-level tokenizer. It needs no download."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

NAME = "generated:gpt2"

_EOS = "<|endoftext|>"
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}" + _EOS + "{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def tiny_tokenizer(**options: Any) -> PreTrainedTokenizerFast:
    """Return a tokenizer with one token for each of the 256 bytes, and the end-of-text token as id 256."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), _EOS]
    vocabulary = {symbol: token_id for token_id, symbol in enumerate(symbols)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    options = {"eos_token": _EOS, "chat_template": _CHAT_TEMPLATE} | options
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options)


def tiny_config(**overrides: Any) -> GPT2Config:
    sizes = {"vocab_size": 257, "n_positions": 256, "n_embd": 64, "n_layer": 2, "n_head": 4}
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return GPT2Config(**{**sizes, **no_dropout, "bos_token_id": 256, "eos_token_id": 256, **overrides})


def tiny_model(config: PreTrainedConfig | None = None, build: Any = GPT2LMHeadModel) -> PreTrainedModel:
    """Return `build(config)` with the same random weights in every run. The caller's random state is kept."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return build(config or tiny_config())
