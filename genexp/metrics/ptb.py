"""Penn Treebank tokenising as the COCO toolkit applies it: lower case, with punctuation dropped."""

import re

_ABBREVIATIONS = "mr|mrs|ms|dr|prof|st|ave|blvd|rd|mt|jr|sr|inc|co|corp|ltd|bros|vs|etc|ft|dept"
_TOKEN = re.compile(
    rf"""
      (?:[a-z]\.){{2,}}(?!\w)                  # t.v.
    | (?:{_ABBREVIATIONS})\.(?!\w)
    | \d+(?:[.,:]\d+)+(?:-\w+)*                # 1,000 and 10:30
    | [dlo]'[a-z]{{2,}}                        # o'clock
    | \w+(?=n't\b) | n't\b                     # is n't
    | can(?=not\b) | (?:gon|wan)(?=na\b) | got(?=ta\b)
    | '(?:s|d|m|re|ve|ll|em|\d0s)\b | 'n'
    | \#[a-z]+
    | \w+(?:[-/]\w+|\.[a-z]\w*)*               # black/white, two-story, street.a
    | [?!]{{2,}}
    | [^\w\s]
    """,
    re.VERBOSE,
)
_PLAIN_FORMS = str.maketrans(
    {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u2013": "-", "\u2014": " - "}
)
_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_DROPPED = frozenset(".,?!:;-'\"`\u2026")


def tokenize(caption: str) -> list[str]:
    tokens = _TOKEN.findall(caption.lower().translate(_PLAIN_FORMS))
    return [_BRACKETS.get(token, token) for token in tokens if token not in _DROPPED]
