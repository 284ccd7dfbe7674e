"""Rendering a conversation with one chat template, and the probes that show how that template behaves.

Templates disagree on the form of a message. For example, one wants `"content": "Hi"` and another wants
`"content": [{"type": "text", "text": "Hi"}]`. `Template` finds the form that its template reads, and converts to it.
"""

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

# The placeholder words of a probe. No template holds them, and no escaping alters them.
QUESTION = "genexpQ"
ANSWER = "genexpA"
REASONING = "genexpR"
NAME = "genexpN"  # a tool's name
KEY = "genexpK"  # the name of a call's argument
VALUE = "genexpV"  # that argument's value
REPLY = {"role": "tool", "name": NAME, "tool_call_id": "probe0000", "content": "genexpT"}
TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")  # such as <|im_end|>, </think> or [TOOL_CALLS]

# transformers drops a content of None, which is how DeepSeek-R1's template knows a call. Put before a template, this
# makes it read an untouched copy of the messages.
_KEEP_NONE = "{% set messages = turns_as_given %}{{ '' }}"


@dataclass(frozen=True)
class Conversation:
    """All that a chat template is given. `arguments` are the `template_args`, and `images` is a count."""

    messages: tuple[Message, ...]
    origin: str = "the chat template"
    tools: Sequence[dict[str, Any]] | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    images: int = 0

    def having(self, *messages: Message) -> Conversation:
        """Return a copy with these messages in place of its own."""
        return replace(self, messages=messages)

    def up_to(self, end: int) -> Conversation:
        """Return a copy with only `messages[:end]` and their images."""
        images = self.images
        if images:
            images -= sum(message["content"].count(IMAGE_TAG) for message in self.messages[end:])
        return replace(self, messages=self.messages[:end], images=images)


class Dialect(NamedTuple):
    """The form in which one template wants its messages."""

    parts: bool
    """Whether content is a list of parts."""
    arguments_as_text: bool = False
    """Whether a call's arguments are a JSON string, and not a dict."""
    no_content: str | None = ""
    """The content of a turn that only calls a tool."""
    has_reasoning_field: bool = False
    """Whether the template shows a turn's `reasoning_content`."""


def call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a tool call in OpenAI's form, for a probe."""
    return {"id": "probe0000", "type": "function", "function": {"name": name, "arguments": arguments}}


def probe(*later: Message, **answer: Any) -> Conversation:
    """Return a conversation of QUESTION, an assistant's turn with the fields in `answer`, and the `later` turns."""
    turns = ({"role": "user", "content": QUESTION}, {"role": "assistant", "content": "", **answer}, *later)
    return Conversation(turns, arguments={"enable_thinking": True} if "reasoning_content" in answer else {})


