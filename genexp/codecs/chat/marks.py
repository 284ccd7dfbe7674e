"""The marks that a template puts around an assistant's reasoning and answer, found by rendering probes."""

import os
import re
from collections.abc import Collection
from typing import NamedTuple

from genexp.codecs.chat.template import ANSWER, KEY, NAME, REASONING, TAG, VALUE, Template, call, probe

_TAGS = (("<think>", "</think>"), ("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]"))
_CLOSING_TAG = re.compile(r"</[^<>]+>|\[/\w+\]")
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")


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
    if before.strip() and between.strip() and "".join(plain.split()) == "".join((before + between).split()):
        # Every answer gets a block, empty if need be, so the plain answer can't show where the marks start.
        opening = before.removeprefix(asking).strip() if before.startswith(asking) else ""
        calling = probe(tool_calls=[call(NAME, {KEY: VALUE})], reasoning_content=REASONING)
        before_calls = template.after_question(calling).partition(REASONING)[2]
        closing = _UNFINISHED_TAG.sub("", os.path.commonprefix([between, before_calls])).strip() or between
        return Reasoning(opening or _marks_in(before)[-1], _marks_in(closing)[0], known=True)
    header = len(_UNFINISHED_TAG.sub("", os.path.commonprefix([before, plain, asking])))
    before_answer = plain[header:].strip() if header <= len(plain) else ""
    opening, closing = before[header:].strip(), between.strip().removesuffix(before_answer).strip()
    if opening and closing:
        return Reasoning(opening, closing, True, before_answer)
    known = (Reasoning(*tags, known=True) for tags in _TAGS if tags[1] in template.source or tags[0] in asking)
    return next(known, Reasoning())


def _marks_in(text: str) -> list[str]:
    """Return its tags, and the lines of plain text between them."""
    return [piece.strip() for piece in re.split(f"({TAG.pattern})|\n", text) if piece and piece.strip()]


def find_endings(template: Template, reasoning: Reasoning, tokens: Collection[str]) -> Endings:
    """`tokens` are the tokenizer's added ones."""
    asking = template.after_question(probe().up_to(1), prompt=True)
    # A token that stands between an answer's words and its calls closes the words, and not the turn.
    words_and_call = template.after_question(probe(content=ANSWER, tool_calls=[call(NAME, {KEY: VALUE})]))
    before_call, named, _ = words_and_call.partition(ANSWER)[2].partition(NAME)
    closes_words = TAG.match(before_call.lstrip()) if named else None
    tokens = [token for token in tokens if token in asking or not closes_words or token != closes_words[0]]

    def leading(text: str) -> list[str]:
        found = []
        while token := max((each for each in tokens if text.lstrip().startswith(each)), key=len, default=""):
            found.append(token)
            text = text.lstrip().removeprefix(token)
        return found if not text.strip() else found[:1]

    last = template.after_question(probe(content=ANSWER)).rpartition(ANSWER)[2]
    whole = template.after_question(probe({"role": "user", "content": VALUE}, content=ANSWER))
    earlier = whole.partition(ANSWER)[2].partition(VALUE)[0]
    fixed_text = _text_before_the_ending(last, earlier, asking, tokens)
    last, earlier = last.removeprefix(fixed_text), earlier.removeprefix(fixed_text)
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
    after_answer = (fixed_text + last.partition(closers[-1])[0]).strip()
    return Endings(closers[-1], tuple(filter(None, written)), (), after_answer)


def _text_before_the_ending(last: str, earlier: str, asking: str, tokens: Collection[str]) -> str:
    """Return the fixed text between an answer and the token that ends its turn, or "" if there is no such token.

    `last` follows a conversation's last answer, `earlier` an earlier answer, and `asking` the question in a prompt.
    """
    places = sorted((last.index(token), token) for token in tokens if token in last)
    # The token that ends the user's turn is the likeliest. Tokens before it, such as </answer>, are fixed text.
    for place, token in places:
        if asking.lstrip().startswith(token) and token in earlier:
            return last[:place]
    for place, token in places:
        if token in earlier or token not in asking:  # some templates end every text with the generation prompt
            return last[:place]
    return ""
