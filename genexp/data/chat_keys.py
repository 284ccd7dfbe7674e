"""Tracking which keys of a conversation's turns, content parts, tool calls and tools have been read.

Each such object is read through a `Keys`, which removes a key once it is taken. Whatever is left becomes an
`UnreadKey`. genexp.codecs later checks whether the chat template reads that key, and otherwise warns or raises.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

from genexp.data.row import is_blank

Place = Literal["turn", "content part", "tool call", "tool"]

LOSS_FLAGS = (
    "weight",
    "loss",
    "loss_weight",
    "loss_scale",
    "loss_mask",
    "step_loss_mask",
    "train",
    "training",
    "trainable",
)
"""What training tools call the flag that is 0 or false on a turn without loss."""
_LOSS_WORDS = {"loss", "weight", "weights", "train", "training", "trainable", "learn", "mask", "masked", "masking"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")


class UnreadKey(NamedTuple):
    """A key in the data that genexp has not read, and where it stands."""

    place: Place
    name: str
    turn: int = 0
    """The number of its turn in the row, from 1. A tool's key has 0."""
    changes: Literal["target", "loss"] | None = None
    """What would be wrong if the key were ignored."""
    position: int = 0
    """The index of its message once turns are joined and split, or the index of its tool."""


class Keys:
    """One object of the data, such as a turn. `left` holds the keys that have not been read yet."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.left = {name: value for name, value in values.items() if value is not None}

    def take(self, *names: str) -> Any:
        """Read one key that has several spellings, and return its value, or None if it is absent.

        The first spelling that is filled in wins. Another spelling with a different value stays unread.
        """
        present = [name for name in dict.fromkeys(names) if name in self.left]
        if not present:
            return None
        filled = [name for name in present if not is_empty(self.left[name])]
        value = self.left[(filled or present)[0]]
        for name in present:
            if name not in filled or self.left[name] == value:
                del self.left[name]
        return value

    def take_loss_flags(self, allowed: Collection[bool] = (False, True)) -> set[bool]:
        """Read the loss flags, and return their values: True for "train on this", False for "don't".

        A flag whose value is not among `allowed` stays unread.
        """
        flags = set()
        for name in (*LOSS_FLAGS, "masked"):
            if self.left.get(name) in (0, 1):
                has_loss = bool(self.left[name])
                if name == "masked":  # torchtune's flag has the opposite sense.
                    has_loss = not has_loss
                if has_loss in allowed:
                    flags.add(has_loss)
                    del self.left[name]
        return flags

    def unread(self, place: Place, turn: int = 0, in_target: Collection[str] = ()) -> list[UnreadKey]:
        """Return the keys that are left and hold something. `in_target` names those that hold a part of an answer."""
        keys = []
        for name, value in self.left.items():
            if is_empty(value):
                continue
            key = UnreadKey(place, name, turn)
            if name in in_target:
                key = key._replace(changes="target")
            elif place != "tool" and words_of(name) & _LOSS_WORDS:
                key = key._replace(changes="loss")
            keys.append(key)
        return keys


def words_of(name: str) -> set[str]:
    """`train_detail` and `trainDetail` both give {"train", "detail"}."""
    return {word.lower() for word in _WORD.findall(str(name))}


def is_empty(value: Any) -> bool:
    return is_blank(value) or (isinstance(value, Mapping) and not value)
