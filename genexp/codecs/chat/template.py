"""Rendering a conversation in the dialect that one chat template reads."""

from __future__ import annotations

import datetime
import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from genexp.core.errors import GenexpError, describe
from genexp.data.chat_rows import first_question
from genexp.data.conversations import IMAGE_TAG, REASONING_KEYS, Message, split_reasoning

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Words that no template holds, and that no escaping alters.
QUESTION, ANSWER, REASONING, NAME, KEY, VALUE = (f"genexp{each}" for each in ("Q", "A", "R", "N", "K", "V"))
REPLY = {"role": "tool", "name": NAME, "tool_call_id": "probe0000", "content": "genexpT"}
TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")

_KEEP_NONE = "{% set messages = turns_as_given %}{{ '' }}"


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    origin: str = "the chat template"
    tools: Sequence[dict[str, Any]] | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    images: int = 0

    def having(self, *messages: Message) -> Conversation:
        return replace(self, messages=messages)

    def up_to(self, end: int) -> Conversation:
        kept = self.messages[:end]
        later = sum(each["content"].count(IMAGE_TAG) for each in self.messages[end:]) if self.images else 0
        return replace(self, messages=kept, images=self.images - later)


class Dialect(NamedTuple):
    parts: bool
    """Whether content is a list of parts."""
    arguments_as_text: bool = False
    no_content: str | None = ""
    """The content of a turn that only calls a tool."""
    has_reasoning_field: bool = False


def call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"id": "probe0000", "type": "function", "function": {"name": name, "arguments": arguments}}


def probe(*later: Message, **answer: Any) -> Conversation:
    """One question, and an answer with these fields."""
    turns = ({"role": "user", "content": QUESTION}, {"role": "assistant", "content": "", **answer}, *later)
    return Conversation(turns, arguments={"enable_thinking": True} if "reasoning_content" in answer else {})


