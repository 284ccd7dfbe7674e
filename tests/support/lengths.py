"""Answers of chosen lengths from any model, and the steps that an ideal scheduler would take to write them."""

import heapq
from unittest import mock

import numpy as np

from genexp.backends.stopping import StopConditions


def answers_of(lengths):
    """Within this context, the packed decoder's answer to the nth row ends after `lengths[n]` tokens."""
    return mock.patch.object(StopConditions, "is_over", lambda _, tokens, prompt: len(tokens) >= lengths[prompt.index])


def long_tail(count, median, limit, seed=0):
    """Log-normal lengths, as a reasoning model's are: one in fifty is eight times the median."""
    return np.random.default_rng(seed).lognormal(np.log(median), 1, count).clip(1, limit).astype(int).tolist()


def ideal_steps(lengths, prompt_tokens, pages, page_size, max_rows):
    """The steps of a scheduler that knows every length. It starts them in this order, and its prefills are free.

    It gives a row exactly the pages that it will end with.
    """
    now, free, running = 0, pages, []
    for length in lengths:
        needed = -(-(prompt_tokens + length - 1) // page_size)
        while needed > free or len(running) == max_rows:
            now, released = heapq.heappop(running)
            free += released
        free -= needed
        heapq.heappush(running, (now + length, needed))
    return max(running)[0]


def fewest_steps(lengths, prompt_tokens, pages, page_size, max_rows):
    """A bound that no scheduler beats: the longest answer, or a batch or a cache that is full at every step."""
    page_steps = sum(int(np.ceil((prompt_tokens + np.arange(length)) / page_size).sum()) for length in lengths)
    return max(max(lengths), sum(lengths) / max_rows, page_steps / pages)
