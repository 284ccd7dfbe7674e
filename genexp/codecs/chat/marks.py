"""The marks that a template puts around an assistant's reasoning and answer, found by rendering probes."""

import os
import re
from collections.abc import Collection
from typing import NamedTuple

from genexp.codecs.chat.template import ANSWER, KEY, NAME, REASONING, VALUE, Template, call, probe

_TAGS = (("<think>", "</think>"), ("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]"))
_CLOSING_TAG = re.compile(r"</[^<>]+>|\[/\w+\]")


class Reasoning(NamedTuple):
    open: str = _TAGS[0][0]
    close: str = _TAGS[0][1]
    known: bool = False
    """Whether the template itself knows these. Any model may have learned the usual ones from its data."""
    before_answer: str = ""

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.open)

    def split(self, text: str, is_open: bool = False) -> tuple[str | None, str | None]:
        """The reasoning and what follows it. The first is None if there is none, the second if it never ends."""
        if text.lstrip().startswith(self.open):
            text, is_open = text.lstrip().removeprefix(self.open), True
        reasoning, closed, rest = text.partition(self.close)
        if closed and (is_open or (self.known and not self.before_answer)):
            return reasoning, rest.lstrip()
        return (text, None) if is_open else (None, text)

    def prefill(self, prompt: str) -> str:
        """The reasoning marks that end a prompt: an opening one, or an empty block, which turns reasoning off."""
        opening, closing = re.escape(self.open), re.escape(self.close)
        found = re.search(rf"(?:{opening}\s*(?:{closing})?|{closing})\s*\Z", prompt[-200:])
        return found[0] if found and (self.known or self.is_open(prompt)) else ""


class Endings(NamedTuple):
    of_turn: str
    """The token that ends an answer. Empty if the template writes none."""
    written: tuple[str, ...]
    """Also those that end a tool call, or an answer that is not the last."""
    of_next_turn: tuple[str, ...]
    """With no token to end a turn, as in GLM, the assistant stops by starting the next one."""
    after_answer: str
    """What stands between an answer and its ending."""


def find_reasoning(template: Template) -> Reasoning:
    thinking = template.after_question(probe(content=ANSWER, reasoning_content=REASONING))
    plain = template.after_question(probe(content=ANSWER)).partition(ANSWER)[0]
    asking = template.after_question(probe().up_to(1), prompt=True)
    before, _, between = thinking.partition(ANSWER)[0].partition(REASONING)
    if (tag := _CLOSING_TAG.search(between)) and (opening := tag[0].replace("/", "", 1)) in before:
        return Reasoning(opening, tag[0], known=True)
    header = len(os.path.commonprefix([before, plain, asking]))
    before_answer = plain[header:].strip() if header <= len(plain) else ""
    opening, closing = before[header:].strip(), between.strip().removesuffix(before_answer).strip()
    if opening and closing:
        return Reasoning(opening, closing, True, before_answer)
    known = (Reasoning(*tags, known=True) for tags in _TAGS if tags[1] in template.source or tags[0] in asking)
    return next(known, Reasoning())


def find_endings(template: Template, reasoning: Reasoning, tokens: Collection[str]) -> Endings:
    """`tokens` are the tokenizer's added ones."""

    def leading(text: str) -> list[str]:
        found = []
        while token := max((each for each in tokens if text.lstrip().startswith(each)), key=len, default=""):
            found.append(token)
            text = text.lstrip().removeprefix(token)
        return found if not text.strip() else found[:1]

    last = template.after_question(probe(content=ANSWER)).rpartition(ANSWER)[2]
    whole = template.after_question(probe({"role": "user", "content": VALUE}, content=ANSWER))
    earlier = whole.partition(ANSWER)[2].partition(VALUE)[0]
    calling = probe(tool_calls=[call(NAME, {KEY: VALUE})])
    called = template.after_question(calling).partition(VALUE)[2].rstrip()

    # Of several tokens in a row, those count that close an earlier turn too. Phi adds EOS only to the whole text.
    closers = [each for at, each in enumerate(leading(last)) if not at or each in earlier]
    if not closers:
        replied = calling.having(*calling.messages, {"role": "tool", "content": ANSWER})
        reply = template.after_question(replied).partition(VALUE)[2].removeprefix(called) if called else ""
        openers = () if last.strip() else tuple(each for text in (earlier, reply) for each in leading(text)[:1])
        return Endings("", (), openers, last.strip())
    # One call may lack the ending that two have, and then its last token only closes that call.
    twice = template.after_question(probe(tool_calls=[call(NAME, {KEY: VALUE})] * 2)).partition(VALUE)[2]
    of_call = max((each for each in tokens if called.endswith(each)), key=len, default="")
    written = [closers[-1], "" if closers[-1] in called + twice or twice.count(of_call) > 1 else of_call]
    written += [each for each in leading(earlier)[:1] if each not in closers and each not in reasoning.close]
    return Endings(closers[-1], tuple(filter(None, written)), (), last.partition(closers[-1])[0].strip())
