"""Checking on a few tokens whether the packed path is right for an architecture that genexp doesn't know."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import numpy as np
import torch

from genexp.backends.packed.kv_cache import PagedKVCache
from genexp.backends.packed.prefill import Prefill
from genexp.backends.probing import random_tokens, within_rounding
from genexp.core.errors import GenexpError, describe
from genexp.models.attention import AttentionSpec
from genexp.models.memory import is_out_of_memory
from genexp.models.packed_forward import packed_attention

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

log = logging.getLogger(__name__)

_PREFIX_LENGTH = 11


def matches_own_forward(model: PreTrainedModel, device: torch.device) -> bool:
    """Whether the model gives the same logits packed as through its own forward pass. An error counts as no."""
    try:
        return _packed_logits_agree(model, device)
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, GenexpError):
            raise
        log.debug("%s can't run packed. %s", model.config.model_type, describe(error))
        return False


def _packed_logits_agree(model: PreTrainedModel, device: torch.device) -> bool:
    """Whether two sequences with a shared prefix, packed into one row, give the logits that they give alone."""
    first = random_tokens(19, seed=0)
    second = np.concatenate([first[:_PREFIX_LENGTH], random_tokens(9, seed=1)])
    alone = [
        model(input_ids=torch.tensor(ids[None], device=device), use_cache=False).logits[0] for ids in (first, second)
    ]
    cache = PagedKVCache(pages=4, page_size=16)
    specs: list[AttentionSpec] = []

    class RecordingPrefill(Prefill):
        def attend(
            self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spec: AttentionSpec
        ) -> torch.Tensor:
            specs.append(spec)
            return super().attend(query, key, value, spec)

    with packed_attention(model, device) as packed_model:
        pieces = list(filter(None, (cache.add(first, 0), cache.add(second, _PREFIX_LENGTH))))
        logits = packed_model.logits(packed_model.hidden(RecordingPrefill(pieces, device, cache)))
        # So few tokens never reach a window's edge, and a recurrent layer may leak too little between the sequences
        # to be seen. So every layer must also have asked for attention, with the window that the config gives it.
        requested_windows = [(spec.layer, spec.window or spec.chunk) for spec in specs]
        as_configured = requested_windows == list(enumerate(_configured_windows(packed_model.config)))
        return as_configured and within_rounding(
            logits, torch.cat([alone[0], alone[1][_PREFIX_LENGTH:]]), packed_model.dtype
        )


def _configured_windows(config: PreTrainedConfig) -> list[int | None]:
    """How far back each layer attends according to the config, with None for all the way."""
    windows = []
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    for layer, layer_type in enumerate(layer_types):
        layer_config = config.per_layer_config[layer] if getattr(config, "is_heterogeneous", False) else config
        window = (
            getattr(layer_config, "sliding_window", None) if getattr(layer_config, "use_sliding_window", True) else None
        )
        by_type = {
            "full_attention": None,
            "sliding_attention": window,
            "chunked_attention": getattr(layer_config, "attention_chunk_size", None),
        }
        windows.append(by_type[layer_type])
    return windows