class Template:
    def __init__(self, owner: Any, tokenizer: PreTrainedTokenizerBase, image_token: str, date: datetime.date) -> None:
        """`owner` holds the template: the tokenizer, or a vision model's processor."""
        self._owner = owner
        self._tokenizer = tokenizer
        self._image_token = image_token
        self.date = date

    @functools.cached_property
    def source(self) -> str:
        """The Jinja source. If the model has several named templates, it is all of them joined."""
        template = self._owner.chat_template
        if isinstance(template, dict):
            return "\n".join(template.values())
        return template or ""

    def render(self, conversation: Conversation, *, prompt: bool = False) -> str:
        """Return the conversation's text. With `prompt`, it ends with the generation prompt."""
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
        r"""Return a probe's text after its question, or "" if the template can't render it.

        With ChatML, an answered probe gives `<|im_end|>\n<|im_start|>assistant\ngenexpA<|im_end|>\n`.
        """
        return self.try_render(conversation, prompt=prompt).rpartition(QUESTION)[2]

    def reads(self, name: str) -> bool:
        """Whether the template's source mentions this variable or function."""
        return bool(re.search(rf"\b{re.escape(name)}\b", self.source))

    @functools.cached_property
    def dialect(self) -> Dialect:
        """The first form of messages in which the template renders a probe's answer and call properly."""
        parts = self._wants_parts()
        with_reasoning = self._try_probe(Dialect(parts), content=ANSWER, reasoning_content=REASONING)
        candidates = [
            Dialect(parts, arguments_as_text, no_content, has_reasoning_field=REASONING in with_reasoning)
            for arguments_as_text, no_content in itertools.product((False, True), ("", None))
        ]
        texts = {dialect: self._try_probe(dialect, tool_calls=[call(NAME, {KEY: VALUE})]) for dialect in candidates}
        working = [dialect for dialect in candidates if VALUE in texts[dialect]]
        # A template that wants the arguments as text prints a dict as Python does: {'genexpK': 'genexpV'}.
        proper = [dialect for dialect in working if "{'" + KEY not in texts[dialect]]
        return (proper or working or candidates)[0]

    def _wants_parts(self) -> bool:
        is_processor = self._owner is not self._tokenizer  # A processor's template usually wants parts.
        for parts in (is_processor, not is_processor):
            # A template that wants a string prints a list of parts as Python does: [{..., 'text': 'genexpA'}].
            if re.search(ANSWER + "(?!'})", self._try_probe(Dialect(parts), content=ANSWER)):
                return parts
        return is_processor

    def _try_probe(self, dialect: Dialect, **answer: Any) -> str:
        with suppress(Exception):
            return self._render(probe(**answer), False, dialect)
        return ""

    @functools.cached_property
    def _reply_wrappers(self) -> list[tuple[str, str]]:
        """The pairs of tags that the template puts around a tool's reply, outermost first.

        For Qwen3 it is `[("<tool_response>", "</tool_response>")]`.
        """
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
        """Remove the template's own tags from tools' replies. Data that was saved after rendering has them already."""
        messages = [
            self._bare_reply(message, conversation.origin) if message["role"] == "tool" else message
            for message in conversation.messages
        ]
        return conversation.having(*messages)

    def _bare_reply(self, message: Message, origin: str) -> Message:
        for opening, closing in self._reply_wrappers:
            reply = message["content"].strip()
            if not reply.startswith(opening):
                continue
            if not reply.endswith(closing):
                raise GenexpError(
                    f"{origin}: a tool's reply starts with {opening}, which the chat template "
                    f"writes itself, and doesn't end with {closing}. Remove the tags from the reply."
                )
            message = message | {"content": reply[len(opening) : -len(closing)].strip("\n")}
        return message

    @functools.cached_property
    def _fixed_date_macro(self) -> str:
        """A Jinja macro that replaces transformers' `strftime_now`, so that "today" is always `self.date`.

        It has to be a macro, because a template can be handed data but no function.
        """
        if not self.reads("strftime_now"):
            return ""
        codes = ("%-d", "%-m", *(f"%{letter}" for letter in "aAbBdeFHIjmMpSuwyYzZ"))
        filters = "".join(f"|replace('{code}', '{self.date.strftime(code)}')" for code in codes)
        return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}{{ '' }}"

    def _render(self, conversation: Conversation, prompt: bool, dialect: Dialect) -> str:
        turns = [_in_dialect(message, dialect) for message in conversation.messages]
        leading_images = ""
        # Where no turn says where the images go, they go first.
        if conversation.images and not _any_turn_holds(turns, IMAGE_TAG):
            if dialect.parts:
                question = first_question(turns)
                question["content"] = IMAGE_TAG * conversation.images + question["content"]
            elif not _any_turn_holds(turns, self._image_token):
                leading_images = self._image_token * conversation.images
        for turn in turns:
            if dialect.parts and turn["content"] is not None:
                turn["content"] = _parts(turn["content"], bool(conversation.images))
            elif conversation.images and turn["content"]:
                turn["content"] = turn["content"].replace(IMAGE_TAG, self._image_token)

        source = self._owner.chat_template
        if isinstance(source, dict):
            source = source["tool_use"] if conversation.tools and source.get("tool_use") else source["default"]
        variables = {}
        if dialect.no_content is None:
            source = _KEEP_NONE + source
            variables["turns_as_given"] = turns
        return leading_images + self._tokenizer.apply_chat_template(
            turns,
            tools=list(conversation.tools) if conversation.tools else None,
            chat_template=self._fixed_date_macro + source,
            tokenize=False,
            add_generation_prompt=prompt,
            **variables,
            **conversation.arguments,
        )


def _any_turn_holds(turns: list[Message], text: str) -> bool:
    return any(text in (turn["content"] or "") for turn in turns)


def _in_dialect(message: Message, dialect: Dialect) -> Message:
    """Return a copy of the message with its reasoning and its calls in the form that the template reads."""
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
            turn["tool_calls"] = [_with_arguments_as_text(tool_call) for tool_call in turn["tool_calls"]]
    return turn


def _with_arguments_as_text(tool_call: dict[str, Any]) -> dict[str, Any]:
    function = tool_call["function"]
    return tool_call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def _parts(content: str, with_images: bool) -> list[dict[str, str]]:
    """Return the content as a list of text and image parts. An empty content is one empty text part."""
    if not with_images or not content:
        return [{"type": "text", "text": content}]
    parts = []
    for piece in re.split(f"({IMAGE_TAG})", content):
        if piece == IMAGE_TAG:
            parts.append({"type": "image"})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts
