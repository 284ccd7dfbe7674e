"""Choosing the next token. A sample depends on the seed, the example and the step, never on the batch or rank."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from genexp.backends import processors
from genexp.core.requests import Encoded, Generate

_BLOCK_SIZE = 256
_MANTISSA_BITS = 23  # of float32
# splitmix64's constants, as signed numbers.
_STRIDE = -0x61C8864680B583EB
_MIXERS = ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15))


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
        """Return the number from which all of this draw's random numbers are derived."""
        return int.from_bytes(hashlib.sha256(f"{self._seed} {draw.prompt.index} {draw.sample}".encode()).digest()[:7])

    def choose(self, logits: torch.Tensor, keys: torch.Tensor, generated: torch.Tensor) -> torch.Tensor:
        """Return each row's next token, given its draw's key and how many tokens it has generated so far.

        Sampling takes the argmax of the scores plus Gumbel noise, which rounding seldom changes. It picks a block
        of the vocabulary first and then a token within it, so that far less noise is needed than one number per
        token.
        """
        if not self.enabled:
            return logits.argmax(dim=-1)
        scores = self._warpers(None, logits.float())
        blocks = F.pad(scores, (0, -scores.shape[1] % _BLOCK_SIZE), value=-torch.inf).unflatten(1, (-1, _BLOCK_SIZE))
        noise = _gumbel(keys, generated, _BLOCK_SIZE + blocks.shape[1])
        block = (blocks.logsumexp(dim=-1) + noise[:, _BLOCK_SIZE:]).argmax(dim=-1)
        scores_in_block = blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK_SIZE))[:, 0]
        return block * _BLOCK_SIZE + (scores_in_block + noise[:, :_BLOCK_SIZE]).argmax(dim=-1)


class DecodingStrategy(NamedTuple):
    """How tokens are chosen: the logits processors' settings, and then the sampler."""

    sampler: Sampler
    settings: Mapping[str, Any]
    end_ids: Sequence[int]

    @property
    def runs_on_host(self) -> bool:
        """Whether some setting needs transformers' own logits processors, which run in Python, row by row."""
        return not self.settings.keys() <= processors.BATCHED_SETTINGS


def _gumbel(keys: torch.Tensor, generated: torch.Tensor, count: int) -> torch.Tensor:
    """Return `count` Gumbel samples per row, made by hashing the row's key and step with splitmix64."""
    bits = keys[:, None] + (generated[:, None] * count + torch.arange(count, device=keys.device)) * _STRIDE
    for shift, factor in _MIXERS:
        bits = (bits ^ _unsigned_shift(bits, shift)) * factor
    uniform = (_unsigned_shift(bits, 64 - _MANTISSA_BITS) + 0.5) / (1 << _MANTISSA_BITS)
    return -(-uniform.float().log()).log()


def _unsigned_shift(bits: torch.Tensor, shift: int) -> torch.Tensor:
    """Shift 64-bit integers right, filling with zeros. torch's own shift copies the sign bit."""
    return (bits >> shift) & ((1 << (64 - shift)) - 1)
