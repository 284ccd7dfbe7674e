"""Taking what a chat model wrote apart into its reasoning, its answer and its tool calls.

For Qwen3, `<think>Hm.</think>Let me look.<tool_call>{"name": "tide", "arguments": {}}</tool_call>` has the reasoning
"Hm.", the text "Let me look." and one call. Other templates have other marks, which are learned from probes.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from genexp.codecs.chat.calls import PROBE_CALLS, ParsedCalls, Syntax, Tools, learn_syntax
from genexp.codecs.chat.fixed_text import FixedText, probe_conversations, without_empty_answer
from genexp.codecs.chat.marks import Reasoning
from genexp.codecs.chat.template import ANSWER, REASONING, REPLY, TAG, VALUE, Conversation, probe
from genexp.codecs.chat.turns import ChatTemplate, conversation_of
from genexp.core.errors import GenexpError
from genexp.core.requests import Answer
from genexp.data.conversations import Message, reasoning_of
from genexp.data.tools import read_calls

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from genexp.data.example import Example

LOSES_WORDS = (
    "have a reference with tool calls whose words can't be read back as the chat template writes them. "
    "The calls are scored rightly, and the words are not"
)


class _Taught(NamedTuple):
    """What training teaches a model to write for a turn, up to the token at which generation stops."""

    written: str
    in_reasoning: bool
    """Whether the prompt had opened the reasoning already."""


class AnswerReader:
    def __init__(self, chat: ChatTemplate, tokenizer: PreTrainedTokenizerBase) -> None:
        self._chat = chat
        self._tokenizer = tokenizer
        self._round_trips: dict[Hashable, tuple[str, ...]] = {}

    def read(self, written: str, in_reasoning: bool, tools: Tools | None, is_whole: bool) -> Answer:
        """Return the parts of `written`, which is a generation decoded with its special tokens.

        `in_reasoning` says that the prompt opened the reasoning, and `is_whole` that the generation has ended.
        Calls are looked for only if `tools` is not None.
        """
        answer = self._taken_apart(written, in_reasoning, tools, is_whole)
        has_calls = bool(answer.tool_calls or answer.malformed)
        fixed = self._fixed_text[has_calls]
        if answer.tool_calls:
            fixed = fixed.for_function(answer.tool_calls[0]["name"])
        text = fixed.removed_from(answer.text, is_whole)
        return answer._replace(text=self._without_special_tokens(text.rstrip() if has_calls else text))

    def calls(self, text: str, tools: Tools) -> ParsedCalls:
        """Read calls in the template's syntax. If there are none, try the tokenizer's own response parser."""
        parsed = self._syntax.read(text, tools)
        if not parsed.calls and getattr(self._tokenizer, "response_template", None):
            with suppress(Exception):  # it raises on a malformed call, which the first reading has judged already
                message = self._tokenizer.parse_response(text + self._chat.end_of_turn, prefix="")
                if calls := read_calls(message.get("tool_calls")):
                    return ParsedCalls(message.get("content") or "", [call["function"] for call in calls], False)
        return parsed

    def fixed_start(self, written: str) -> str:
        """Return the template's own words at the start of an answer, without the white space that follows them."""
        starts = [before.rstrip() for before in self._fixed_text[False].before]
        return max((start for start in starts if written.startswith(start)), key=len, default="")

    def check_round_trip(self, example: Example) -> tuple[str, ...]:
        """Refuse a template under which an answer of the reference's kind, written as taught, would be misread.

        Returns a note if only the words beside the calls are lost, because the calls can still be scored.
        """
        messages = example.messages or ()
        calls = PROBE_CALLS[: len(example.tool_calls)]
        answer: Message = {"role": "assistant", "content": ANSWER}
        if calls:
            has_words = any(reference.strip() for reference in example.references)
            answer |= {"tool_calls": calls, "content": ANSWER if has_words else ""}
        if example.answer and reasoning_of(example.answer).strip():
            answer["reasoning_content"] = REASONING
        # Rows that agree in all of this are rendered alike, so only the first of them is checked.
        context = (messages[0]["role"], messages[-1]["role"], len(messages) > 2, bool(example.tools))
        kind = (*context, repr(example.template_args), repr(answer))
        if kind not in self._round_trips:
            self._round_trips[kind] = self._round_trip(conversation_of(example, answer))
        return self._round_trips[kind]

    def _round_trip(self, conversation: Conversation) -> tuple[str, ...]:
        taught = self._taught(conversation)
        if taught is None:  # such a turn is never trained, so there is nothing to compare with
            return ()
        answer = conversation.messages[-1]
        calls = [call["function"] for call in answer.get("tool_calls", ())]
        tools = () if calls or conversation.tools else None  # With (), calls are looked for without any schema.
        read = self.read(taught.written, taught.in_reasoning, tools, is_whole=True)
        same_words = read.text.strip() == answer["content"]
        if list(read.tool_calls) == calls and not read.malformed and (same_words or calls):
            return () if same_words else (LOSES_WORDS,)
        raise GenexpError(
            f"{conversation.origin}: genexp can't read the {'tool calls' if calls else 'answer'} back from a turn as "
            f"the chat template writes it, so a right answer would score 0. A sample turn is {taught.written!r}. "
            "Set a `model.chat_template` that writes the answer, then any calls as JSON, then one end-of-turn token."
        )

    def _taken_apart(self, written: str, in_reasoning: bool, tools: Tools | None, is_whole: bool) -> Answer:
        """Return the answer with the template's fixed text and the special tokens still in its text."""
        reasoning, text = self._split_reasoning(written, in_reasoning)
        reasoning = self._without_special_tokens(reasoning or "").strip()
        if text is None:
            return Answer("", reasoning, unfinished=True)
        if written and self._is_start_of_a_mark(text, is_whole):
            return Answer("", reasoning, unfinished=False)
        parsed = ParsedCalls(text, [], malformed=False) if tools is None else self.calls(text, tools)
        words = self._without_later_turns(self._words_beside_calls(text, parsed), is_whole)
        return Answer(words, reasoning, tuple(parsed.calls), malformed=parsed.malformed)

    def _is_start_of_a_mark(self, text: str, is_whole: bool) -> bool:
        """Whether the text was cut off in a mark that opens the reasoning or the answer, as `<thi` is."""
        marks = self._chat.reasoning
        text = text.strip()
        if not marks.known or (is_whole and text):
            return False
        openings = (marks.open, self._before_reasoning + marks.open, marks.before_answer)
        return any(mark and mark.lstrip().startswith(text) for mark in openings)

    def _words_beside_calls(self, text: str, parsed: ParsedCalls) -> str:
        """Return `text` without its calls, and without the mark that opens an answer."""
        words = parsed.text
        if parsed.calls and self._end_of_calls and self._end_of_calls in text:
            words += text.rpartition(self._end_of_calls)[2]
        before_answer = self._chat.reasoning.before_answer
        if not before_answer:
            return words
        if before_answer in words:
            return words.partition(before_answer)[2]
        is_only_calls = (parsed.calls or parsed.malformed) and self._opens_words_beside_calls
        return "" if is_only_calls else words

    def _split_reasoning(self, written: str, in_reasoning: bool) -> tuple[str | None, str | None]:
        """As `Reasoning.split`, after removing what the template has the model write before its reasoning."""
        marks = self._chat.reasoning
        written = written.removeprefix(self._header_after_reply)
        start = self._before_reasoning.strip()
        if start and written.lstrip().removeprefix(start).lstrip().startswith(marks.open):
            written = written.lstrip().removeprefix(start)
        reasoning, text = marks.split(written, in_reasoning)
        if reasoning is None:
            # Any model may have learned <think> tags from its data. A reference is split at them too.
            return Reasoning(known=True).split(written)
        return reasoning, text

    def _without_later_turns(self, text: str, is_whole: bool) -> str:
        """Where no token ends a turn, a model may write past the text that does, and make up the next turn."""
        ending = self._chat.endings.after_answer
        if self._chat.end_of_turn or not ending or ending not in text:
            return text
        if is_whole and text.rstrip().endswith(ending):  # any earlier one is then a part of the answer
            return text
        return text.partition(ending)[0] + ending

    def _taught(self, conversation: Conversation) -> _Taught | None:
        """Return what training teaches for the conversation's last turn, or None if the template can't write it."""
        try:
            turn = self._chat.last_turn(conversation)
        except GenexpError:
            return None
        written = turn.written
        endings = self._chat.endings
        for stop in filter(None, (*endings.written, *endings.of_next_turn, self._tokenizer.eos_token)):
            written = written.partition(stop)[0]
        return _Taught(written, self._chat.reasoning.is_open(turn.context))

    @functools.cached_property
    def _fixed_text(self) -> dict[bool, FixedText]:
        """The fixed text, by whether the answer has calls. It is what remains around a probe's answer when read."""
        fixed = {False: FixedText(), True: FixedText()}
        for conversation in probe_conversations(self._chat.template):
            if taught := self._taught(conversation):
                has_calls = "tool_calls" in conversation.messages[-1]
                answer = self._taken_apart(*taught, () if has_calls else None, is_whole=True)
                if has_calls == bool(answer.tool_calls) and REASONING not in answer.text:
                    fixed[has_calls].learn(answer.text)
        fixed[False].alone.clear()  # Only a turn with calls can consist of fixed text alone.
        return fixed

    @functools.cached_property
    def _before_reasoning(self) -> str:
        """The fixed text between the generation prompt and the mark that opens the reasoning."""
        conversation = probe(content=ANSWER, reasoning_content=REASONING)
        if not self._chat.template.reads("enable_thinking"):
            conversation = replace(conversation, arguments={})
        taught = self._taught(conversation)
        before, opened, _ = (taught.written if taught else "").partition(self._chat.reasoning.open)
        return before if opened and ANSWER not in before else ""

    @functools.cached_property
    def _header_after_reply(self) -> str:
        """The assistant's header, if the template leaves it to the model after a tool's reply."""
        template = self._chat.template
        if not self._chat.end_of_turn:
            return ""
        generation_prompt = template.after_question(probe().up_to(1), prompt=True)
        header = generation_prompt.rpartition(self._chat.end_of_turn)[2].lstrip()
        after_reply = template.after_question(probe(REPLY, tool_calls=PROBE_CALLS[:1]), prompt=True)
        return header if after_reply and not after_reply.endswith(header) else ""

    @functools.cached_property
    def _opens_words_beside_calls(self) -> bool:
        """False if the template writes words before a call without the mark that opens an answer."""
        words = self._after_reasoning(probe(content=ANSWER, tool_calls=PROBE_CALLS[:1]))
        return ANSWER not in words or self._chat.reasoning.before_answer in words

    @functools.cached_property
    def _end_of_calls(self) -> str:
        """The tag that closes the calls, if the template writes an answer's words after them."""
        calls_alone = self._after_reasoning(probe(tool_calls=PROBE_CALLS[:1]))
        with_words = self._after_reasoning(probe(content=ANSWER, tool_calls=PROBE_CALLS[:1]))
        before_words, has_words, _ = with_words.partition(VALUE)[2].partition(ANSWER)
        tags = [tag for tag in TAG.findall(before_words) if tag in calls_alone]
        return tags[-1] if has_words and tags else ""

    @functools.cached_property
    def _syntax(self) -> Syntax:
        before, _, after = self._after_reasoning(probe(content=ANSWER)).partition(ANSWER)
        one_call = self._after_reasoning(probe(tool_calls=PROBE_CALLS[:1]))
        two_calls = self._after_reasoning(probe(tool_calls=PROBE_CALLS[:2]))
        # The fixed text of an empty answer before the calls would be taken for their opening mark.
        one_call = without_empty_answer(one_call, before, after)
        two_calls = without_empty_answer(two_calls, before, after)
        return learn_syntax(one_call, two_calls, self._chat.reasoning.before_answer)

    def _after_reasoning(self, conversation: Conversation) -> str:
        """Return what the template writes for the last turn after its reasoning, or "" if it can't write it."""
        with suppress(GenexpError):
            turn = self._chat.last_turn(conversation)
            return self._split_reasoning(turn.written, self._chat.reasoning.is_open(turn.context))[1] or ""
        return ""

    def _without_special_tokens(self, text: str) -> str:
        return self._special_tokens.sub("", text)

    @functools.cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        return special_token_pattern(self._tokenizer)


def special_token_pattern(tokenizer: PreTrainedTokenizerBase, *left_out: str) -> re.Pattern[str]:
    """Return a pattern for any special token's text but those `left_out`. If there is none, it matches nothing."""
    specials = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special} - set(left_out)
    return re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)")
