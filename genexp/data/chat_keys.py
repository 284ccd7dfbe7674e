"""Accounting for the keys of a conversation's turns, content parts and calls, and of its tools.

Each such object is read through `Keys`, which remembers what was taken. Whatever is left becomes an `UnreadKey`.
codecs/unread_keys.py then settles each one: the chat template reads it, or it is warned of, or it is refused.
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
    place: Place
    name: str
    turn: int = 0
    """The number of its turn in the row, from 1. A tool's key has 0."""
    changes: Literal["target", "loss"] | None = None
    """What would be wrong if the key were ignored."""
    position: int = 0
    """The index of its message once turns are joined and split, or the index of its tool."""


class Keys:
    """An object of the data, which knows which of its keys have been read."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.left = {name: value for name, value in given.items() if value is not None}

    def take(self, *names: str) -> Any:
        """Return the value of the first of these synonyms that is filled in, or else an empty one, or None.

        A synonym that says something else stays unread.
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
        """Return what the flags say about carrying loss. A flag that says anything but `allowed` stays unread."""
        said = set()
        for name in (*LOSS_FLAGS, "masked"):
            if self.left.get(name) in (0, 1):
                has_loss = bool(self.left[name]) != (name == "masked")  # torchtune's flag is true where there is none
                if has_loss in allowed:
                    said.add(has_loss)
                    del self.left[name]
        return said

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