class Template:
    def __init__(self, owner: Any, tokenizer: PreTrainedTokenizerBase, image_token: str, date: datetime.date) -> None:
        """`owner` holds the template: the tokenizer, or a vision model's processor."""
        self._owner, self._tokenizer, self._image_token, self.date = owner, tokenizer, image_token, date

    @functools.cached_property
    def source(self) -> str:
        given = self._owner.chat_template
        return "\n".join(given.values()) if isinstance(given, dict) else given or ""

    def render(self, conversation: Conversation, *, prompt: bool = False) -> str:
        if not self.source:
            raise GenexpError("the data asks for chat, and the model has no chat template. Set `model.chat_template`.")
        if any(message["role"] == "tool" for message in conversation.messages):
            conversation = self._with_bare_replies(conversation)
        try:
            return self._render(conversation, prompt, self.dialect)
        except Exception as error:
            raise GenexpError(
                f"{conversation.origin}: the chat template refused the conversation. {describe(error)}"
            ) from None

    def try_render(self, conversation: Conversation, *, prompt: bool = False) -> str:
        """Return the text, which is empty if the template can't render the conversation."""
        with suppress(GenexpError):
            return self.render(conversation, prompt=prompt)
        return ""

    def after_question(self, conversation: Conversation, *, prompt: bool = False) -> str:
        """What a probe's text has after its question. Empty if the template can't render it."""
        return self.try_render(conversation, prompt=prompt).rpartition(QUESTION)[2]

    def reads(self, name: str) -> bool:
        return bool(re.search(rf"\b{re.escape(name)}\b", self.source))

    @functools.cached_property
    def dialect(self) -> Dialect:
        def text(dialect: Dialect, **answer: Any) -> str:
            with suppress(Exception):
                return self._render(probe(**answer), False, dialect)
            return ""

        usual = self._owner is not self._tokenizer
        shown = (
            each for each in (usual, not usual) if re.search(f"{ANSWER}(?!'}})", text(Dialect(each), content=ANSWER))
        )
        parts = next(shown, usual)
        field = REASONING in text(Dialect(parts), content=ANSWER, reasoning_content=REASONING)
        options = [Dialect(parts, *each, field) for each in itertools.product((False, True), ("", None))]
        texts = {each: text(each, tool_calls=[call(NAME, {KEY: VALUE})]) for each in options}
        # A template that wants text would print an object as Python does.
        working = sorted(
            (each for each in options if VALUE in texts[each]), key=lambda each: f"{{'{KEY}" in texts[each]
        )
        return next(iter(working), options[0])

    @functools.cached_property
    def _reply_wrappers(self) -> list[tuple[str, str]]:
        """The pairs of tags that the template puts around a tool's reply, outermost first."""
        before, after = "", ""
        for conversation in (probe(REPLY, tool_calls=[call(NAME, {KEY: VALUE})]), probe(REPLY, content=VALUE)):
            with suppress(Exception):  # a template may refuse tools' replies, or calls
                text = self._render(conversation, False, self.dialect).rpartition(VALUE)[2]
                before, _, after = text.partition(REPLY["content"])
                break
        openings, closings = TAG.findall(before), TAG.findall(after)
        mirrored = [(tag, f"{tag[0]}/{tag[1:]}") for tag in openings if f"{tag[0]}/{tag[1:]}" in closings]
        nearest = list(zip(openings[-1:], closings[:1], strict=False))
        return mirrored + [pair for pair in nearest if pair[0] not in dict(mirrored)]

    def _with_bare_replies(self, conversation: Conversation) -> Conversation:
        """Data that was saved after rendering has the template's tags around its replies already."""
        messages = list(conversation.messages)
        for position, message in enumerate(messages):
            for opening, closing in self._reply_wrappers if message["role"] == "tool" else ():
                reply = messages[position]["content"].strip()
                if not reply.startswith(opening):
                    continue
                if not reply.endswith(closing):
                    raise GenexpError(
                        f"{conversation.origin}: a tool's reply starts with {opening}, which the chat template "
                        f"writes itself, and doesn't end with {closing}. Remove the tags from the reply."
                    )
                messages[position] = message | {"content": reply[len(opening) : -len(closing)].strip("\n")}
        return conversation.having(*messages)

    @functools.cached_property
    def _clock(self) -> str:
        """A macro that hides transformers' `strftime_now`. A template can be handed data, but no function."""
        if not self.reads("strftime_now"):
            return ""
        codes = ("%-d", "%-m", *(f"%{letter}" for letter in "aAbBdeFHIjmMpSuwyYzZ"))
        filters = "".join(f"|replace('{code}', '{self.date.strftime(code)}')" for code in codes)
        return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}{{ '' }}"

    def _render(self, conversation: Conversation, prompt: bool, dialect: Dialect) -> str:
        turns, lead = [_spelled(each, dialect) for each in conversation.messages], ""
        if conversation.images and not any(IMAGE_TAG in (turn["content"] or "") for turn in turns):
            if dialect.parts:
                first_question(turns)["content"] = IMAGE_TAG * conversation.images + first_question(turns)["content"]
            elif not any(self._image_token in (turn["content"] or "") for turn in turns):
                lead = self._image_token * conversation.images
        for turn in turns:
            if dialect.parts and turn["content"] is not None:
                turn["content"] = _parts(turn["content"], bool(conversation.images))
            elif conversation.images and turn["content"]:
                turn["content"] = turn["content"].replace(IMAGE_TAG, self._image_token)
        given = self._owner.chat_template
        if isinstance(given, dict):
            given = (conversation.tools and given.get("tool_use")) or given["default"]
        # transformers drops a content of None, which is how DeepSeek-R1's template knows a call.
        as_given = {"turns_as_given": turns} if dialect.no_content is None else {}
        return lead + self._tokenizer.apply_chat_template(
            turns,
            tools=list(conversation.tools) if conversation.tools else None,
            chat_template=self._clock + _KEEP_NONE * bool(as_given) + given,
            tokenize=False,
            add_generation_prompt=prompt,
            **as_given,
            **conversation.arguments,
        )


def _spelled(message: Message, dialect: Dialect) -> Message:
    turn = {key: value for key, value in message.items() if key != "weight"}
    if turn["role"] == "assistant" and dialect.has_reasoning_field and "reasoning_content" not in turn:
        reasoning, turn["content"] = split_reasoning(turn["content"])
        if reasoning and reasoning.strip():
            turn["reasoning_content"] = reasoning.strip("\n")
    if "reasoning_content" in turn:
        turn |= dict.fromkeys(REASONING_KEYS, turn["reasoning_content"])
    if "tool_calls" in turn:
        turn["content"] = turn["content"] or dialect.no_content
        if dialect.arguments_as_text:
            turn["tool_calls"] = [_with_arguments_as_text(each) for each in turn["tool_calls"]]
    return turn


def _with_arguments_as_text(tool_call: dict[str, Any]) -> dict[str, Any]:
    function = tool_call["function"]
    return tool_call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def _parts(content: str, with_images: bool) -> list[dict[str, str]]:
    pieces = re.split(f"({IMAGE_TAG})", content) if with_images else [content]
    parts = [
        {"type": "image"} if with_images and each == IMAGE_TAG else {"type": "text", "text": each} for each in pieces
    ]
    return [part for part in parts if part.get("text") != ""] or parts
