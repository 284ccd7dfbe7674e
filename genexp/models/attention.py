"""Attention as each layer asks for it. Scores are float32 whatever the model's type, as they are inside SDPA."""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F

# Under a mask, memory grows with the square of the length, so long rows take their queries a part at a time.
_MOST_SCORES = 1 << 28


class AttentionSpec(NamedTuple):
    """What one layer asks of attention."""

    layer: int
    scale: float
    window: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    sinks: torch.Tensor | None = None
    """A score per head that takes a share of the attention, and gives nothing."""

    @property
    def reach(self) -> tuple[int | None, int | None]:
        return self.window, self.chunk

    def limits(self, length: int) -> bool:
        return any(each and each < length for each in self.reach)

    def sees(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """From positions that broadcast against each other."""
        seen = keys <= queries
        if self.window:
            seen = seen & (queries - keys < self.window)
        return seen & (queries // self.chunk == keys // self.chunk) if self.chunk else seen

    def weights(self, scores: torch.Tensor, seen: torch.Tensor, sinks: torch.Tensor | None) -> torch.Tensor:
        """`sinks` are this rule's, shaped to go with the scores."""
        if self.softcap:
            scores = (scores / self.softcap).tanh() * self.softcap
        scores = scores.where(seen, -torch.inf)
        if sinks is None:
            return scores.softmax(dim=-1)
        return torch.cat([scores, sinks.float().expand(*scores.shape[:-1], 1)], dim=-1).softmax(dim=-1)[..., :-1]


class Step(Protocol):
    """One forward pass: its tokens, and how they attend."""

    ids: torch.Tensor
    positions: torch.Tensor

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: AttentionSpec) -> torch.Tensor:
        """Takes and returns tensors of shape (tokens, heads, head size)."""
        ...


def attend_rows(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: AttentionSpec, seen: torch.Tensor | None = None
) -> torch.Tensor:
    """Shapes are (rows, heads, length, size), and (rows, queries, keys) for `seen`. With none, rows start at 0."""
    (rows, heads, length, _), key_heads = query.shape, key.shape[1]
    is_plain, groups = not rule.softcap and rule.sinks is None, heads // key_heads
    if seen is None and is_plain and not rule.limits(length):
        key, value = (each.repeat_interleave(groups, dim=1) if groups > 1 else each for each in (key, value))
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=rule.scale)
    if seen is None:
        positions = torch.arange(length, device=query.device)
        seen = rule.sees(positions[:, None], positions)[None]
    if length > (most := max(1, _MOST_SCORES // (rows * heads * key.shape[2]))):
        parts = zip(query.split(most, dim=2), seen.split(most, dim=1), strict=True)
        return torch.cat([attend_rows(part, key, value, rule, mask) for part, mask in parts], dim=2)
    if is_plain:  # the heads that share a key go in as more queries, so that no key is copied
        folded, mask = query.reshape(rows, key_heads, groups * length, -1), seen.repeat(1, groups, 1)[:, None]
        output = F.scaled_dot_product_attention(folded, key, value, mask, scale=rule.scale)
        return output.reshape(rows, heads, length, -1)
    with torch.autocast(query.device.type, enabled=False):
        scores = (query.float() * rule.scale).unflatten(1, (key_heads, groups)) @ key.float()[:, :, None].mT
        sinks = None if rule.sinks is None else rule.sinks.view(key_heads, groups, 1, 1)
        weights = rule.weights(scores, seen[:, None, None], sinks)
        return (weights @ value.float()[:, :, None]).flatten(1, 2).to(value.dtype)
