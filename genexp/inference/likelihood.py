"""Log-likelihoods, packed or through the model's own forward pass. Logits never outlive their batch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from genexp.inference.batching import Budget, batches
from genexp.inference.packed import PackedModel, Prefill, Tree, common_length
from genexp.inference.types import IGNORED_LABEL, Encoded, Likelihood

Group = Sequence[Encoded]
"""Sequences that start alike, such as one question with each of its choices."""

Scored = Iterator[tuple[int, list[Likelihood]]]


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
        yield from _regroup(batch, groups, _score(model.hidden(step), model.logits, moved, budget.head_rows))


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
        scores = _score(logits.flatten(0, 1), lambda chunk: chunk, targets, budget.head_rows)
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


def _score(
    states: torch.Tensor, head: Callable[[torch.Tensor], torch.Tensor], targets: Sequence[_Targets], chunk: int
) -> list[Likelihood]:
    """Apply the head to the scored positions only, a chunk at a time, and once to a position that sequences share."""
    needed, slot = np.unique(np.concatenate([each.places for each in targets]), return_inverse=True)
    tokens = np.concatenate([each.tokens for each in targets])
    nll, correct = np.zeros(len(tokens)), np.zeros(len(tokens), dtype=bool)

    def tensor(values: Any) -> torch.Tensor:
        return torch.from_numpy(values).to(states.device, torch.long)

    for part in np.array_split(np.arange(len(needed)), -(-len(needed) // chunk)) if len(needed) else ():
        members = np.flatnonzero((slot >= part[0]) & (slot <= part[-1]))
        rows, wanted = tensor(slot[members] - part[0]), tensor(tokens[members])
        logits = head(states[tensor(needed[part])]).float()
        chosen = logits[rows, wanted]
        top = logits.amax(dim=-1)
        is_top = chosen == top[rows]
        # Among equal logits, greedy decoding takes the first. Finding it is slow, so only these rows do.
        is_top[is_top.clone()] = logits[rows[is_top]].argmax(dim=-1) == wanted[is_top]
        log_total = logits.sub_(top[:, None]).exp_().sum(dim=-1).double().log_() + top
        nll[members] = (log_total[rows] - chosen).cpu().numpy()
        correct[members] = is_top.cpu().numpy()
        del logits
    ends = np.cumsum([len(each.tokens) for each in targets])[:-1]
    return [
        Likelihood(float(losses.sum()), len(losses), int(hits.sum()))
        for losses, hits in zip(np.split(nll, ends), np.split(correct, ends), strict=True)
    ]


def _regroup(batch: Sequence[int], groups: Sequence[Group], scores: list[Likelihood]) -> Scored:
    remaining = iter(scores)
    for position in batch:
        yield position, [next(remaining) for _ in groups[position]]
