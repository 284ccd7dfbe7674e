"""Log-likelihoods, packed or through the model's own forward pass. Logits never outlive their batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from genexp.backends.batching import Budget, batches
from genexp.backends.packed import PackedModel, Prefill, Tree, common_length
from genexp.core.requests import IGNORED_LABEL, Encoded, Likelihood

Group = Sequence[Encoded]
"""Sequences that start alike, such as one question with each of its choices."""

Scored = Iterator[tuple[int, list[Likelihood]]]

Head = Callable[[torch.Tensor, int], Iterable[torch.Tensor]]
"""From positions and a width to their logits, in tiles of that many vocabulary entries. Each tile is a new tensor."""


class _Targets(NamedTuple):
    """Which hidden states predict which tokens, for one sequence."""

    places: np.ndarray
    tokens: np.ndarray


def packed_likelihoods(model: PackedModel, budget: Budget, groups: Sequence[Group], todo: Sequence[int]) -> Scored:
    sequences = [each for position in todo for each in groups[position]]
    before_any_loss = min(int(np.argmax(_labels(each) != IGNORED_LABEL)) for each in sequences) - 1
    shared = common_length([each.ids for each in sequences], max(0, before_any_loss)) if len(todo) > 1 else 0
    prefix = model.prefix(sequences[0].ids[:shared])
    lengths = {position: len(_tree(groups[position], shared)[0].ids) for position in todo}
    most_rows = min(budget.rows, max(1, 8 * budget.tokens // max(1, shared)))
    for batch in batches(todo, lengths.__getitem__, most_rows, budget.tokens):
        trees, targets = zip(*(_tree(groups[position], shared) for position in batch), strict=True)
        step = Prefill(trees, prefix, model.device)
        moved = [
            _Targets(each.places + start, each.tokens)
            for start, group in zip(step.starts.tolist(), targets, strict=True)
            for each in group
        ]
        yield from _regroup(batch, groups, _score(partial(model.logit_tiles, model.hidden(step)), moved, budget))


def plain_likelihoods(
    forward: Callable[[Sequence[Encoded]], tuple[torch.Tensor, torch.Tensor]],
    plan: Callable[[Sequence[Encoded]], Iterator[list[int]]],
    budget: Budget,
    groups: Sequence[Group],
    todo: Sequence[int],
) -> Scored:
    """`forward` gives a batch's logits and labels, and `plan` splits sequences into batches."""
    owners = [(position, member) for position in todo for member in range(len(groups[position]))]
    sequences = [groups[position][member] for position, member in owners]
    found: dict[int, dict[int, Likelihood]] = {position: {} for position in todo}
    for batch in plan(sequences):
        logits, labels = forward([sequences[each] for each in batch])
        width, skipped = logits.shape[1], logits.shape[1] - labels.shape[1]  # image features may come first
        targets = []
        for row, line in enumerate(labels.numpy()):
            places = np.flatnonzero(line != IGNORED_LABEL)
            targets.append(_Targets(places + row * width + skipped, line[places]))
        scores = _score(partial(_tiles_of, logits.flatten(0, 1)), targets, budget)
        del logits
        for each, likelihood in zip(batch, scores, strict=True):
            position, member = owners[each]
            found[position][member] = likelihood
            if len(found[position]) == len(groups[position]):
                yield position, [value for _, value in sorted(found.pop(position).items())]


def _labels(sequence: Encoded) -> np.ndarray:
    return np.asarray(sequence.labels)


def _tree(group: Group, start: int) -> tuple[Tree, list[_Targets]]:
    """The group as one tree whose trunk is all that its sequences have in common."""
    inputs = [each.ids[:-1] for each in group]
    fork = common_length(inputs, len(inputs[0]))
    ids, positions, branches = [inputs[0][start:fork]], [np.arange(start, fork)], [np.zeros(fork - start, np.int64)]
    targets, size = [], fork - start
    for branch, (sequence, own) in enumerate(zip(group, inputs, strict=True), 1):
        ids.append(own[fork:])
        positions.append(np.arange(fork, len(own)))
        branches.append(np.full(len(own) - fork, branch))
        predicting = np.flatnonzero(_labels(sequence)[1:] != IGNORED_LABEL)
        places = np.where(predicting < fork, predicting - start, predicting - fork + size)
        targets.append(_Targets(places, sequence.ids[predicting + 1]))
        size += len(own) - fork
    forks = np.concatenate(branches) if len(group) > 1 else None
    return Tree(np.concatenate(ids), np.concatenate(positions), forks), targets


def _score(head: Head, targets: Sequence[_Targets], budget: Budget) -> list[Likelihood]:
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


def _regroup(batch: Sequence[int], groups: Sequence[Group], scores: list[Likelihood]) -> Scored:
    remaining = iter(scores)
    for position in batch:
        yield position, [next(remaining) for _ in groups[position]]
