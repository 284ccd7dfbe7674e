r"""Splitting an assistant's turn into the prompt that the model gets when served, and all that it then writes.

With ChatML, the prompt ends in `<|im_start|>assistant\n`, and the model writes `Paris<|im_end|>`.

The split is made anew for every turn, because a template may rewrite earlier turns once the conversation has grown.
"""

from __future__ import annotations

import datetime
import functools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from genexp.codecs.chat.marks import Endings, Reasoning, find_endings, find_reasoning
from genexp.codecs.chat.template import ANSWER, QUESTION, Conversation, Template
from genexp.core.errors import GenexpError
from genexp.data.conversations import IMAGE_TAG, Message, reasoning_of, split_reasoning
from genexp.data.example import Example

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DROPS_REASONING = "have reasoning, which the chat template drops"
DROPS_TOOLS = "have tools, which the chat template doesn't show to the model"
REASONING_IS_OFF = (
    "have reasoning, which the chat template's generation prompt turns off. They are trained as written. "
    "To reason when generating too, set `template_args`, such as {enable_thinking: true}"
)
_MAX_CACHED_SHAPES = 10_000


class Turn(NamedTuple):
    context: str
    """The text that the model is given."""
    written: str
    """The text that the model writes, including the token that it stops with."""
    notes: tuple[str, ...] = ()
    """Warnings about the row, each of which completes the sentence "3 rows ..."."""


def conversation_of(example: Example, *answer: Message) -> Conversation:
    messages = (*(example.messages or ()), *answer)
    return Conversation(messages, example.origin, example.tools, example.template_args, len(example.images))


