"""Each assistant turn as it would be when served: the prompt that the model gets, and all that it then writes.

Nothing here assumes that a template renders a conversation's start alike once the conversation has grown.
"""

from __future__ import annotations

import datetime
import functools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from genexp.codecs.chat.marks import Endings, Reasoning, find_endings, find_reasoning
from genexp.codecs.chat.template import ANSWER, QUESTION, Conversation, Template, call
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
_MOST_SHAPES = 10_000


class Turn(NamedTuple):
    context: str
    written: str
    notes: tuple[str, ...] = ()


def conversation_of(example: Example, *answer: Message) -> Conversation:
    messages = (*(example.messages or ()), *answer)
    return Conversation(messages, example.origin, example.tools, example.template_args, len(example.images))


class ChatTemplate:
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
        """The prompt for the next turn."""
        return Turn(self.template.render(conversation, prompt=True), "", self._check(conversation, prompt=True))

    def last_turn(self, conversation: Conversation) -> Turn:
        """The conversation ends with the assistant's turn. What it writes goes up to the token that it stops with."""
        prompt, _, notes = self.served(conversation.up_to(-1))
        self._check(conversation, prompt=False)
        finished, prefill = self.template.render(conversation), self.reasoning.prefill(prompt)
        header = prompt.removesuffix(prefill)
        body = finished[len(header) :] if finished.startswith(header) else self._rendered_alone(conversation)
        turn = self._with_reasoning(header, prefill, body, conversation.messages[-1])
        return Turn(turn.context, self._up_to_its_end(turn.written), notes + turn.notes)

    def prompt(self, messages: Sequence[Message], with_image: bool, origin: str) -> str:
        return self.served(Conversation(tuple(messages), origin, images=with_image)).context

    def answer(self, messages: Sequence[Message], answer: str, with_image: bool, origin: str) -> str:
        """What follows the prompt when the assistant gives `answer`, through its end-of-turn token."""
        turns = (*messages, {"role": "assistant", "content": answer})
        return self.last_turn(Conversation(turns, origin, images=with_image)).written

    def earlier_answers(self, messages: Sequence[Message], with_image: bool, origin: str) -> list[tuple[int, int]]:
        """Where the assistant's turns lie in `prompt(messages)`, if the template has left them as they were written."""
        conversation = Conversation(tuple(messages), origin, images=with_image)
        prompt = self.served(conversation).context
        spans = (self.span_in(prompt, self.last_turn(conversation.up_to(at + 1))) for at in trained_turns(messages))
        return list(filter(None, spans))

    def span_in(self, text: str, turn: Turn) -> tuple[int, int] | None:
        """Where a later text holds the turn, in the very context that it had."""
        if not text.startswith(turn.context + turn.written):
            return None
        end = len(turn.context) + len(turn.written)
        opener = next((each for each in self.endings.of_next_turn if text.startswith(each, end)), "")
        return len(turn.context), end + len(opener)

    def _rendered_alone(self, conversation: Conversation) -> str:
        """The last turn's text where what comes before it was rewritten. A mark in the turn before shows the way."""
        *earlier, before, last = conversation.messages
        marked = conversation.having(*earlier, before | {"content": before["content"] + QUESTION}, last)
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
        """Join the rendered turn to the prompt, which may have opened or closed the reasoning already."""
        marks, wanted = self.reasoning, reasoning_of(message)
        said = split_reasoning(message["content"])[1]
        kept = body.count(wanted.strip()) > said.count(wanted.strip()) if wanted.strip() else False
        lost = (DROPS_REASONING,) if wanted.strip() and not kept else ()
        is_open = marks.is_open(prefill)
        if body.startswith(prefill) and not lost and (not is_open or marks.close in body):
            return Turn(header + prefill, body[len(prefill) :])
        if kept and not is_open:
            return Turn(header, body, (REASONING_IS_OFF,))
        if kept:
            written = body.lstrip().removeprefix(marks.open)
            return Turn(header + prefill, written.lstrip() if prefill[-1].isspace() else written)

        empty, rest = marks.split(body)
        rest = body if rest is None or (empty or "").strip() else rest
        if not is_open and (prefill or not marks.known):
            return Turn(header + prefill, rest if prefill else body, lost)
        # The template takes reasoning out of past turns, but the model writes it.
        if "reasoning_content" in message or not wanted.strip():
            gap = "\n" if not is_open or prefill[-1].isspace() else ""
            block = wanted.strip() + gap + marks.close + 2 * gap if empty is None or wanted else marks.close
            block = block if is_open else gap + block
        else:
            block = (wanted.lstrip("\n") if prefill[-1:].isspace() else wanted) + marks.close
        return Turn(header + prefill, ("" if is_open else marks.open) + block + rest)

    def _up_to_its_end(self, written: str) -> str:
        ends = [written.rindex(each) + len(each) for each in self.endings.written if each in written]
        return written[: max(ends)] if ends else written + self.end_of_turn

    def _check(self, conversation: Conversation, prompt: bool) -> tuple[str, ...]:
        """Raise if the template drops a turn or a call. Conversations of one shape are checked once."""
        shape = (prompt, bool(conversation.tools), *conversation.arguments, *map(_shape, conversation.messages))
        if shape not in self._checked:
            if len(self._checked) == _MOST_SHAPES:
                self._checked.clear()
            self._checked[shape] = self._what_is_dropped(conversation, prompt)
        return self._checked[shape]

    def _what_is_dropped(self, conversation: Conversation, prompt: bool) -> tuple[str, ...]:
        for name in conversation.arguments:
            if not self.template.reads(name):
                raise GenexpError(
                    f"{conversation.origin}: `template_args` has {name!r}, which the chat template never reads"
                )
        marked = [_marked(message, number) for number, message in enumerate(conversation.messages)]
        text = self.template.render(conversation.having(*marked), prompt=prompt)
        for number, message in list(enumerate(marked))[0 if prompt else -1 :]:
            where = f"{conversation.origin}: the chat template drops"
            calls = [each["function"]["name"] in text for each in message.get("tool_calls", ())]
            if not all(calls):
                which = "all but some of the parallel tool calls" if any(calls) else "the tool calls"
                raise GenexpError(f"{where} {which} of turn {number + 1}. Set a `model.chat_template` that has them.")
            # Words before a call may be a kind of reasoning, which a template need not keep in the past.
            if message["content"] and _mark(number) not in text and not (calls and prompt):
                raise GenexpError(f"{where} the text of turn {number + 1}, whose role is {message['role']!r}")
        shown = not conversation.tools or conversation.tools[0]["function"]["name"] in text
        return () if shown else (DROPS_TOOLS,)


def trained_turns(messages: Sequence[Message]) -> list[int]:
    """A greeting that opens a conversation answers nothing, and is only context."""
    return [at for at, each in enumerate(messages) if at and each["role"] == "assistant" and each.get("weight", 1)]


def _shape(message: Message) -> Hashable:
    return message["role"], bool(message["content"]), len(message.get("tool_calls", ())), *message


def _mark(number: int, kind: str = "") -> str:
    return f"{ANSWER}{kind}{number}x"


def _marked(message: Message, number: int) -> Message:
    marked = message | {
        "content": message["content"] and IMAGE_TAG * message["content"].count(IMAGE_TAG) + _mark(number)
    }
    if calls := message.get("tool_calls"):
        marked["tool_calls"] = [
            each | {"function": call(_mark(number, f"{at}c"), each["function"]["arguments"])["function"]}
            for at, each in enumerate(calls)
        ]
    return marked
