"""Making what a task draws at random the same in every evaluation, and on any number of ranks."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
from inspect_ai.dataset import MemoryDataset
from inspect_ai.solver import Choices

from genexp.evaluators.agents.protocol import Episode
from genexp.evaluators.agents.worker import upstream
from genexp.evaluators.agents.worker.clock import current_episode

_generators: dict[Episode | None, random.Random] = {None: random.Random(0)}
"""The one under None serves code that runs outside any episode."""


class _EpisodesShuffler(random.Random):
    """It stands in for the unseeded generators with which Inspect shuffles a sample's choices as it runs."""

    def shuffle(self, items: Any) -> None:
        random.shuffle(items)


def give_each_episode_a_generator() -> None:
    """Redirect the functions of `random`. Call this before a task is imported, which may bind them to its own names.

    With one generator for all, a sample's draws would depend on which samples share its rank, and on their timing.
    """
    for name in random.__all__:
        if hasattr(random.Random, name):
            setattr(random, name, _of_current_episode(name))
    Choices.shuffle.__defaults__ = (_EpisodesShuffler(),)


def seed_episode(episode: Episode) -> None:
    _generators[episode] = random.Random(repr(tuple(episode)))


@contextmanager
def building_a_task() -> Iterator[None]:
    """Many tasks shuffle their samples or choices with no seed. Every rank and every run must get the same ones."""
    random.seed(0)
    np.random.seed(0)
    shuffle_choices = MemoryDataset.shuffle_choices
    with (
        mock.patch.object(MemoryDataset, "shuffle_choices", lambda self, seed=None: shuffle_choices(self, seed or 0)),
        mock.patch.object(upstream.multiple_choice_module, "Random", _EpisodesShuffler),
    ):
        yield


def _of_current_episode(name: str) -> Callable[..., Any]:
    def draw(*args: Any, **kwargs: Any) -> Any:
        generator = _generators.get(current_episode(), _generators[None])
        return getattr(generator, name)(*args, **kwargs)

    return draw
