"""Turning logits into log-likelihoods, and scoring through the model's own forward pass.

Logits are reduced a tile at a time, where a tile is some positions by some vocabulary entries, and never outlive
their batch.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from genexp.backends.batching import Budget
from genexp.core.requests import IGNORED_LABEL, Encoded, Likelihood

Group = Sequence[Encoded]
"""Sequences that start alike, such as one question with each of its choices."""

Scored = Iterator[tuple[int, list[Likelihood]]]

Head = Callable[[torch.Tensor, int], Iterable[torch.Tensor]]
"""Takes positions and a width, and yields their logits as new tensors of that many vocabulary entries."""


class Targets(NamedTuple):
    """The scored tokens of one sequence, and the indices in its batch of the hidden states that predict them."""

    indices: np.ndarray
    tokens: np.ndarray


def plain_likelihoods(
    forward: Callable[[Sequence[Encoded]], tuple[torch.Tensor, torch.Tensor]],
    plan: Callable[[Sequence[Encoded]], Iterator[list[int]]],
    budget: Budget,
    groups: Sequence[Group],
    todo: Sequence[int],
) -> Scored:
    """Score the groups whose indices are in `todo`, and yield (index, likelihoods) as each group is finished.

    `forward` returns a batch's logits and labels, and `plan` splits sequences into batches.
    """
    collector = GroupCollector(groups, todo)
    for batch in plan(collector.sequences):
        logits, labels = forward([collector.sequences[index] for index in batch])
        width = logits.shape[1]
        skipped = width - labels.shape[1]  # Image features may come first.
        targets = []
        for row, row_labels in enumerate(labels.numpy()):
            indices = np.flatnonzero(row_labels != IGNORED_LABEL)
            targets.append(Targets(indices + row * width + skipped, row_labels[indices]))
        scores = score_targets(partial(_tiles_of, logits.flatten(0, 1)), targets, budget)
        del logits
        yield from collector.add(batch, scores)


class GroupCollector:
    """Flattens groups into `sequences`, and collects the likelihoods of those into their groups again."""

    def __init__(self, groups: Sequence[Group], todo: Sequence[int]) -> None:
        self._groups = groups
        self._places = [(position, member_index) for position in todo for member_index in range(len(groups[position]))]
        self._scores: dict[int, dict[int, Likelihood]] = {position: {} for position in todo}
        self.sequences = [groups[position][member_index] for position, member_index in self._places]
        self.largest_group = max(len(groups[position]) for position in todo)

    def add(self, sequences: Sequence[int], scores: Sequence[Likelihood]) -> Scored:
        """Record the scores for these indices into `self.sequences`, and yield the groups that are now complete."""
        for index, likelihood in zip(sequences, scores, strict=True):
            position, member_index = self._places[index]
            self._scores[position][member_index] = likelihood
            if len(self._scores[position]) == len(self._groups[position]):
                yield position, [value for _, value in sorted(self._scores.pop(position).items())]


def score_targets(head: Head, targets: Sequence[Targets], budget: Budget) -> list[Likelihood]:
    """Return a likelihood per sequence. Only positions that predict a scored token get logits, and only once."""
    needed, row_of_token = np.unique(np.concatenate([target.indices for target in targets]), return_inverse=True)
    tokens = np.concatenate([target.tokens for target in targets])
    nll, correct = np.zeros(len(tokens)), np.zeros(len(tokens), dtype=bool)
    height, width = budget.logits_tile
    parts = np.array_split(np.arange(len(needed)), math.ceil(len(needed) / height)) if len(needed) else []
    for part in parts:
        members = np.flatnonzero((row_of_token >= part[0]) & (row_of_token <= part[-1]))
        tiles = head(torch.from_numpy(needed[part]), width)
        nll[members], correct[members] = _score_tiles(tiles, width, row_of_token[members] - part[0], tokens[members])
    ends = np.cumsum([len(target.tokens) for target in targets])[:-1]
    return [
        Likelihood(float(losses.sum()), len(losses), int(hits.sum()))
        for losses, hits in zip(np.split(nll, ends), np.split(correct, ends), strict=True)
    ]


def _score_tiles(
    tiles: Iterable[torch.Tensor], width: int, rows: np.ndarray, tokens: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each token's negative log-likelihood, and whether greedy decoding would pick it.

    `rows` says which row of the tiles predicts each token. The tiles are overwritten.
    """
    tile_of_token, columns = np.divmod(tokens, width)
    maxima, exp_sums, target_logits, leads_its_tile = [], [], [], []
    for number, tile in enumerate(tiles):
        tile = tile.float()
        in_tile = tile_of_token == number
        tile_rows, tile_columns = (
            torch.from_numpy(array[in_tile]).to(tile.device, torch.long) for array in (rows, columns)
        )
        target_logits.append(tile[tile_rows, tile_columns])
        leads_its_tile.append(tile[tile_rows].argmax(dim=-1) == tile_columns)
        maxima.append(tile.amax(dim=-1).clamp_(min=torch.finfo(tile.dtype).min))  # a whole tile may be -inf
        exp_sums.append(tile.sub_(maxima[-1][:, None]).exp_().sum(dim=-1))
    tile_maxima = torch.stack(maxima).cpu().double()
    log_total = (tile_maxima + torch.stack(exp_sums).cpu().double().log()).logsumexp(dim=0).numpy()
    # The targets were collected tile by tile. This index puts them back in the order of `tokens`.
    token_order = np.argsort(np.argsort(tile_of_token, kind="stable"))
    # Among equal logits greedy decoding takes the first, as argmax does within a tile and between tiles.
    correct = torch.cat(leads_its_tile).cpu().numpy()[token_order] & (
        tile_maxima.argmax(dim=0).numpy()[rows] == tile_of_token
    )
    return log_total[rows] - torch.cat(target_logits).cpu().numpy()[token_order], correct


def _tiles_of(logits: torch.Tensor, indices: torch.Tensor, width: int) -> Iterator[torch.Tensor]:
    return (columns[indices] for columns in logits.split(width, dim=-1))
