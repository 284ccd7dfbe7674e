"""Choosing the next token. A sample depends on the seed, the example and the step, never on the batch or rank."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper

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
        self._top_k, self._top_p = options.top_k, options.top_p

    def key(self, draw: Draw) -> int:
        """Return the number from which all of this draw's random numbers are derived."""
        return int.from_bytes(hashlib.sha256(f"{self._seed} {draw.prompt.index} {draw.sample}".encode()).digest()[:7])

    def choose(
        self, logits: torch.Tensor, keys: torch.Tensor, generated: torch.Tensor, in_graph: bool = False
    ) -> torch.Tensor:
        """Return each row's next token, given its draw's key and how many tokens it has generated so far.

        Sampling takes the argmax of the scores plus Gumbel noise, which rounding seldom changes. It picks a block
        of the vocabulary first and then a token within it, so that far less noise is needed than one number per
        token. With `in_graph`, only torch's operators run, since a graph records nothing else.
        """
        if not self.enabled:
            return logits.argmax(dim=-1)
        scores = self._warpers(None, logits.float())
        if self._top_p < 1:
            scores = keep_top_p(scores, self._top_p, self._top_k, in_graph)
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


def keep_top_p(scores: torch.Tensor, top_p: float, top_k: int = 0, in_graph: bool = False) -> torch.Tensor:
    """Return the scores with all but the likeliest tokens ruled out, as transformers' `TopPLogitsWarper` does.

    That sorts the whole vocabulary with its ids, which can take longer than the model. This only looks for the
    least probability that is kept. `top_k` says that tokens below the kth best are already ruled out.
    """
    probabilities = scores.softmax(dim=-1)
    if top_k:
        descending = probabilities.topk(min(top_k, scores.shape[1])).values
    elif scores.device.type == "cpu" and not in_graph:  # NumPy's sort is vectorised, and torch's is not.
        descending = torch.from_numpy(np.sort(probabilities.numpy())).flip(-1)
    else:
        descending = probabilities.sort(descending=True).values
    mass_before = descending.cumsum(dim=-1) - descending
    least = descending.masked_fill(mass_before >= top_p, torch.inf).amin(dim=-1, keepdim=True)
    mass_above = mass_before.masked_fill(descending != least, torch.inf).amin(dim=-1, keepdim=True)
    # Half-precision logits often tie. Of the tokens that tie for the last place, those with the highest ids stay.
    is_tied = probabilities == least
    tied_so_far = is_tied.cumsum(dim=-1, dtype=torch.int32)
    tie_stays = is_tied & (mass_above + (tied_so_far[:, -1:] - tied_so_far) * least < top_p)
    return scores.masked_fill(~((probabilities > least) | tie_stays), -torch.inf)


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
