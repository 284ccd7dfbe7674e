"""Running a transformers model on many sequences packed into one row, with no padding.

Only attention mixes positions, so the model's own layers run unchanged and attention is supplied from here, through
transformers' attention interface. That lets sequences share a prefix's keys and values instead of recomputing them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AttentionInterface
from transformers.activations import NewGELUActivation

from genexp.backends.architectures import finish_logits
from genexp.codecs.codec import pad
from genexp.core import heartbeat

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_IMPLEMENTATION = "genexp_packed"


class LayerRule(NamedTuple):
    """What one layer asks of attention."""

    layer: int
    scale: float
    window: int | None
    softcap: float | None

    def cap(self, scores: torch.Tensor) -> torch.Tensor:
        return scores.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else scores


class Step(Protocol):
    """One forward pass: its tokens, and how they attend."""

    ids: torch.Tensor
    positions: torch.Tensor

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: LayerRule) -> torch.Tensor:
        """Takes and returns tensors of shape (tokens, heads, head size)."""
        ...


class Prefix:
    """The keys and values, per layer, of tokens that every sequence starts with."""

    def __init__(self, length: int = 0) -> None:
        self.length = length
        self.layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def keep(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        self.layers[layer] = keys[0].contiguous(), values[0].contiguous()


class Tree(NamedTuple):
    """A sequence after the prefix. Tokens on branch 0 are the trunk; other branches see it but not each other."""

    ids: np.ndarray
    positions: np.ndarray
    branches: np.ndarray | None = None

    @classmethod
    def line(cls, ids: np.ndarray, start: int) -> Tree:
        return cls(ids[start:], np.arange(start, len(ids)))


class Prefill:
    """A pass over whole sequences. `keep` gets each layer's keys and values as (rows, heads, length, size)."""

    def __init__(
        self,
        trees: Sequence[Tree],
        prefix: Prefix,
        device: torch.device,
        keep: Callable[[int, torch.Tensor, torch.Tensor], None] | None = None,
    ) -> None:
        self._prefix, self._keep = prefix, keep
        self.ids = torch.from_numpy(np.concatenate([tree.ids for tree in trees])).to(device, torch.long)
        self.positions = torch.from_numpy(np.concatenate([tree.positions for tree in trees])).to(device)
        lengths = torch.tensor([len(tree.ids) for tree in trees], device=device)
        self.starts = lengths.cumsum(0) - lengths
        self.last = self.starts + lengths - 1
        offsets = torch.arange(max(len(tree.ids) for tree in trees), device=device)
        # Padding repeats a row's last token. Being later than every real token, it is never attended to.
        self._grid = torch.minimum(self.starts[:, None] + offsets, self.last[:, None])
        self._real = (offsets < lengths[:, None]).flatten().nonzero()[:, 0]
        self._branches = None
        if any(tree.branches is not None for tree in trees):
            branches = [np.zeros_like(tree.ids) if tree.branches is None else tree.branches for tree in trees]
            self._branches = pad(branches, 0).to(device)
        self._masks: dict[int | None, torch.Tensor] = {}

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: LayerRule) -> torch.Tensor:
        query, key, value = (self._rows(each) for each in (query, key, value))
        if self._keep:
            self._keep(rule.layer, key, value)
        if self._prefix.length:
            key, value = (
                torch.cat([shared.expand(len(own), -1, -1, -1), own], dim=2)
                for shared, own in zip(self._prefix.layers[rule.layer], (key, value), strict=True)
            )
        if (groups := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
        window = rule.window if rule.window and rule.window < key.shape[2] else None
        if rule.softcap:
            scores = rule.cap(query @ key.mT * rule.scale).masked_fill_(~self._mask(window), -torch.inf)
            output = scores.softmax(dim=-1, dtype=torch.float32).to(value.dtype) @ value
        elif self._prefix.length or window or self._branches is not None:
            output = F.scaled_dot_product_attention(query, key, value, self._mask(window), scale=rule.scale)
        else:
            output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=rule.scale)
        output = output.transpose(1, 2).flatten(0, 1)
        return output if len(output) == len(self.ids) else output.index_select(0, self._real)

    def _rows(self, packed: torch.Tensor) -> torch.Tensor:
        if self._grid.numel() != len(packed):
            packed = packed.index_select(0, self._grid.flatten())
        return packed.unflatten(0, self._grid.shape).transpose(1, 2)

    def _mask(self, window: int | None) -> torch.Tensor:
        if window not in self._masks:
            (rows, length), device = self._grid.shape, self._grid.device
            seen = torch.ones(length, length, dtype=torch.bool, device=device).tril_().expand(rows, -1, -1)
            if self._branches is not None:
                seen = seen & ((self._branches[:, None] == 0) | (self._branches[:, None] == self._branches[:, :, None]))
            seen = F.pad(seen, (self._prefix.length, 0), value=True)
            if window:
                own = self.positions[self._grid]
                keys = torch.cat([torch.arange(self._prefix.length, device=device).expand(rows, -1), own], dim=1)
                seen = seen & (own[:, :, None] - keys[:, None] < window)
            self._masks[window] = seen[:, None]
        return self._masks[window]


class PackedModel:
    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        self._model, self.device = model, device
        self.config = model.config
        self.dtype: torch.dtype = model.dtype

    def hidden(self, step: Step) -> torch.Tensor:
        output = self._model.base_model(
            input_ids=step.ids[None], position_ids=step.positions[None], use_cache=False, packed_step=step
        )
        heartbeat.beat()
        return output.last_hidden_state[0]

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return finish_logits(self.config, self._model.get_output_embeddings()(hidden))

    def logit_tiles(self, hidden: torch.Tensor, places: torch.Tensor, width: int) -> Iterator[torch.Tensor]:
        """Needs a head that `architectures.why_not_tiled` accepts."""
        head, hidden = self._model.get_output_embeddings(), hidden[places]
        for start in range(0, head.out_features, width):
            tile = slice(start, start + width)
            bias = None if head.bias is None else head.bias[tile]
            yield finish_logits(self.config, F.linear(hidden, head.weight[tile], bias))

    def prefix(self, ids: np.ndarray) -> Prefix:
        prefix = Prefix(len(ids))
        if len(ids):
            self.hidden(Prefill([Tree.line(ids, 0)], Prefix(), self.device, prefix.keep))
        return prefix


@contextmanager
def packed(model: PreTrainedModel, device: torch.device) -> Iterator[PackedModel]:
    implementation = model.config._attn_implementation
    # GPT-2 spells this GELU out in eight passes over memory; torch has the same function as one.
    gelus = [
        module for module in model.modules() if type(module) is NewGELUActivation and "forward" not in vars(module)
    ]
    try:
        model.config._attn_implementation = _IMPLEMENTATION
        for module in gelus:
            vars(module)["forward"] = torch.nn.GELU(approximate="tanh").forward
        yield PackedModel(model, device)
    finally:
        model.config._attn_implementation = implementation
        for module in gelus:
            vars(module).pop("forward", None)


def common_length(sequences: Sequence[np.ndarray], most: int) -> int:
    """How many leading tokens all the sequences share, up to `most`."""
    for other in sequences[1:]:
        most = min(most, len(other), len(sequences[0]))
        if len(different := np.flatnonzero(sequences[0][:most] != other[:most])):
            most = int(different[0])
    return most


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    packed_step: Step,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    rule = LayerRule(module.layer_idx, query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap)
    query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    return packed_step.attend(query, key, value, rule)[None], None


AttentionInterface.register(_IMPLEMENTATION, _attention)
