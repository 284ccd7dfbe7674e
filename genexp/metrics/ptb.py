"""Penn Treebank tokenising as the COCO toolkit applies it: lower case, with punctuation dropped."""

import unicodedata

import regex

from genexp.metrics.scripts import with_spaces

_ABBREVIATIONS = "mr|mrs|ms|dr|prof|st|ave|blvd|rd|mt|jr|sr|inc|co|corp|ltd|bros|vs|etc|ft|dept"
# In the regex package, unlike in re, \w takes the vowel signs and accents of a word too.
_TOKEN = regex.compile(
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
    regex.VERBOSE,
)
_PLAIN_FORMS = str.maketrans(
    {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u2013": "-", "\u2014": " - "}
)
_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
# The escapes are the ellipsis, and the punctuation of Chinese and Hindi.
_DROPPED = frozenset(".,?!:;-'\"`\u2026\u3001\u3002\uff0c\uff01\uff1f\uff1a\uff1b\u0964")


def tokenize(caption: str) -> list[str]:
    caption = with_spaces(unicodedata.normalize("NFC", caption))
    tokens = _TOKEN.findall(caption.lower().translate(_PLAIN_FORMS))
    return [_BRACKETS.get(token, token) for token in tokens if token not in _DROPPED]
