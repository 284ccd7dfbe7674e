"""Drawing the next token. A sample depends on the seed, its row and its place, and on no batch or rank."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from genexp.backends import processors
from genexp.core.requests import Encoded, Generate

_BLOCK = 256
# splitmix64's constants, as signed numbers.
_STRIDE, _MIXERS = -0x61C8864680B583EB, ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15))


class Draw(NamedTuple):
    """One sequence to generate: a prompt, and which of its samples this is."""

    prompt: Encoded
    sample: int


class Sampler:
    def __init__(self, options: Generate, seed: int) -> None:
        self._seed, self.enabled = seed, options.do_sample
        self._warpers = LogitsProcessorList()
        if options.temperature != 1:
            self._warpers.append(TemperatureLogitsWarper(float(options.temperature)))
        if options.top_k:
            self._warpers.append(TopKLogitsWarper(options.top_k))
        if options.top_p < 1:
            self._warpers.append(TopPLogitsWarper(options.top_p))

    def key(self, draw: Draw) -> int:
        return int.from_bytes(hashlib.sha256(f"{self._seed} {draw.prompt.index} {draw.sample}".encode()).digest()[:7])

    def choose(self, logits: torch.Tensor, keys: torch.Tensor, written: torch.Tensor) -> torch.Tensor:
        """Each row's next token, from its draw's key and the number of tokens that it has written.

        The largest score plus Gumbel noise is a sample, and rounding seldom changes it. Drawing a block of the
        vocabulary first, and then a token in it, needs little noise.
        """
        if not self.enabled:
            return logits.argmax(dim=-1)
        scores = self._warpers(None, logits.float())
        blocks = F.pad(scores, (0, -scores.shape[1] % _BLOCK), value=-torch.inf).unflatten(1, (-1, _BLOCK))
        noise = _gumbel(keys, written, _BLOCK + blocks.shape[1])
        block = (blocks.logsumexp(dim=-1) + noise[:, _BLOCK:]).argmax(dim=-1)
        within = blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]
        return block * _BLOCK + (within + noise[:, :_BLOCK]).argmax(dim=-1)


class DecodingStrategy(NamedTuple):
    sampler: Sampler
    settings: Mapping[str, Any]
    end_ids: Sequence[int]

    @property
    def runs_on_host(self) -> bool:
        """Whether transformers' own processors have to see each row."""
        return not self.settings.keys() <= processors.BATCHED_SETTINGS


def _gumbel(keys: torch.Tensor, written: torch.Tensor, count: int) -> torch.Tensor:
    bits = keys[:, None] + (written[:, None] * count + torch.arange(count, device=keys.device)) * _STRIDE
    for shift, factor in _MIXERS:
        bits = (bits ^ ((bits >> shift) & ((1 << 64 - shift) - 1))) * factor
    uniform = (((bits >> 41) & (1 << 23) - 1) + 0.5) / (1 << 23)
    return -(-uniform.float().log()).log()
