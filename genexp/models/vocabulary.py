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
    tokenizer: PreTrainedTokenizerBase, listed: Sequence[str], plain: PreTrainedTokenizerBase | None
) -> tuple[str, ...]:
    """Returns all new tokens: the listed ones, and those that the tokenizer has more than `plain`."""
    known = tokenizer.get_vocab() if listed or plain else {}
    tokenizer.add_tokens([each for each in listed if each not in known])
    more = known.keys() - plain.get_vocab().keys() if plain else ()
    return tuple(dict.fromkeys([*listed, *sorted(more)]))


def rows_in_adapter(folder: Path) -> int | None:
    """PEFT saves the embeddings with an adapter if its base was resized."""
    if not (path := folder / "adapter_model.safetensors").exists():
        return None
    with safe_open(path, "pt") as saved:
        return max(
            (saved.get_slice(key).get_shape()[0] for key in filter(_EMBEDDING.fullmatch, saved.keys())), default=None
        )


def embedding_layers(model: PreTrainedModel) -> dict[str, torch.nn.Module]:
    """The input's and the output's by name. A tied output layer is left out."""
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [inputs] if outputs is None or outputs.weight is inputs.weight else [inputs, outputs]
    return {name: module for name, module in model.named_modules() if any(module is each for each in layers)}


@torch.no_grad()
def untrained_tokens(model: PreTrainedModel, token_ids: Sequence[int]) -> list[int]:
    """Return those of the tokens that the output head, as it is, can't single out.

    Base models ship chat tokens that pretraining never saw. Their rows are zero, the mean, or all alike, so no hidden
    state makes one of them the likeliest token.
    """
    head = model.get_output_embeddings()
    if head is None or not token_ids:
        return []
    weight, ids = head.weight, torch.tensor(token_ids)
    rows = weight[ids].float()
    nearest, total, lengths = rows.norm(dim=1), torch.zeros(weight.shape[1]), []
    for start in range(0, len(weight), _ROWS_PER_CHUNK):
        chunk = weight[start : start + _ROWS_PER_CHUNK].float()
        is_itself = ids[:, None] == torch.arange(start, start + len(chunk))
        distances = torch.cdist(rows, chunk).masked_fill(is_itself, torch.inf)
        nearest = torch.minimum(nearest, distances.amin(dim=1))
        total += chunk.sum(dim=0)
        lengths.append(chunk.norm(dim=1))
    nearest = torch.minimum(nearest, (rows - total / len(weight)).norm(dim=1))
    return list(ids[nearest <= _UNTRAINED_DISTANCE * torch.cat(lengths).median()].tolist())


@torch.no_grad()
def grow_embeddings(model: PreTrainedModel, rows: int) -> None:
    """New rows start at the mean of the others: alike on every rank, and again when an adapter's base is reloaded."""
    before = model.get_input_embeddings().weight.shape[0]
    if rows > before:
        with torch.random.fork_rng(devices=[]):
            model.resize_token_embeddings(rows, mean_resizing=False)
        for weight in (layer.get_parameter("weight") for layer in embedding_layers(model).values()):
            weight[before:] = weight[:before].mean(dim=0, dtype=torch.float32)
