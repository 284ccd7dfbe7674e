"""Writing out a few-shot prompt's worked examples, and recognising rows that ask the same question as one."""

import unicodedata
from collections.abc import Hashable, Sequence

from genexp.data.choices import correct_choices
from genexp.data.example import Example


def shots_as_text(shots: Sequence[Example], separator: str, delimiter: str) -> str:
    """Return each shot's prompt and answer. The answer is its first reference, or else its right choice."""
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
    return _normalised(question), frozenset(map(_normalised, example.choices)), example.images


def _normalised(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
