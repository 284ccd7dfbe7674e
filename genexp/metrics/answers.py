"""Comparing a short answer with its references."""

import functools
import math
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import Literal, TypeVar

import regex

from genexp.metrics.scripts import with_spaces

Normalization = Literal["lowercase", "punctuation", "articles", "whitespace", "squad", "numeric", "math"]
T = TypeVar("T")

EXTRACT_SECONDS = 3

# The groups are the sign and the digits. Punctuation may follow, since a user's pattern such as [\d,.]+ picks it up.
_NUMBER = re.compile(r"([-+]?)[$€£]?((?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?)\s?%?[.,;:]*")
_PUNCTUATION = regex.compile(rf"[\p{{P}}{regex.escape(string.punctuation)}]")
_ARTICLE = regex.compile(r"\b(a|an|the)\b")


@functools.lru_cache(maxsize=32)  # the ceiling asks about each reference several times in a row
def extract(text: str, pattern: str, which: Literal["first", "last"]) -> str | None:
    """The match's first group that took part, or the whole match if the pattern has no group."""
    matches = list(regex.finditer(pattern, text, timeout=EXTRACT_SECONDS))
    if not matches:
        return None
    match = matches[0 if which == "first" else -1]
    return next((group for group in match.groups() if group is not None), match[0])


def normalize(text: str, steps: Iterable[Normalization]) -> str:
    text = unicodedata.normalize("NFC", text).strip()  # an accent can be typed in two ways that look the same
    for step in steps:
        text = _STEPS[step](text).strip()
    return text


def token_f1(prediction: str, reference: str) -> float:
    """SQuAD's F1 over words. In a script without spaces, each character is a word."""
    predicted, expected = with_spaces(prediction).split(), with_spaces(reference).split()
    if not predicted or not expected:
        return float(predicted == expected)
    return 2 * (Counter(predicted) & Counter(expected)).total() / (len(predicted) + len(expected))


def most_common(answers: Sequence[T], same: Callable[[T, T], bool]) -> T:
    """Return the answer with the most votes, where `same` says which answers are equal. A tie goes to the earliest."""
    votes: dict[int, int] = {}  # by the position at which an answer first appears
    for position, answer in enumerate(answers):
        first = next((earlier for earlier in votes if same(answer, answers[earlier])), position)
        votes[first] = votes.get(first, 0) + 1
    return answers[max(votes, key=votes.__getitem__)]


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def _canonical_number(text: str) -> str:
    """`$1,234.50` becomes `1234.5`. Text that is not one number stays as it is."""
    match = _NUMBER.fullmatch(text.replace("\N{MINUS SIGN}", "-"))
    if match is None:
        return text
    digits = f"{Decimal(match[2].replace(',', '')):f}"
    if "." in digits:
        digits = digits.rstrip("0").removesuffix(".")
    return f"-{digits}" if match[1] == "-" and digits != "0" else digits


def _without_punctuation(text: str) -> str:
    """Punctuation that is the whole answer, such as `+`, stays. Otherwise an empty answer would match it."""
    return _PUNCTUATION.sub("", text).strip() or text


def _without_articles(text: str) -> str:
    """An article that is the whole answer, such as the choice `A`, stays."""
    rest = _ARTICLE.sub(" ", text)
    return rest if _PUNCTUATION.sub("", rest).strip() else text


_STEPS: dict[str, Callable[[str], str]] = {
    "lowercase": str.lower,
    "punctuation": _without_punctuation,
    "articles": _without_articles,
    "whitespace": lambda text: " ".join(text.split()),
    "squad": lambda text: normalize(text, ("lowercase", "punctuation", "articles", "whitespace")),
    "numeric": _canonical_number,
    "math": lambda text: text,  # it is a way of comparing, which has no canonical text
}
