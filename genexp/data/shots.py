"""The worked examples of a few-shot prompt, and the rows that they give away."""

import unicodedata
from collections.abc import Hashable, Sequence

from genexp.data.choices import correct_choices
from genexp.data.example import Example


def shots_as_text(shots: Sequence[Example], separator: str, delimiter: str) -> str:
    with_choices = [shot for shot in shots if not shot.references]
    positions = iter(correct_choices(with_choices))
    text = ""
    for shot in shots:
        answer = shot.references[0] if shot.references else shot.choices[next(positions)]
        text += f"{shot.prompt}{separator}{answer}{delimiter}"
    return text


def question_key(example: Example) -> Hashable:
    """Return a key that rows share if their question, choices and images are the same, up to case and spacing."""
    question = example.questions[0] if example.questions else ""
    return _plain(question), frozenset(map(_plain, example.choices)), example.images


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
