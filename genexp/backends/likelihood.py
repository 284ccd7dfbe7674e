"""Log-likelihoods, packed or through the model's own forward pass. Logits never outlive their batch."""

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
"""From positions and a width to their logits, in tiles of that many vocabulary entries. Each tile is a new tensor."""


class Targets(NamedTuple):
    """Which hidden states predict which tokens, for one sequence."""

    places: np.ndarray
    tokens: np.ndarray


def plain_likelihoods(
    forward: Callable[[Sequence[Encoded]], tuple[torch.Tensor, torch.Tensor]],
    plan: Callable[[Sequence[Encoded]], Iterator[list[int]]],
    budget: Budget,
    groups: Sequence[Group],
    todo: Sequence[int],
) -> Scored:
    """`forward` gives a batch's logits and labels, and `plan` splits sequences into batches."""
    collector = GroupCollector(groups, todo)
    for batch in plan(collector.sequences):
        logits, labels = forward([collector.sequences[each] for each in batch])
        width, skipped = logits.shape[1], logits.shape[1] - labels.shape[1]  # image features may come first
        targets = []
        for row, line in enumerate(labels.numpy()):
            places = np.flatnonzero(line != IGNORED_LABEL)
            targets.append(Targets(places + row * width + skipped, line[places]))
        scores = score_targets(partial(_tiles_of, logits.flatten(0, 1)), targets, budget)
        del logits
        yield from collector.add(batch, scores)


class GroupCollector:
    """Collects the likelihoods of single sequences into their groups."""

    def __init__(self, groups: Sequence[Group], todo: Sequence[int]) -> None:
        self._groups = groups
        self._owners = [(position, member) for position in todo for member in range(len(groups[position]))]
        self._scores: dict[int, dict[int, Likelihood]] = {position: {} for position in todo}
        self.sequences = [groups[position][member] for position, member in self._owners]
        self.largest_group = max(len(groups[position]) for position in todo)

    def add(self, sequences: Sequence[int], scores: Sequence[Likelihood]) -> Scored:
        for each, likelihood in zip(sequences, scores, strict=True):
            position, member = self._owners[each]
            self._scores[position][member] = likelihood
            if len(self._scores[position]) == len(self._groups[position]):
                yield position, [value for _, value in sorted(self._scores.pop(position).items())]


def score_targets(head: Head, targets: Sequence[Targets], budget: Budget) -> list[Likelihood]:
    """Apply the head to the scored positions only, a tile at a time, and once to a position that sequences share."""
    needed, slot = np.unique(np.concatenate([each.places for each in targets]), return_inverse=True)
    tokens = np.concatenate([each.tokens for each in targets])
    nll, correct = np.zeros(len(tokens)), np.zeros(len(tokens), dtype=bool)
    height, width = budget.logits_tile
    for part in np.array_split(np.arange(len(needed)), -(-len(needed) // height)) if len(needed) else ():
        members = np.flatnonzero((slot >= part[0]) & (slot <= part[-1]))
        tiles = head(torch.from_numpy(needed[part]), width)
        nll[members], correct[members] = _score_tiles(tiles, width, slot[members] - part[0], tokens[members])
    ends = np.cumsum([len(each.tokens) for each in targets])[:-1]
    return [
        Likelihood(float(losses.sum()), len(losses), int(hits.sum()))
        for losses, hits in zip(np.split(nll, ends), np.split(correct, ends), strict=True)
    ]


def _score_tiles(
    tiles: Iterable[torch.Tensor], width: int, rows: np.ndarray, tokens: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each token's negative log-likelihood in its row, and whether greedy decoding would pick it."""
    home, columns = np.divmod(tokens, width)
    tops, totals, chosen, leads = [], [], [], []
    for number, tile in enumerate(tiles):
        tile = tile.float()
        here = home == number
        own_rows, own_columns = (torch.from_numpy(each[here]).to(tile.device, torch.long) for each in (rows, columns))
        chosen.append(tile[own_rows, own_columns])
        leads.append(tile[own_rows].argmax(dim=-1) == own_columns)
        tops.append(tile.amax(dim=-1).clamp_(min=torch.finfo(tile.dtype).min))  # a whole tile may be -inf
        totals.append(tile.sub_(tops[-1][:, None]).exp_().sum(dim=-1))
    top = torch.stack(tops).cpu().double()
    log_total = (top + torch.stack(totals).cpu().double().log()).logsumexp(dim=0).numpy()
    back = np.argsort(np.argsort(home, kind="stable"))  # from the tiles' order to the tokens'
    # Among equal logits greedy decoding takes the first, as argmax does within a tile and between tiles.
    correct = torch.cat(leads).cpu().numpy()[back] & (top.argmax(dim=0).numpy()[rows] == home)
    return log_total[rows] - torch.cat(chosen).cpu().numpy()[back], correct


def _tiles_of(logits: torch.Tensor, places: torch.Tensor, width: int) -> Iterator[torch.Tensor]:
    return (columns[places] for columns in logits.split(width, dim=-1))
