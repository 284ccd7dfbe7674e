"""Telling whether an evaluation row's question occurs in the training data, up to case and white space."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from genexp.data.example import Example
from genexp.data.sources import file_hash

_KEY = np.dtype("<u8")
_KEYS_AT_A_TIME = 1 << 16
# White space between two digits is kept, because "6 85" is not "68 5".
_BETWEEN_NUMBERS = re.compile(r"\s(?<=\d\s)\s*(?=\d)")


def training_keys(example: Example) -> bytes:
    """Return the 8-byte hashes, joined, of every question that a training example holds.

    A conversation also holds the question as it stood at each earlier user turn, and a plain text each of its lines.
    """
    questions = list(example.questions)
    if example.messages:
        user_turns = [message["content"] for message in example.messages or () if message["role"] == "user"]
        questions += ["".join(user_turns[:end]) for end in range(1, len(user_turns))]
    if example.text and "\n" in example.text and example.label is None:
        questions += example.text.splitlines()
    return _keys(example, questions)


def seen_in(files: Iterable[Path], examples: Sequence[Example]) -> frozenset[int]:
    """Return the positions of the examples whose question is among the `training_keys` saved in these files."""
    keys_by_example = [np.frombuffer(_keys(example, example.questions), _KEY) for example in examples]
    wanted = np.unique(np.concatenate(keys_by_example))
    if not len(wanted):
        return frozenset()
    seen = set()
    for path in files:
        with path.open("rb") as stream:
            while len(keys := np.fromfile(stream, _KEY, _KEYS_AT_A_TIME)):
                # A binary search in the sorted `wanted`. The modulo keeps a key beyond its end in range.
                nearest = wanted[np.searchsorted(wanted, keys) % len(wanted)]
                seen.update(keys[nearest == keys].tolist())
    return frozenset(index for index, keys in enumerate(keys_by_example) if not seen.isdisjoint(keys.tolist()))


def _keys(example: Example, texts: Iterable[str]) -> bytes:
    """Return the joined hashes of the texts, each taken together with the example's images."""
    image_hashes = "".join(file_hash(image) for image in example.images if image.is_file())
    # With no text, the images alone are the question.
    questions = {image_hashes + _normalised(text) for text in set(texts) or {""}} - {""}
    return b"".join(
        hashlib.blake2b(question.encode(errors="replace"), digest_size=_KEY.itemsize).digest() for question in questions
    )


def _normalised(text: str) -> str:
    return "".join(_BETWEEN_NUMBERS.sub("\0", text).casefold().split())
