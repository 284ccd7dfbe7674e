"""Reading a judge's verdict."""

import json
import re
from contextlib import suppress

# With what it is out of. The start of a range, as in 1-5, is the scale and no score.
_NUMBER = r"(-?\d++(?:\.\d+)?+)(?!(?:-|\u2013| to )\d)(?:\s*(?:/|out of)\s*(\d+))?"
_STATED = re.compile(rf"""(?:\b(?:score|rating)["'*\s]*(?:[:=]|is\b|of\b)["'*\s]*|\[\[){_NUMBER}""", re.IGNORECASE)


def read_verdict(reply: str, judged: str, scale: tuple[float, float]) -> tuple[float | None, str]:
    """The score, unless it is missing, off the scale or given two ways; and the reason.

    A score inside a quotation of the answer under judgement is that answer's, not the judge's.
    """
    reply = reply.rpartition("</think>")[2].strip()
    if reply.startswith("<think>"):  # cut off before its verdict
        return None, reply
    with suppress(ValueError, TypeError, KeyError):
        verdict = json.loads(reply.removeprefix("```json").strip("`"))
        if reply != judged.strip() and not isinstance(verdict["score"], bool):
            return _on_scale({float(verdict["score"])}, scale), str(verdict.get("reason") or "")
    own = reply.replace(judged.strip(), "") if _STATED.search(judged) else reply
    bare = re.fullmatch(rf"{_NUMBER}\.?", own)
    stated = [bare.groups()] if bare else _STATED.findall(own)
    if any(most and float(most) != scale[1] for _, most in stated):
        return None, reply
    return _on_scale({float(score) for score, _ in stated}, scale), reply


def _on_scale(scores: set[float], scale: tuple[float, float]) -> float | None:
    return scores.pop() if len(scores) == 1 and scale[0] <= min(scores) <= scale[1] else None
