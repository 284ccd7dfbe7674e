"""Mathematical answers. This module finds the answer in a text, and math-verify parses and compares it."""

from typing import Any, NamedTuple

import regex

_FINAL_NUMBER = regex.compile(r"^#### *(-?[\d,.]+)\s*\Z", regex.MULTILINE)  # as GSM8K ends its solutions
_BRACES = r"\{(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+\}"  # a group, nested up to three deep
_BOX = regex.compile(r"\\(?:boxed|fbox)\s*\{")
# What stands between the parts of one answer, as in "$x = \boxed{1}$ or $x = \boxed{2}$".
_BETWEEN_PARTS = regex.compile(
    r"(?:[\s$,;&*]|\\[()\[\],; \\]|\\q?quad|\\text\s*\{|\}|and\b|or\b|\\?\w++(?:\{\w+\})?\s*=)*+", regex.IGNORECASE
)

# Maths in LaTeX's delimiters: $$...$$, $...$, \(...\) or \[...\].
_DELIMITED = r"\$\$[^$]+\$\$|(?<![\\\d])\$(?:\\\$|[^$\n])+(?<!\\)\$|\\\(.+?\\\)|\\\[.+?\\\]"
_FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|exp|sqrt|mod|gcd|lcm|max|min|det|lim|inf"
_SHORT_WORDS = "am|an|as|at|be|by|do|he|if|in|is|it|my|no|of|on|or|so|to|up|we"
_LETTER = r"[\p{L}\p{M}]"
# A word of prose: letters that are no function's name, and that no operator makes a product of variables.
_WORD = (
    # No letter, digit or operator stands before it.
    rf"(?<!{_LETTER}|[\d^_(]|[+*/^] ?(?<!\*\* ?)|[\d ]- ?(?<!^ *- ))(?!(?:{_FUNCTIONS})\b)"
    rf"(?:{_LETTER}{{3,}}+|(?i:{_SHORT_WORDS})\b)"
    # No operator, digit or parenthesis follows it.
    rf"(?! ?[+^_]| ?/(?! ?{_LETTER}{{3}})| ?\*(?!\*)| ?- ?\d|[(\d])"
    rf"|(?<=[\d/])(?!(?:{_FUNCTIONS})\b)[a-z]{{4,}}+"  # a unit, as in 18/hour
    r"|[^\P{L}\p{Latin}\p{Greek}\p{Common}]++"  # letters of a script that maths doesn't use
)
# Commands and groups are matched only to be skipped, so the words in \text{square feet} aren't prose.
_NOT_BARE_MATHS = regex.compile(rf"{_DELIMITED}|(?:\\[a-zA-Z]++|\\[$\\]|{_BRACES})(*SKIP)(*FAIL)|{_WORD}", regex.DOTALL)
_SENTENCE_END = regex.compile(r"([.:;?]\s|\n|\*\*(?![\d(])|(?<![\w)])\*\*)")
# Outside delimiters, math-verify sees only numbers and arithmetic: it would take 3\pi for 3.
_MORE_THAN_ARITHMETIC = regex.compile(r"\\[a-zA-Z]|[√π]|\^\{|\d[a-z]\b|\b[a-z](?:\^| ?[-+*/] ?\w)|\d ?[-+*/^] ?[a-z]\b")

_E_NOTATION = regex.compile(r"(?<![a-zA-Z\d_.^])(\d+\.?\d*|\.\d+)[eE]\+?(-?\d++)(?![a-zA-Z]|\.\d)")
_MAY_BE_EULERS_NUMBER = regex.compile(r"(?<![\d.])\d+e[-+][1-9](?!\d)")  # 2e-1 is 0.2, or twice e less 1
# math-verify rounds to 6 decimals, which would make all very small numbers equal.
_VERY_SMALL_OR_LARGE = regex.compile(r"(?<!\d)0?\.0000|10\s*(?:\^|\*\*)\s*[{(]?\s*(?:-|\+?\d\d)")
_EXACT_DIGITS = 400
# The words after the number in \boxed{18 dollars}.
_UNIT_IN_A_BOX = regex.compile(rf"(?<=[\d}}]) +(?!(?:{_FUNCTIONS})\b)[a-zA-Z]{{4,}}(?: [a-zA-Z]+)*\s*$")
_MOST_BOXES = 50  # a model that loops writes thousands


class Expression(NamedTuple):
    parsed: list[Any]
    """All that math-verify read the answer as: SymPy expressions and their source texts."""
    text: str

    def equals(self, reference: "Expression") -> bool:
        from math_verify import verify

        if self.text == reference.text:
            return True
        if _VERY_SMALL_OR_LARGE.search(f"{self.text} {reference.text}"):
            return bool(verify(_exact(reference.parsed), _exact(self.parsed), numeric_precision=_EXACT_DIGITS))
        return bool(verify(reference.parsed, self.parsed))


