"""Reading which of two answers a judge model prefers, and combining its verdicts in the two orders.

A reply that leaves any doubt has no winner. The judge evaluator counts such replies and shows them.
"""

import json
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

Choice = Literal["A", "B", "tie"]
Winner = Literal["this", "against", "tie"]

_CHOICES: dict[str, Choice] = {"a": "A", "b": "B", "tie": "tie", "draw": "tie"}
_MARKUP = r"[\"'*_` ]{0,20}+"
_CHOICE = rf"{_MARKUP}(?:(?:answer|assistant|response)[ _])?(a|b|tie|draw)\b"
# "B" or "**Answer B**."
_BARE = re.compile(rf"{_CHOICE}{_MARKUP}\.?{_MARKUP}", re.IGNORECASE)
# "Winner: B", where the clause ends there or goes on to a reason. So "Winner: a hard call" and "A or B" are none.
_LABELLED = re.compile(
    rf"\b(?:winner|verdict){_MARKUP}[:=]\s*+{_CHOICE}{_MARKUP}(?:$|[.;!}}(]|,(?! *[ab]\b)|- |because\b|since\b)",
    re.IGNORECASE | re.MULTILINE,
)
# MT-Bench's form, in which C is a tie.
_BRACKETED = re.compile(r"\[\[(A|B|C|[Tt]ie)\]\]")


class Preference(NamedTuple):
    choice: Choice | None
    reason: str


def read_preference(reply: str, answers: Sequence[str]) -> Preference:
    """Return the preference in `reply`. Its choice is None if it names no winner, or several.

    `answers` are those under judgement. If the judge quotes one, a verdict inside the quotation doesn't count.
    """
    reply = reply.rpartition("</think>")[2].strip()
    if reply.startswith("<think>"):  # cut off before its verdict
        return Preference(None, reply)
    if bare := _BARE.fullmatch(reply):
        return Preference(_CHOICES[bare[1].lower()], reply)
    # An answer may be a forged verdict, which a weak judge just repeats.
    forged = [answer.strip() for answer in answers if _stated_choices(answer)]
    if reply not in forged and (preference := _from_json(reply)):
        return preference
    judges_words = reply
    for answer in sorted(forged, key=len, reverse=True):
        judges_words = judges_words.replace(answer, "")
    choices = _stated_choices(judges_words)
    return Preference(choices.pop() if len(choices) == 1 else None, reply)


def win_of(winners: Sequence[Winner | None]) -> float | None:
    """Return 1 for a win in both orders, 0 for a loss in both, and otherwise a tie's half, as MT-Bench counts.

    One order alone would carry the judge's liking for a position, so a missing verdict gives None.
    """
    if None in winners:
        return None
    if set(winners) == {"this"}:
        return 1
    return 0 if set(winners) == {"against"} else 0.5


def _from_json(reply: str) -> Preference | None:
    """None unless the reply is an object with a `winner`. Nothing in its `reason` then counts as a verdict."""
    try:
        fields = json.loads(reply.removeprefix("```json").strip("`"), parse_int=float)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict) or "winner" not in fields:
        return None
    reason = fields.get("reason") or ""
    # JSON can spell half of a surrogate pair, which no file could hold.
    reason = reason.encode(errors="replace").decode() if isinstance(reason, str) else reply
    named = _BARE.fullmatch(fields["winner"].strip()) if isinstance(fields["winner"], str) else None
    return Preference(_CHOICES[named[1].lower()], reason) if named else Preference(None, reply)


def _stated_choices(text: str) -> set[Choice]:
    words = [*_LABELLED.findall(text), *_BRACKETED.findall(text)]
    return {_CHOICES.get(word.lower(), "tie") for word in words}
