"""Generating and scoring without padding, over a paged KV cache. Sequences that start alike share that start.

The rest of genexp uses only the four names below. The forward pass itself is `genexp.models.packed_forward`,
which training uses too.
"""

from genexp.backends.packed.decoder import generate
from genexp.backends.packed.prefix_cache import BetweenTurns
from genexp.backends.packed.probe import matches_own_forward
from genexp.backends.packed.scoring import loglikelihoods

__all__ = ["BetweenTurns", "generate", "loglikelihoods", "matches_own_forward"]
