"""How `mode=preview` prints texts and their lengths."""

from collections.abc import Mapping, Sequence

import numpy as np

from genexp.tracking import console

ROWS_SHOWN = 3
OPEN, CLOSE = "\u27e6", "\u27e7"
_LONGEST_SHOWN = 1500


def marked(text: str) -> str:
    """Return the text in the brackets that show where the loss is."""
    return f"{OPEN}{text}{CLOSE}"


def shortened(text: str) -> str:
    if len(text) <= _LONGEST_SHOWN:
        return text
    return f"{text[: _LONGEST_SHOWN // 2]}\n[...]\n{text[-_LONGEST_SHOWN // 2 :]}"


def show_lengths(lengths_by_name: Mapping[str, Sequence[int]]) -> None:
    rows = []
    for name, lengths in lengths_by_name.items():
        if lengths:
            rows.append([name, *map(int, np.percentile(lengths, [0, 50, 95, 100])), sum(lengths)])
    console.table(["tokens", "min", "median", "95%", "max", "total"], rows)
