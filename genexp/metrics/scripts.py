"""Splitting text into words in any writing system.

Chinese, Japanese, Thai and some others put no spaces between words, so there each character counts as a word.
"""

import regex

_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_UNSPACED_CHARACTER = regex.compile(rf"[[\p{{L}}\p{{N}}]&&[{_UNSPACED_SCRIPTS}]]\p{{M}}*", regex.VERSION1)
_LATIN_OR_DIGIT = r"[[\p{L}\p{Nd}]&&[\p{Latin}\p{Common}]]"
_OTHER_LETTER = r"[[\p{L}\p{Nd}]--[\p{Latin}\p{Common}]]"
_WORD = regex.compile(rf"(?:{_LATIN_OR_DIGIT}\p{{M}}*)+|(?:{_OTHER_LETTER}\p{{M}}*)+", regex.VERSION1)


def with_spaces(text: str) -> str:
    """The text with spaces around each character of a script that has none."""
    return text if text.isascii() else _UNSPACED_CHARACTER.sub(r" \g<0> ", text)


def words(text: str) -> list[str]:
    """Runs of letters and digits, with their accents."""
    return _WORD.findall(with_spaces(text))


def unspaced_characters(text: str) -> list[str]:
    return [] if text.isascii() else _UNSPACED_CHARACTER.findall(text)


def lacks_spaces(text: str) -> bool:
    """Whether most of the text's words are characters of a script without spaces."""
    count = len(unspaced_characters(text))
    return count > 0 and 2 * count > len(words(text))
