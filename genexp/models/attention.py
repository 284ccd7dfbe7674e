"""Causal attention for the packed forward pass, with sliding windows, chunks, soft-capping and attention sinks.

Scores are float32 whatever the model's type, as they are inside PyTorch's scaled_dot_product_attention.
"""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F

# Under a mask, memory grows with the square of the length, so long rows take their queries a part at a time.
_MAX_SCORES = 1 << 28


class AttentionSpec(NamedTuple):
    """How one layer attends."""

    layer: int
    scale: float
    window: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    sinks: torch.Tensor | None = None
    """Attention sinks: one more score per head, which takes part in the softmax but has no value."""

    @property
    def reach(self) -> tuple[int | None, int | None]:
        """What decides the mask. Layers with the same reach can share one."""
        return self.window, self.chunk

    def is_limited_within(self, length: int) -> bool:
        """Whether the window or the chunks hide any earlier token in a sequence of this length."""
        return any(limit and limit < length for limit in self.reach)

    def mask(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """Return whether each query may attend to each key. Both are positions, which broadcast against each other."""
        mask = keys <= queries
        if self.window:
            mask = mask & (queries - keys < self.window)
        if self.chunk:
            mask = mask & (queries // self.chunk == keys // self.chunk)
        return mask

    def weights(self, scores: torch.Tensor, mask: torch.Tensor, sinks: torch.Tensor | None) -> torch.Tensor:
        """Turn scores into attention weights. `sinks` is `self.sinks`, reshaped to broadcast against the scores."""
        if self.softcap:
            scores = (scores / self.softcap).tanh() * self.softcap
        scores = scores.where(mask, -torch.inf)
        if sinks is None:
            return scores.softmax(dim=-1)
        return torch.cat([scores, sinks.float().expand(*scores.shape[:-1], 1)], dim=-1).softmax(dim=-1)[..., :-1]


class Step(Protocol):
    """One packed forward pass: its tokens, their positions in their own sequences, and how they attend."""

    ids: torch.Tensor
    positions: torch.Tensor

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spec: AttentionSpec) -> torch.Tensor:
        """Takes and returns tensors of shape (tokens, heads, head size)."""
        ...


def attend_rows(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spec: AttentionSpec, mask: torch.Tensor | None = None
) -> torch.Tensor:
    """Attend within each row. Inputs and output have the shape (rows, heads, length, head size).

    `mask` has the shape (rows, queries, keys). Without one, queries and keys both start at position 0.
    """
    rows, heads, length, _ = query.shape
    key_heads = key.shape[1]
    groups = heads // key_heads
    fits_sdpa = not spec.softcap and spec.sinks is None
    if mask is None and fits_sdpa and not spec.is_limited_within(length):
        if groups > 1:
            key = key.repeat_interleave(groups, dim=1)
            value = value.repeat_interleave(groups, dim=1)
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=spec.scale)
    if mask is None:
        positions = torch.arange(length, device=query.device)
        mask = spec.mask(positions[:, None], positions)[None]
    max_queries = max(1, _MAX_SCORES // (rows * heads * key.shape[2]))
    if length > max_queries:
        parts = zip(query.split(max_queries, dim=2), mask.split(max_queries, dim=1), strict=True)
        return torch.cat([attend_rows(part, key, value, spec, part_mask) for part, part_mask in parts], dim=2)
    if fits_sdpa:
        # Query heads that share a key head go in as more queries of that head, so that no key is copied.
        folded = query.reshape(rows, key_heads, groups * length, -1)
        folded_mask = mask.repeat(1, groups, 1)[:, None]
        output = F.scaled_dot_product_attention(folded, key, value, folded_mask, scale=spec.scale)
        return output.reshape(rows, heads, length, -1)
    with torch.autocast(query.device.type, enabled=False):
        scores = (query.float() * spec.scale).unflatten(1, (key_heads, groups)) @ key.float()[:, :, None].mT
        sinks = None if spec.sinks is None else spec.sinks.view(key_heads, groups, 1, 1)
        weights = spec.weights(scores, mask[:, None, None], sinks)
        return (weights @ value.float()[:, :, None]).flatten(1, 2).to(value.dtype)
