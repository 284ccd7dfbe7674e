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
_BETWEEN_NUMBERS = re.compile(r"\s(?<=\d\s)\s*(?=\d)")  # 6 85 is not 68 5


def training_keys(example: Example) -> bytes:
    """A conversation has also asked each of its earlier questions, and a plain text holds each of its lines."""
    asked = (
        [each["content"] for each in example.messages or () if each["role"] == "user"] if example.spec.messages else []
    )
    earlier = ["".join(asked[:end]) for end in range(1, len(asked))]
    lines = example.text.splitlines() if example.text and "\n" in example.text and example.label is None else []
    return _keys(example, [*example.questions, *earlier, *lines])


def seen_in(files: Iterable[Path], examples: Sequence[Example]) -> frozenset[int]:
    """The files hold the training keys, and are read a part at a time."""
    own = [np.frombuffer(_keys(each, each.questions), _KEY) for each in examples]
    wanted, found = np.unique(np.concatenate(own)), set()
    for path in files if len(wanted) else ():
        with path.open("rb") as stream:
            while len(keys := np.fromfile(stream, _KEY, _KEYS_AT_A_TIME)):
                found.update(keys[wanted[np.searchsorted(wanted, keys) % len(wanted)] == keys].tolist())
    return frozenset(index for index, keys in enumerate(own) if not found.isdisjoint(keys.tolist()))


def _keys(example: Example, texts: Iterable[str]) -> bytes:
    pictures = "".join(file_hash(each) for each in example.images if each.is_file())
    bare = ("".join(_BETWEEN_NUMBERS.sub("\0", text).casefold().split()) for text in set(texts) or {""})
    plain = {pictures + text for text in bare} - {""}
    return b"".join(
        hashlib.blake2b(each.encode(errors="replace"), digest_size=_KEY.itemsize).digest() for each in plain
    )
