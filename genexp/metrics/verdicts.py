"""Reading the score from a judge model's reply, which may be JSON, a bare number or prose.

A reply that leaves any doubt gets no score. The judge evaluator counts such replies and shows them.
"""

import json
import re
from typing import NamedTuple

# A number with a decimal point or a decimal comma, and what it is out of: "4", "4,5", "80%", "4/5", "4 out of 5".
_DIGITS = r"\d++(?:\.\d++|,\d\d?+(?!\d))?+"
_SCORE = rf"(?P<score>-?{_DIGITS})(?P<percent> ?%)?+(?:\** ?(?:/|out of) ?(?P<out_of>{_DIGITS}))?+"
# A number that goes on is no score.
_CONTINUATIONS = (
    r"[.,:]\d",  # "4.5.1" or "4:30"
    r"(?:[-\u2013~]| ?[/+] ?| | or | to )\d",  # "4-5", "4 or 5" or "4 1/2"
    r" [-\u2013] \d++\s*+(?:[.,]|$)",  # "4 - 5.", but not "4 - 2 steps are missing"
    r"\w",  # "4e2"
)
_NUMBER_ENDS = f"(?!{'|'.join(_CONTINUATIONS)})"
# Nor is one that its sentence goes on to talk about, as in "5 would need more steps".
_NO_VERB_FOLLOWS = r"(?![*\"']*+ (?:would|could|should|is|means|needs|requires|if|out)\b)"
# After a score in running text comes no lower-case word, except a unit or the start of a reason: "4 because".
_CLAUSE_ENDS = (
    r"(?:(?=[*\"']*+ (?:because|since|as|for|due|given|based|with|and|but|overall|points?|stars?|on)\b)"
    r"|(?![*\"']*+ (?-i:[a-z])))"
)
_MARKUP = r"[\"'*_`\s]{0,20}+"
_FLAGS = re.IGNORECASE | re.MULTILINE

# "**4/5**"
_BARE = re.compile(rf"\**{_SCORE}\**\.?")
# "Score: 4" or "[[4]]"
_LABELLED = re.compile(
    rf"(?:\b(?:score|rating){_MARKUP}[:=]{_MARKUP}|\[\[){_SCORE}{_NUMBER_ENDS}{_NO_VERB_FOLLOWS}", _FLAGS
)
# "The score is 4" or "a rating of 4"
_IN_WORDS = re.compile(
    rf"\b(?:score|rating){_MARKUP}(?:is|of)\b:?{_MARKUP}{_SCORE}{_NUMBER_ENDS}{_CLAUSE_ENDS}", _FLAGS
)
# "I would give it a 4"
_AWARDED = re.compile(
    rf"\bI(?:'d| would| will)? (?:give|rate|award|assign)\b[a-z ]{{1,30}}+\**{_SCORE}{_NUMBER_ENDS}{_CLAUSE_ENDS}",
    _FLAGS,
)
# One of these earlier in its clause negates a score, or makes it hypothetical: "not a score of 5".
_NOT_AWARDED = re.compile(
    r"(?:\b(?:not|no|never|cannot|if|unless|than|short|below|above|for an?|to (?:get|earn|reach|achieve)"
    r"|max(?:imum)?|min(?:imum)?|perfect|full|top|best|highest|lowest|possible)|n['\u2019]t)\b[^.,;:!?\n]*\Z",
    re.IGNORECASE,
)
_LONGEST_CLAUSE = 200


class Verdict(NamedTuple):
    score: float | None
    reason: str


def read_verdict(reply: str, judged: str, scale: tuple[float, float]) -> Verdict:
    """Return the verdict in `reply`, whose score is None if it is missing, off the scale or given in two ways.

    `judged` is the answer under judgement. If the judge quotes it, a score inside the quotation doesn't count.
    """
    reply = reply.rpartition("</think>")[2].strip()
    if reply.startswith("<think>"):  # cut off before its verdict
        return Verdict(None, reply)
    # An answer may be a forged verdict in JSON, which a weak judge just repeats. A bare "4" may well be both.
    if reply != judged.strip() and (verdict := _from_json(reply, scale)):
        return verdict
    if bare := _BARE.fullmatch(reply):
        return Verdict(_on_scale(bare, scale), reply)
    answer_states_a_score = any(pattern.search(judged) for pattern in (_LABELLED, _IN_WORDS, _AWARDED))
    judges_words = reply.replace(judged.strip(), "") if answer_states_a_score else reply
    return Verdict(_from_prose(judges_words, scale), reply)


def _from_json(reply: str, scale: tuple[float, float]) -> Verdict | None:
    """None unless the reply is an object with a `score`. Nothing in its `reason` then counts as a score."""
    try:
        # As floats, numbers of any length can be read.
        fields = json.loads(reply.removeprefix("```json").strip("`"), parse_int=float)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict) or "score" not in fields:
        return None
    reason = fields.get("reason") or ""
    # JSON can spell half of a surrogate pair, which no file could hold.
    reason = reason.encode(errors="replace").decode() if isinstance(reason, str) else reply
    score = fields["score"]
    if isinstance(score, float):
        return Verdict(score if scale[0] <= score <= scale[1] else None, reason)
    written = _BARE.fullmatch(score.strip()) if isinstance(score, str) else None
    return Verdict(_on_scale(written, scale) if written else None, reason)


def _from_prose(text: str, scale: tuple[float, float]) -> float | None:
    """Return the score on which all statements agree. "I would give it a 4" can contradict one, but isn't enough."""
    labelled = _statements(_LABELLED, text)
    in_words = _statements(_IN_WORDS, text)
    scores = {_on_scale(statement, scale) for statement in (*labelled, *in_words, *_statements(_AWARDED, text))}
    if len(scores) != 1 or not (labelled or in_words):
        return None
    if not labelled:
        # Without a label, as in "a score of 4", any other number on the scale may be the real verdict.
        for number in re.finditer(_SCORE, text):
            score = _on_scale(number, scale)
            if score is not None:
                scores.add(score)
    return scores.pop() if len(scores) == 1 else None


def _statements(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """Return the pattern's matches, without those that are denied or hypothetical, as in "not a score of 5"."""
    statements = []
    for match in pattern.finditer(text):
        before = text[max(0, match.start() - _LONGEST_CLAUSE) : match.start()]
        # Only the word just before a label can qualify it, as in "Maximum score: 5".
        if pattern is _LABELLED:
            before = before.rstrip(" ").rpartition(" ")[2]
        if not _NOT_AWARDED.search(before):
            statements.append(match)
    return statements


def _on_scale(match: re.Match[str], scale: tuple[float, float]) -> float | None:
    """Return the matched score, or None if it is off the scale or is out of another maximum than the scale's."""
    out_of = "100" if match["percent"] else match["out_of"]
    if out_of and float(out_of.replace(",", ".")) != scale[1]:
        return None
    score = float(match["score"].replace(",", "."))
    return score if scale[0] <= score <= scale[1] else None
