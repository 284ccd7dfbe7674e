"""Taking what a chat model wrote apart into its reasoning, its answer and its tool calls."""

from __future__ import annotations

import functools
import re
from contextlib import suppress
from typing import TYPE_CHECKING

from genexp.codecs.chat.calls import PROBE_CALLS, Found, Syntax, Tools, learn_syntax
from genexp.codecs.chat.marks import Reasoning
from genexp.codecs.chat.template import probe
from genexp.codecs.chat.turns import ChatTemplate
from genexp.core.errors import GenexpError
from genexp.core.requests import Answer
from genexp.data.conversations import read_calls

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class AnswerReader:
    def __init__(self, chat: ChatTemplate, tokenizer: PreTrainedTokenizerBase) -> None:
        self._chat, self._tokenizer = chat, tokenizer

    def read(self, written: str, in_reasoning: bool, tools: Tools | None, is_whole: bool) -> Answer:
        """`written` has its special tokens. Calls are looked for only where the conversation has `tools`."""
        marks = self._chat.reasoning
        written = written.removeprefix(self._header)  # after a tool's reply, some templates leave it to the model
        reasoning, text = marks.split(written, in_reasoning)
        if reasoning is None:
            reasoning, text = Reasoning(known=True).split(written)  # as a reference is split
        shown = self._without_special_tokens(reasoning or "").strip()
        # A text that is cut off may hold only the start of a mark.
        marks_to_come = (
            (marks.open, marks.before_answer) if marks.known and not (is_whole and (text or "").strip()) else ()
        )
        if text is None or (written and any(each.startswith(text.strip()) for each in filter(None, marks_to_come))):
            return Answer("", shown, unfinished=text is None)
        found = Found(text, [], False) if tools is None else self.calls(text, tools)
        text = found.text.rstrip() if found.text != text else text
        if marks.before_answer:
            _, opened, after = text.partition(marks.before_answer)
            text = after if opened else "" if found.calls or found.malformed else text
        if (ending := self._chat.endings.after_answer) and ending in text:
            text = text.partition(ending)[0].rstrip()
        return Answer(self._without_special_tokens(text), shown, tuple(found.calls), malformed=found.malformed)

    @functools.cached_property
    def _header(self) -> str:
        asking = self._chat.template.after_question(probe().up_to(1), prompt=True)
        return asking.rpartition(self._chat.end_of_turn)[2].lstrip() if self._chat.end_of_turn else ""

    @functools.cached_property
    def _syntax(self) -> Syntax:
        def written(count: int) -> str:
            with suppress(GenexpError):
                turn = self._chat.last_turn(probe(tool_calls=PROBE_CALLS[:count]))
                return self._chat.reasoning.split(turn.written, self._chat.reasoning.is_open(turn.context))[1] or ""
            return ""

        return learn_syntax(written(1), written(2), self._chat.reasoning.before_answer)

    def calls(self, text: str, tools: Tools) -> Found:
        found = self._syntax.read(text, tools)
        if not found.calls and getattr(self._tokenizer, "response_template", None):
            with suppress(Exception):  # it raises on a malformed call, which the first reading has judged already
                message = self._tokenizer.parse_response(text + self._chat.end_of_turn, prefix="")
                if calls := read_calls(message.get("tool_calls")):
                    return Found(message.get("content") or "", [each["function"] for each in calls], False)
        return found

    def _without_special_tokens(self, text: str) -> str:
        return self._special_tokens.sub("", text)

    @functools.cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        return special_token_pattern(self._tokenizer)


def special_token_pattern(tokenizer: PreTrainedTokenizerBase, *left_out: str) -> re.Pattern[str]:
    specials = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special} - set(left_out)
    return re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)")
