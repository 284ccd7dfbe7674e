"""Helpers for probes, which run a model on a few made-up tokens to see whether a faster path gives the same logits."""

import numpy as np
import torch


def random_tokens(count: int, seed: int) -> np.ndarray:
    """Return token ids that are low enough for any vocabulary, and above those that special tokens usually have."""
    return np.random.default_rng(seed).integers(10, 50, count)


def within_rounding(logits: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether the logits differ by no more than computing in `dtype` explains, relative to their spread."""
    float32_tolerance = 1e-3 if logits.is_cuda else 1e-4  # a GPU may round float32 products to TF32
    tolerance = float32_tolerance if dtype == torch.float32 else 5e-2
    logits, expected = logits.float(), expected.float()
    # Storing a logit rounds it too, which counts where all logits are far from zero, as GPT-2's are.
    allowed = tolerance * _spread(expected) + torch.finfo(dtype).eps / 2 * expected.norm()
    return bool(_spread(logits - expected) < allowed)


def _spread(logits: torch.Tensor) -> torch.Tensor:
    """Return the norm of the logits around each position's mean. Adding a constant changes no probability."""
    return (logits - logits.mean(dim=-1, keepdim=True)).norm()
