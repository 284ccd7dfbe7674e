"""Mathematical answers, read and compared by math-verify."""

import re
from typing import Any, NamedTuple

# Outside LaTeX's commands, a word or a delimiter means that the expression has to be looked for.
_IS_PROSE = re.compile(r"\$.+\$|\\boxed|\\[(\[]|####|(?<![\\{a-zA-Z])[a-zA-Z]{3,}\s", re.DOTALL)
_FINAL_NUMBER = re.compile(r"^#### *(-?[\d,.]+)\s*\Z", re.MULTILINE)  # as GSM8K ends its solutions


class Expression(NamedTuple):
    parsed: list[Any]
    text: str

    def equals(self, reference: "Expression") -> bool:
        from math_verify import verify

        return self.text == reference.text or bool(verify(reference.parsed, self.parsed))


def read_expression(text: str) -> Expression:
    """The boxed answer, or else the last expression."""
    from math_verify import parse

    text = final[1] if (final := _FINAL_NUMBER.search(text)) else text.strip()
    parsed = parse(text if _IS_PROSE.search(text) else f"${text.removeprefix('$')}$") or parse(text)
    return Expression(parsed, str(parsed[-1]) if parsed else text)