class ChatTemplate:
    """A model's chat template, with what probes have shown of its reasoning marks and its ends of turns."""

    def __init__(
        self, owner: Any, tokenizer: PreTrainedTokenizerBase, image_token: str = "", date: datetime.date | None = None
    ) -> None:
        self.template = Template(owner, tokenizer, image_token, date or datetime.date.today())
        self._tokenizer = tokenizer
        self._checked: dict[Hashable, tuple[str, ...]] = {}

    @functools.cached_property
    def reasoning(self) -> Reasoning:
        return find_reasoning(self.template)

    @functools.cached_property
    def endings(self) -> Endings:
        return find_endings(self.template, self.reasoning, list(self._tokenizer.get_added_vocab()))

    @property
    def end_of_turn(self) -> str:
        return self.endings.of_turn

    def served(self, conversation: Conversation) -> Turn:
        """Return the prompt for the next turn, as a `Turn` in which nothing is written yet."""
        return Turn(self.template.render(conversation, prompt=True), "", self._check(conversation, prompt=True))

    def last_turn(self, conversation: Conversation) -> Turn:
        """Return the conversation's last turn, which is the assistant's, split into context and written text."""
        prompt, _, notes = self.served(conversation.up_to(-1))
        self._check(conversation, prompt=False)
        finished = self.template.render(conversation)
        prefill = self.reasoning.prefill(prompt)
        header = prompt.removesuffix(prefill)
        body = finished[len(header) :] if finished.startswith(header) else self._body_after_rewrite(conversation)
        turn = self._with_reasoning(header, prefill, body, conversation.messages[-1])
        return Turn(turn.context, self._up_to_its_end(turn.written), notes + turn.notes)

    def prompt(self, messages: Sequence[Message], with_image: bool, origin: str) -> str:
        """Return the prompt for the next turn. Only plugins call this."""
        return self.served(Conversation(tuple(messages), origin, images=with_image)).context

    def answer(self, messages: Sequence[Message], answer: str, with_image: bool, origin: str) -> str:
        """What follows the prompt when the assistant gives `answer`, through its end-of-turn token."""
        turns = (*messages, {"role": "assistant", "content": answer})
        return self.last_turn(Conversation(turns, origin, images=with_image)).written

    def earlier_answers(self, messages: Sequence[Message], with_image: bool, origin: str) -> list[tuple[int, int]]:
        """Return the spans of the assistant's unchanged turns in `prompt(messages)`. Only plugins call this."""
        conversation = Conversation(tuple(messages), origin, images=with_image)
        prompt = self.served(conversation).context
        spans = []
        for position in trained_turns(messages):
            if span := self.span_in(prompt, self.last_turn(conversation.up_to(position + 1))):
                spans.append(span)
        return spans

    def span_in(self, text: str, turn: Turn) -> tuple[int, int] | None:
        """Return where `turn.written` starts and ends in a later text, or None if the turn or its context differs.

        Where the model stops by opening the next turn, as with GLM's `<|user|>`, the span includes that token.
        """
        if not text.startswith(turn.context + turn.written):
            return None
        end = len(turn.context) + len(turn.written)
        opener = next((token for token in self.endings.of_next_turn if text.startswith(token, end)), "")
        return len(turn.context), end + len(opener)

    def _body_after_rewrite(self, conversation: Conversation) -> str:
        """Return the last turn's text, for a template that changes the earlier turns when this one is added.

        The prompt is then no prefix of the finished text. A placeholder at the end of the previous turn gives the two
        texts a common point, and they are compared from there.
        """
        *earlier, previous, last = conversation.messages
        marked = conversation.having(*earlier, previous | {"content": previous["content"] + QUESTION}, last)
        prompt = self.template.render(marked.up_to(-1), prompt=True).rpartition(QUESTION)[2]
        finished = self.template.render(marked).rpartition(QUESTION)[2]
        header = prompt.removesuffix(self.reasoning.prefill(prompt))
        if finished.startswith(header):
            return finished[len(header) :]
        if finished.startswith(header.rstrip()):
            return finished[len(header.rstrip()) :].lstrip()
        if "tool_calls" in last or "reasoning_content" in last:
            raise GenexpError(
                f"{conversation.origin}: the chat template opens turn {len(conversation.messages)} otherwise than it "
                "prompts for it, so what the assistant writes there is unknown"
            )
        return str(last["content"])

    def _with_reasoning(self, header: str, prefill: str, body: str, message: Message) -> Turn:
        """Join the rendered turn to the prompt, which may have opened or closed the reasoning already.

        The prompt is `header + prefill`. The prefill is its closing reasoning marks, if it has any: `<think>` makes
        the model reason, and `<think></think>` stops it. `body` is what follows the header in the finished text.
        """
        marks = self.reasoning
        prompt = header + prefill
        is_open = marks.is_open(prefill)
        reasoning = reasoning_of(message).strip()
        _, answer = split_reasoning(message["content"])
        # The answer may repeat the reasoning's words, so finding them once in the body proves nothing.
        is_rendered = bool(reasoning) and body.count(reasoning) > answer.count(reasoning)
        is_dropped = bool(reasoning) and not is_rendered

        # Usually the finished text simply continues the prompt.
        if body.startswith(prefill) and not is_dropped and (not is_open or marks.close in body):
            return Turn(prompt, body[len(prefill) :])
        if is_rendered and not is_open:
            return Turn(header, body, (REASONING_IS_OFF,))
        if is_rendered:
            written = body.lstrip().removeprefix(marks.open)
            return Turn(prompt, written.lstrip() if prefill[-1].isspace() else written)

        # From here on, the body has no reasoning. It may have an empty block, which is taken off.
        block, after_block = marks.split(body)
        if after_block is None or (block or "").strip():
            after_block = body
        if not is_open and (prefill or not marks.known):
            notes = (DROPS_REASONING,) if is_dropped else ()
            return Turn(prompt, after_block if prefill else body, notes)
        # The template takes reasoning out of past turns, but the model writes it, so it is put back.
        return Turn(prompt, self._reasoning_block(message, prefill, body_has_block=block is not None) + after_block)

    def _reasoning_block(self, message: Message, prefill: str, body_has_block: bool) -> str:
        """Return the message's reasoning as the model writes it after `prefill`, through the closing mark."""
        marks = self.reasoning
        is_open = marks.is_open(prefill)
        opening = "" if is_open else marks.open
        reasoning = reasoning_of(message)
        if "reasoning_content" not in message and reasoning.strip():
            # Reasoning that stands in the content keeps its own white space.
            if prefill[-1:].isspace():
                reasoning = reasoning.lstrip("\n")
            return opening + reasoning + marks.close

        # The marks get lines of their own, unless the prompt ends in an opening mark with no line break.
        newline = "\n" if not is_open or prefill[-1].isspace() else ""
        if not is_open:
            opening += newline
        if body_has_block and not reasoning:
            return opening + marks.close
        return opening + reasoning.strip() + newline + marks.close + 2 * newline

    def _up_to_its_end(self, written: str) -> str:
        """Cut the text after its last end-of-turn token, or add that token if it has none."""
        ends = [written.rindex(token) + len(token) for token in self.endings.written if token in written]
        return written[: max(ends)] if ends else written + self.end_of_turn

    def _check(self, conversation: Conversation, prompt: bool) -> tuple[str, ...]:
        """Return the notes of `_what_is_dropped`, which runs only once for all conversations of one shape."""
        shape = (prompt, bool(conversation.tools), *conversation.arguments, *map(_shape, conversation.messages))
        if shape not in self._checked:
            if len(self._checked) == _MAX_CACHED_SHAPES:
                self._checked.clear()
            self._checked[shape] = self._what_is_dropped(conversation, prompt)
        return self._checked[shape]

    def _what_is_dropped(self, conversation: Conversation, prompt: bool) -> tuple[str, ...]:
        """Raise if the template drops a turn, a call or a `template_args` key. Return a note if it drops the tools.

        Every text and call is replaced by a placeholder of its own, which must then appear in the rendered text.
        """
        for name in conversation.arguments:
            if not self.template.reads(name):
                raise GenexpError(
                    f"{conversation.origin}: `template_args` has {name!r}, which the chat template never reads"
                )
        marked = [_marked(message, number) for number, message in enumerate(conversation.messages)]
        text = self.template.render(conversation.having(*marked), prompt=prompt)
        # In a finished conversation only the last turn is checked. The others were checked in its prompt.
        first_checked = 0 if prompt else len(marked) - 1
        for number, message in enumerate(marked[first_checked:], first_checked):
            where = f"{conversation.origin}: the chat template drops"
            calls_shown = [tool_call["function"]["name"] in text for tool_call in message.get("tool_calls", ())]
            if not all(calls_shown):
                which = "all but some of the parallel tool calls" if any(calls_shown) else "the tool calls"
                raise GenexpError(f"{where} {which} of turn {number + 1}. Set a `model.chat_template` that has them.")
            # Words before a call may be a kind of reasoning, which a template need not keep in the past.
            if message["content"] and _mark(number) not in text and not (calls_shown and prompt):
                raise GenexpError(f"{where} the text of turn {number + 1}, whose role is {message['role']!r}")
        tools_shown = not conversation.tools or conversation.tools[0]["function"]["name"] in text
        return () if tools_shown else (DROPS_TOOLS,)


