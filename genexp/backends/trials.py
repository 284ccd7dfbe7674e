"""An architecture that genexp doesn't know may prove, on a few tokens, that the packed paths are right for it."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import numpy as np
import torch

from genexp.backends.attention import LayerRule
from genexp.backends.packed_model import packed
from genexp.backends.pages import PagedCache
from genexp.backends.prefill import Prefill
from genexp.core.errors import GenexpError, describe
from genexp.models.memory import is_out_of_memory

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

log = logging.getLogger(__name__)

_SHARED = 11


def runs_packed(model: PreTrainedModel, device: torch.device) -> bool:
    try:
        return _packed_logits_agree(model, device)
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, GenexpError):
            raise
        log.debug("%s can't run packed. %s", model.config.model_type, describe(error))
        return False


def _packed_logits_agree(model: PreTrainedModel, device: torch.device) -> bool:
    """Two sequences in one row, the second continuing the first one's start, give the logits that each has alone."""
    first = random_tokens(19, seed=0)
    second = np.concatenate([first[:_SHARED], random_tokens(9, seed=1)])
    alone = [
        model(input_ids=torch.tensor(ids[None], device=device), use_cache=False).logits[0] for ids in (first, second)
    ]
    cache, rules = PagedCache(4, 16), []

    class Watched(Prefill):
        def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: LayerRule) -> torch.Tensor:
            rules.append(rule)
            return super().attend(query, key, value, rule)

    with packed(model, device) as fast:
        pieces = list(filter(None, (cache.add(first, 0), cache.add(second, _SHARED))))
        logits = fast.logits(fast.hidden(Watched(pieces, device, cache)))
        # So few tokens reach no window's edge, and a layer with a state of its own may leak too little to be seen.
        as_configured = [(rule.layer, rule.window or rule.chunk) for rule in rules] == list(
            enumerate(_reaches(fast.config))
        )
        return as_configured and within_rounding(logits, torch.cat([alone[0], alone[1][_SHARED:]]), fast.dtype)


def _reaches(config: PreTrainedConfig) -> list[int | None]:
    """How far back each layer attends according to the config, with None for all the way."""
    reaches = []
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    for layer, layer_type in enumerate(layer_types):
        own = config.per_layer_config[layer] if getattr(config, "is_heterogeneous", False) else config
        window = getattr(own, "sliding_window", None) if getattr(own, "use_sliding_window", True) else None
        by_type = {
            "full_attention": None,
            "sliding_attention": window,
            "chunked_attention": getattr(own, "attention_chunk_size", None),
        }
        reaches.append(by_type[layer_type])
    return reaches


def random_tokens(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(10, 50, count)


def within_rounding(logits: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether the logits differ by no more than computing in `dtype` explains, relative to their spread."""
    share_in_float32 = 1e-3 if logits.is_cuda else 1e-4  # a GPU may round float32 products to TF32
    share = share_in_float32 if dtype == torch.float32 else 5e-2
    logits, expected = logits.float(), expected.float()
    # Storing a logit rounds it too, which counts where all logits are far from zero, as GPT-2's are.
    allowed = share * _spread(expected) + torch.finfo(dtype).eps / 2 * expected.norm()
    return bool(_spread(logits - expected) < allowed)


def _spread(logits: torch.Tensor) -> torch.Tensor:
    """The norm without each position's mean. Shifting all of a position's logits changes no probability."""
    return (logits - logits.mean(dim=-1, keepdim=True)).norm()
