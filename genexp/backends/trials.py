"""An architecture that genexp doesn't know may prove, on a few tokens, that a shortcut is right for it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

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

Trial = Callable[["PreTrainedModel", torch.device], bool]
_verdicts: WeakKeyDictionary[torch.nn.Module, dict[Trial, bool]] = WeakKeyDictionary()
_SHARED = 11


def passes(trial: Trial, model: PreTrainedModel, device: torch.device) -> bool:
    verdicts = _verdicts.setdefault(model, {})
    if trial not in verdicts:
        try:
            verdicts[trial] = trial(model, device)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, GenexpError):
                raise
            log.info("%s failed for %s. %s", trial.__name__, model.config.model_type, describe(error))
            verdicts[trial] = False
    return verdicts[trial]


def runs_packed(model: PreTrainedModel, device: torch.device) -> bool:
    """Two sequences in one row, the second continuing the first one's start, give the logits that each has alone."""
    first, second = _tokens(19, seed=0), np.concatenate([_tokens(19, seed=0)[:_SHARED], _tokens(9, seed=1)])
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
        return as_configured and _alike(logits, torch.cat([alone[0], alone[1][_SHARED:]]), fast.dtype)


def ignores_padding(model: PreTrainedModel, device: torch.device) -> bool:
    ids = torch.tensor(_tokens(12, seed=0)[None], device=device)
    options = {"min_new_tokens": 2, "max_new_tokens": 2, "do_sample": False, "num_beams": 1, "synced_gpus": False}
    alone, padded = (
        model.generate(input_ids=each, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options)
        for each, mask in (
            (ids[:, 7:], torch.ones_like(ids[:, 7:])),
            (ids, (torch.arange(12, device=device) >= 7).long()[None]),
        )
    )
    steps = 2 if alone.sequences[0, -2] == padded.sequences[0, -2] else 1
    return _alike(torch.cat(padded.logits[:steps]), torch.cat(alone.logits[:steps]), model.dtype)


def _reaches(config: PreTrainedConfig) -> list[int | None]:
    window = getattr(config, "sliding_window", None) if getattr(config, "use_sliding_window", True) else None
    by_kind = {
        "full_attention": None,
        "sliding_attention": window,
        "chunked_attention": getattr(config, "attention_chunk_size", None),
    }
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [by_kind[each] for each in kinds]


def _tokens(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(10, 50, count)


def _alike(found: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    found, expected = found.float(), expected.float()
    error = (found - expected).norm() / (expected - expected.mean(dim=-1, keepdim=True)).norm()
    return bool(error < (1e-3 if dtype == torch.float32 else 5e-2))