def trained_turns(messages: Sequence[Message]) -> list[int]:
    """Return the positions of the assistant's turns that carry loss.

    A greeting that opens a conversation answers nothing, and is only context.
    """
    return [
        position
        for position, message in enumerate(messages)
        if position > 0 and message["role"] == "assistant" and message.get("weight", 1)
    ]


def _shape(message: Message) -> Hashable:
    """Return the facts about a message that can decide whether a template drops it."""
    return message["role"], bool(message["content"]), len(message.get("tool_calls", ())), *message.keys()


def _mark(number: int, kind: str = "") -> str:
    """Return a placeholder for turn `number`. The final x keeps that of turn 1 from matching that of turn 10."""
    return f"{ANSWER}{kind}{number}x"


def _marked(message: Message, number: int) -> Message:
    """Return the message with placeholders for its text and for the names of the tools that it calls."""
    marked = dict(message)
    if message["content"]:
        marked["content"] = IMAGE_TAG * message["content"].count(IMAGE_TAG) + _mark(number)
    if message.get("tool_calls"):
        marked["tool_calls"] = []
        for position, tool_call in enumerate(message["tool_calls"]):
            function = {"name": _mark(number, f"{position}c"), "arguments": tool_call["function"]["arguments"]}
            marked["tool_calls"].append(tool_call | {"function": function})
    return marked
