"""Running the packed decoder's scheduler with no model."""

from types import SimpleNamespace

import numpy as np

from genexp.backends.packed.scheduler import Row
from genexp.backends.sampling import Draw


def rows_of(prompts):
    draws = [Draw(SimpleNamespace(ids=np.array(prompt), origin="row 1"), 0) for prompt in prompts]
    return [Row(position, draw, key=0) for position, draw in enumerate(draws)]


def finish_all(scheduler, cache, stored, steps, lengths, token_of):
    """Write answers of these lengths, and check after every few steps that each row finds its own tokens.

    `stored` stands for the keys and values. It maps a slot to the whole prefix that was computed into it.
    """
    while scheduler.waiting or scheduler.live:
        scheduler.make_room(steps)
        admitted = scheduler.admit()
        for row, piece in admitted:
            for place in range(piece.start, piece.start + len(piece.ids)):
                stored[cache.slots(row.pages)[place]] = row.ids[: place + 1].tolist()
        stored |= {target: stored[source] for _, piece in admitted for source, target in piece.copies.T}
        assert scheduler.live, "deadlock"
        for row in list(scheduler.live):
            slots, length = cache.slots(row.pages), lengths[row.position]
            for _ in range(min(steps, length - len(row.tokens))):
                stored[slots[row.length - 1]] = row.ids.tolist()
                row.tokens.append(token_of(row))
            ids = row.ids.tolist()
            assert all(stored[slots[place]] == ids[: place + 1] for place in range(row.length - 1))
            if len(row.tokens) == length:
                scheduler.finish(row)
