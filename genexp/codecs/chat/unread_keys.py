"""Deciding what to do about the keys in a chat row that genexp itself doesn't read, such as a turn's `name`.

A key that the chat template reads is fine. Any other gets a warning, or an error if it bears on the target or the loss.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from genexp.codecs.chat.template import VALUE, Conversation, Template
from genexp.codecs.chat.turns import conversation_of
from genexp.core.errors import GenexpError
from genexp.data.chat_keys import UnreadKey
from genexp.data.example import Example

_WHY_REFUSED = {
    "target": "It seems to hold a part of the answer. Move that to `content` or `tool_calls`, or remove the key.",
    "loss": (
        "It seems to say where the loss falls. Loss is on an assistant's whole turns, and `weight: 0` leaves one out. "
        "Say it that way, or remove the key."
    ),
}


class KeyAccount:
    def __init__(self, template: Template | None) -> None:
        """`template` is None where saved answers are scored without a model."""
        self._template = template
        self._is_read: dict[Hashable, bool] = {}

    def settle(self, example: Example, has_loss: bool) -> list[str]:
        """Return a remark for each key that nothing reads. Raise if ignoring it would change the target or the loss."""
        remarks = []
        for key in example.unread_keys:
            if self._template_reads(key, example):
                continue
            # Without a model, only the last turn, which follows `example.messages`, is compared with anything.
            is_scored = self._template is not None or key.position == len(example.messages or ())
            if (key.changes == "target" and is_scored) or (key.changes == "loss" and has_loss):
                where = f"turn {key.turn}" if key.place == "turn" else f"a {key.place} of turn {key.turn}"
                raise GenexpError(
                    f"{example.origin}: {where} has the key `{key.name}`, which genexp can't follow. "
                    + _WHY_REFUSED[key.changes]
                )
            remarks.append(f"have the key `{key.name}` in a {key.place}, which is not used")
        return remarks

    def _template_reads(self, key: UnreadKey, example: Example) -> bool:
        """Whether the rendered text depends on the key. Only turns and tools reach the template with all their keys."""
        if self._template is None or key.place not in ("turn", "tool"):
            return False
        whole = conversation_of(example, *([example.answer] if example.answer else []))
        role = whole.messages[key.position]["role"] if key.place == "turn" else None
        case = (key.place, key.name, role, bool(example.tools), repr(example.template_args))
        if case not in self._is_read:
            # A template may show a key only while its turn is the last, so that is tried as well.
            conversations = [whole, whole.up_to(key.position + 1)] if key.place == "turn" else [whole]
            self._is_read[case] = any(
                self._template.try_render(_with_value(conversation, key, value))
                != self._template.try_render(conversation)
                for conversation in conversations
                for value in (None, VALUE)
            )
        return self._is_read[case]


def _with_value(conversation: Conversation, key: UnreadKey, value: str | None) -> Conversation:
    """Return the conversation with another value under the key, or without the key if `value` is None."""

    def changed(turn_or_tool: Mapping[str, Any]) -> dict[str, Any]:
        if value is None or key.name not in turn_or_tool:
            return {name: content for name, content in turn_or_tool.items() if name != key.name}
        return {**turn_or_tool, key.name: value}

    if key.place == "tool":
        tools = [changed(tool) | {"function": changed(tool["function"])} for tool in conversation.tools or ()]
        return replace(conversation, tools=tools)
    messages = list(conversation.messages)
    messages[key.position] = changed(messages[key.position])
    return conversation.having(*messages)
