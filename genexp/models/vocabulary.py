"""Tokens that a run adds or that a model never learned, and their rows in the embeddings."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import safe_open

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_EMBEDDING = re.compile(r".*(embed_tokens|wte|word_embeddings|embed_in|shared|lm_head)(\.base_layer)?\.weight")
# A row is untrained if it lies within this share of a typical row's length of zero, of the mean, or of another row.
_UNTRAINED_DISTANCE = 0.05
_ROWS_PER_CHUNK = 8192


def add_tokens(
    tokenizer: PreTrainedTokenizerBase, listed: Sequence[str], original: PreTrainedTokenizerBase | None
) -> tuple[str, ...]:
    """Add the `listed` tokens to the tokenizer. Return them, and any others that the `original` tokenizer lacks."""
    vocabulary = tokenizer.get_vocab() if listed or original else {}
    tokenizer.add_tokens([token for token in listed if token not in vocabulary])
    added_by_options = vocabulary.keys() - original.get_vocab().keys() if original else ()
    return tuple(dict.fromkeys([*listed, *sorted(added_by_options)]))


def rows_in_adapter(folder: Path) -> int | None:
    """Return the number of embedding rows saved with an adapter, or None. PEFT saves them if the base was resized."""
    path = folder / "adapter_model.safetensors"
    if not path.exists():
        return None
    with safe_open(path, "pt") as saved:
        embedding_keys = filter(_EMBEDDING.fullmatch, saved.keys())
        return max((saved.get_slice(key).get_shape()[0] for key in embedding_keys), default=None)


def embedding_layers(model: PreTrainedModel) -> dict[str, torch.nn.Module]:
    """Return the input and the output embedding layers by name. An output layer tied to the input is left out."""
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [inputs] if outputs is None or outputs.weight is inputs.weight else [inputs, outputs]
    return {name: module for name, module in model.named_modules() if any(module is layer for layer in layers)}


@torch.no_grad()
def untrained_tokens(model: PreTrainedModel, token_ids: Sequence[int]) -> list[int]:
    """Return those of the tokens that the output head, as it is, can't single out.

    Base models ship chat tokens that pretraining never saw. Their rows are zero, the mean, or all alike, so no hidden
    state makes one of them the likeliest token.
    """
    head = model.get_output_embeddings()
    if head is None or not token_ids:
        return []
    weight = head.weight.cpu()  # A quantised model is on its GPU already.
    ids = torch.tensor(token_ids)
    rows = weight[ids].float()
    # `nearest` is each row's smallest distance so far: first to zero, then to the other rows, and last to the mean.
    nearest = rows.norm(dim=1)
    total = torch.zeros(weight.shape[1])
    lengths = []
    for start in range(0, len(weight), _ROWS_PER_CHUNK):
        chunk = weight[start : start + _ROWS_PER_CHUNK].float()
        is_itself = ids[:, None] == torch.arange(start, start + len(chunk))
        distances = torch.cdist(rows, chunk).masked_fill(is_itself, torch.inf)
        nearest = torch.minimum(nearest, distances.amin(dim=1))
        total += chunk.sum(dim=0)
        lengths.append(chunk.norm(dim=1))
    mean_row = total / len(weight)
    nearest = torch.minimum(nearest, (rows - mean_row).norm(dim=1))
    typical_length = torch.cat(lengths).median()
    return list(ids[nearest <= _UNTRAINED_DISTANCE * typical_length].tolist())


@torch.no_grad()
def grow_embeddings(model: PreTrainedModel, rows: int) -> None:
    """Grow the embeddings to at least `rows` rows.

    New rows start at the mean of the old ones, so they are equal on every rank and whenever the base is loaded again.
    """
    old_rows = model.get_input_embeddings().weight.shape[0]
    if rows > old_rows:
        with torch.random.fork_rng(devices=[]):
            model.resize_token_embeddings(rows, mean_resizing=False)
        for layer in embedding_layers(model).values():
            weight = layer.get_parameter("weight")
            weight[old_rows:] = weight[:old_rows].mean(dim=0, dtype=torch.float32)