def read_expression(text: str) -> Expression:
    """Return the text's last boxed answer, or else its last expression."""
    final_number = _FINAL_NUMBER.search(text)
    text = final_number[1] if final_number else text.strip()
    text = regex.sub(r"(?<=\d ?)pi\b", r"\\pi", text)
    boxed = _from_last_boxes(text)
    answer = boxed or text
    readings = [_E_NOTATION.sub(_as_power_of_ten, answer)]
    if _MAY_BE_EULERS_NUMBER.search(answer) and (boxed or not _is_prose(answer)):
        readings.insert(0, answer)
    parsed = []
    for reading in readings:
        parsed += _parse(reading)
    return Expression(parsed, str(parsed[-1]) if parsed else text)


def _parse(text: str) -> list[Any]:
    from math_verify import parse

    if _BOX.search(text):
        return list(parse(text))
    if _is_prose(text):
        return list(parse(_with_delimiters(text)))
    return list(parse(f"${text.removeprefix('$')}$") or parse(text))


def _is_prose(text: str) -> bool:
    """Whether the text is sentences in which the expression has to be looked for.

    A name, "no solution" and "1 or 2" are no prose, because each is the answer itself.
    """
    if regex.fullmatch(r"[a-zA-Z]+(?: [a-zA-Z]+){0,2}", text):
        return False
    return any(word[0] not in ("and", "or") for word in _NOT_BARE_MATHS.finditer(text))


def _with_delimiters(prose: str) -> str:
    """Put the maths that stands between the words into delimiters, where it has none."""
    pieces = []
    position = 0
    for word in _NOT_BARE_MATHS.finditer(prose):
        pieces.append(_delimited(prose[position : word.start()]))
        pieces.append(word[0] if word[0].isascii() else f" {word[0]} ")  # a number is found only after a space
        position = word.end()
    return "".join([*pieces, _delimited(prose[position:])])


def _delimited(between_words: str) -> str:
    """Put each sentence's part of the text into delimiters, if it is more than arithmetic."""
    pieces = []
    for piece in _SENTENCE_END.split(between_words.replace(r"\$", "")):
        if _MORE_THAN_ARITHMETIC.search(piece):
            piece = rf" \({piece.strip(' .,:$').removeprefix('a ')}\) "
        pieces.append(piece)
    return "".join(pieces)


def _from_last_boxes(text: str) -> str | None:
    """The last box, with those that are listed together with it. Any earlier one has been corrected, or was a step."""
    contents: list[str] = []
    end = 0
    for box in list(_BOX.finditer(text))[-_MOST_BOXES:]:
        if box.start() < end:  # This box is inside the previous one.
            continue
        closing = _closing_brace(text, box.end())
        if closing is None or not text[box.end() : closing].strip():
            continue
        if not _BETWEEN_PARTS.fullmatch(text[end : box.start()]):
            contents = []
        contents.append(_UNIT_IN_A_BOX.sub("", text[box.end() : closing]))
        end = closing + 1
    if not contents:
        return None
    boxes = ", ".join(rf"\boxed{{{content}}}" for content in contents)
    # math-verify lets a later "the final answer is" overrule a box.
    afterwards = _BOX.split(text[end:])[0]
    return boxes + afterwards if "final answer" in afterwards.lower() else boxes


def _closing_brace(text: str, start: int) -> int | None:
    """Return the position of the brace that closes a group whose content begins at `start`, or None."""
    depth = 1
    for brace in regex.finditer(r"\\.|[{}]", text, pos=start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return int(brace.start())
    return None


def _as_power_of_ten(number: "regex.Match[str]") -> str:
    """math-verify would take the e of 4.5e33 for Euler's number."""
    exponent = regex.sub(r"^(-?)0+(?=\d)", r"\1", number[2])
    power = rf"{number[1].removesuffix('.')} \times 10^{{{exponent}}}"
    return f"({power})" if number.string[: number.start()].rstrip().endswith("/") else power


def _exact(parsed: list[Any]) -> list[Any]:
    """The same expressions with each decimal as the fraction that it stands for."""
    import sympy

    exact = []
    for value in parsed:
        if not isinstance(value, str):
            fractions = {decimal: sympy.Rational(str(decimal)) for decimal in value.atoms(sympy.Float)}
            fractions |= {percent: percent.args[0] for percent in value.atoms(sympy.UnevaluatedExpr)}
            with sympy.evaluate(False):  # only math-verify computes, since it has a time limit
                value = value.xreplace(fractions)
        exact.append(value)
    return exact
