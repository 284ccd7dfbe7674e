"""Reading a conversation, however it was saved, into one form.

A message has a `role` and its text as `content`. An assistant's may have `reasoning_content`, `tool_calls` with their
arguments as objects, and a `weight`. IMAGE_TAG marks the place of each image. A turn's other keys go to the template
unchanged. Every key that is not read here is listed as unread: see chat_keys.py.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from genexp.core.errors import GenexpError
from genexp.data.chat_keys import LOSS_FLAGS, Keys, UnreadKey, words_of
from genexp.data.row import is_blank
from genexp.data.tools import listed, listed_calls, names_of_calls_in, read_call

Message = dict[str, Any]
IMAGE_TAG = "<image>"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = (
    {role: role for role in ("system", "user", "assistant", "tool")}
    | dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call", "tool_call"), "assistant")
    | dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool")
    | {"human": "user"}
)
_CALLING_ROLES = ("function_call", "tool_call")
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_CALL_PARTS = ("tool_use", "tool_call", "function_call")
_REPLY_PARTS = ("tool_result", "function_call_output")
_CALL_WORDS = {"tool", "function", "api", "call", "calls", "use", "uses"}
_INLINE_REASONING = re.compile(r"(?:\s*<think>)?(.*?)</think>(.*)", re.DOTALL)
_SHAPE = "`messages` must be a list of objects, each with a `role` and a `content`"


class Conversation(NamedTuple):
    """A conversation in genexp's one form."""

    messages: list[Message]
    image_parts: list[Any]
    """What each image part names or holds. None where it leaves that to a column."""
    unread_keys: list[UnreadKey]


@dataclass
class _Turn:
    """A turn while it is being read."""

    role: str
    number: int
    has_loss: bool
    text: str = ""
    reasonings: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    images: list[Any] = field(default_factory=list)
    passed_on: Message = field(default_factory=dict)
    """The turn's own keys, in their order, to pass on to the template."""
    unread: list[UnreadKey] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.text.strip() or self.reasonings or self.calls)

    def message(self) -> Message:
        """Return the finished turn, as a chat template gets it."""
        message = self.passed_on | {"role": self.role}
        if self.calls:
            message["tool_calls"] = self.calls
        message["content"] = self.text
        if self.reasonings:
            inline, answer_text = split_reasoning(self.text)
            if inline is not None and self.text.lstrip().startswith("<think>"):
                # Move the inline reasoning out of the text, or it would be trained on twice.
                message["content"] = answer_text
                if inline.strip() not in ("", *map(str.strip, self.reasonings)):
                    self.reasonings.append(inline.strip())
            message["reasoning_content"] = "\n\n".join(dict.fromkeys(self.reasonings))
        if self.role == "assistant" and not self.has_loss and message.get("weight", 1):
            message["weight"] = 0
        return message


def read_conversation(value: Any, origin: str, is_prompt: bool = False) -> Conversation:
    """Read a list of turns, or its JSON text.

    With `is_prompt`, an assistant's turn carries loss only if it has a flag that says so.
    """
    turns: list[_Turn] = []
    number = 0
    try:
        for number, raw_turn in enumerate(json.loads(value) if isinstance(value, str) else value, 1):
            for turn in _read_turn(raw_turn, number, is_prompt):
                if turns and _continues_with_calls(turns[-1], turn):
                    _join(turns[-1], turn)
                else:
                    turns.append(turn)
    except GenexpError as error:
        raise GenexpError(f"{origin}: in turn {number}, {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise GenexpError(f"{origin}: {_SHAPE}") from None
    if not turns:
        raise GenexpError(f"{origin}: {_SHAPE}")
    _match_replies_to_calls(turns)
    conversation = Conversation([], [], [])
    for position, turn in enumerate(turns):
        conversation.messages.append(turn.message())
        conversation.image_parts.extend(turn.images)
        conversation.unread_keys.extend(key._replace(position=position) for key in turn.unread)
    return conversation


def split_reasoning(content: str) -> tuple[str | None, str]:
    """Return (reasoning, answer). The reasoning is the text between think tags, or None if there are none."""
    match = _INLINE_REASONING.fullmatch(content) if "</think>" in content else None
    return (match[1], match[2].lstrip("\n")) if match else (None, content)


def reasoning_of(message: Message) -> str:
    return str(message.get("reasoning_content") or split_reasoning(message["content"])[0] or "")


def without_padding(value: Any) -> Any:
    """Return the value without its null keys. A columnar file pads every object with the keys of the others."""
    if isinstance(value, Mapping):
        return {key: without_padding(item) for key, item in value.items() if item is not None}
    return [without_padding(item) for item in value] if isinstance(value, list) else value


def _read_turn(raw_turn: Mapping[str, Any], number: int, is_prompt: bool) -> list[_Turn]:
    """Return the turn. It becomes several where its content holds tools' replies, which are turns of their own."""
    raw_turn = _with_role_and_content(raw_turn)
    keys = Keys(raw_turn)
    spelled_role = keys.take("role")
    role = spelled_role.strip().lower()
    if raw_turn.get("type") == "message":
        keys.take("type")
    turn = _Turn(_ROLES.get(role, spelled_role), number, has_loss=False)
    turn.has_loss = _has_loss(keys, turn.role, is_prompt)

    content = keys.take("content")
    calls = keys.take("tool_calls", "function_call")
    if role in _CALLING_ROLES and not calls:
        # In these roles the content is the call itself, perhaps after some reasoning.
        reasoning, calls = split_reasoning(content) if isinstance(content, str) else (None, content)
        if reasoning and reasoning.strip():
            turn.reasonings.append(reasoning)
        content = raw_turn["content"] = None
    if not is_blank(calls):
        for call in listed_calls(calls):
            _add_call(turn, call)
    for name in REASONING_KEYS:
        reasoning = keys.take(name)
        if not is_blank(reasoning):
            turn.reasonings.append(str(reasoning))
    if content is None and turn.is_empty and not (turn.role == "assistant" and keys.unread("turn")):
        raise GenexpError(f"there is no `content`, only {list(raw_turn)}. {_SHAPE}")
    turns = _add_content(turn, "" if content is None else content)

    # Calls and reasoning reach the template under genexp's own key names. The other keys are passed on unchanged.
    rewritten = {"tool_calls", *REASONING_KEYS}
    if "function_call" not in keys.left:
        rewritten.add("function_call")
    passed_on = {name: value for name, value in raw_turn.items() if name not in rewritten and value is not None}
    for piece in turns:
        if piece.role == turn.role:
            piece.passed_on |= passed_on
    for key in keys.unread("turn", number, _keys_with_an_answer(turns[-1], keys)):
        # Other turns carry no loss, so only a flag that asks for some matters. OpenAI's `weight` means nothing there.
        is_harmless = turn.role != "assistant" and (key.name == "weight" or key.name not in LOSS_FLAGS)
        turns[-1].unread.append(key._replace(changes=None) if is_harmless else key)
    return turns


def _with_role_and_content(raw_turn: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the turn without nulls, in which other layouts have become `role` and `content`."""
    if not raw_turn.get("role") and raw_turn.get("type") in (*_CALL_PARTS, *_REPLY_PARTS):
        # OpenAI's Responses API lists calls and replies between the turns.
        return {"role": "assistant" if raw_turn["type"] in _CALL_PARTS else "tool", "content": [raw_turn]}
    sharegpt_names = {"from": "role", "value": "content"} if raw_turn.get("from") else {}
    return {sharegpt_names.get(name, name): value for name, value in raw_turn.items() if value is not None}


def _has_loss(keys: Keys, role: str, is_prompt: bool) -> bool:
    """Read the turn's loss flags, and return whether training learns from it."""
    if keys.left.get("weight", 1) not in (0, 1):
        raise GenexpError(f"`weight` is {keys.left['weight']!r}. It can be 0, for no loss, or 1.")
    if role != "assistant":
        keys.take_loss_flags(allowed=[False])  # a flag that asks for loss here can't be followed, and stays unread
        return False
    flags = keys.take_loss_flags()
    if len(flags) > 1:
        raise GenexpError("one flag gives the turn loss and another takes it away. Keep only `weight`.")
    return flags.pop() if flags else not is_prompt


def _keys_with_an_answer(turn: _Turn, keys: Keys) -> list[str]:
    """Return the unread keys that hold something the assistant wrote: other calls, or the text of an empty turn."""
    if turn.role != "assistant":
        return []
    called = {call["function"]["name"] for call in turn.calls}
    names = []
    for name, value in keys.left.items():
        has_other_calls = bool(names_of_calls_in(value) - called)
        named_as_calls = len(words_of(name)) > 1 and words_of(name) <= _CALL_WORDS
        answer_is_missing = turn.is_empty or (named_as_calls and not called)
        if has_other_calls or (answer_is_missing and isinstance(value, str | list | Mapping)):
            names.append(name)
    return names


def _add_content(turn: _Turn, content: Any) -> list[_Turn]:
    """Put the content into the turn. Return that turn, split around any tool replies in the content."""
    if turn.role == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    if not isinstance(content, list | Mapping):
        turn.text = str(content)
        return [turn]
    turns = [turn]
    for part in listed(content):
        if isinstance(part, Mapping) and part.get("type") in _REPLY_PARTS:
            turns += [_read_reply(part, turn.number), _Turn(turn.role, turn.number, turn.has_loss)]
        else:
            _add_part(turns[-1], part)
    if len(turns) == 1:
        return turns
    # The pieces alternate between this turn and a reply. Keep every reply, and drop the other pieces if empty.
    return [piece for position, piece in enumerate(turns) if position % 2 == 1 or not piece.is_empty]


def _is_parts(content: Any) -> bool:
    """Return whether a tool's reply is a list of content parts, as opposed to a list of data."""
    kinds = (*_TEXT_PARTS, *_IMAGE_PARTS, *_REPLY_PARTS)
    return isinstance(content, list) and any(
        isinstance(part, Mapping) and part.get("type") in kinds for part in content
    )


def _add_part(turn: _Turn, part: Any) -> None:
    if isinstance(part, str):
        turn.text += part
        return
    keys = Keys(part)
    kind = keys.take("type") or "text"
    if kind in _CALL_PARTS:
        if turn.role != "assistant":
            raise GenexpError(f"a content part has the type {kind!r}, and only an assistant calls tools")
        _add_call(turn, part)
        return
    if kind in _IMAGE_PARTS:
        source = keys.take("image", "image_url", "url", "path", "value") or None
        if isinstance(source, Mapping) and source.get("url"):
            keys.left |= {name: value for name, value in source.items() if name != "url"}
            source = source["url"]
        turn.images.append(source)
        turn.text += IMAGE_TAG
    elif kind in (*_TEXT_PARTS, *REASONING_KEYS):
        text = keys.take("text", "value", "content", kind)
        if not isinstance(text, str):
            raise GenexpError(f"a content part of the type {kind!r} has no `text`, only {list(part)}")
        if kind in REASONING_KEYS:
            turn.reasonings.append(text)
        else:
            turn.text += text
    else:
        raise GenexpError(
            f"a content part has the type {kind!r}. genexp reads text, reasoning, images, `tool_use` and `tool_result`."
        )
    keys.take_loss_flags(allowed=[turn.has_loss])  # loss is on a whole turn or on none of it
    with_calls = [name for name, value in keys.left.items() if turn.role == "assistant" and names_of_calls_in(value)]
    turn.unread += keys.unread("content part", turn.number, with_calls)


def _add_call(turn: _Turn, raw_call: Mapping[str, Any]) -> None:
    call, keys = read_call(raw_call)
    keys.take_loss_flags(allowed=[turn.has_loss])
    turn.calls.append(call)
    turn.unread += keys.unread("tool call", turn.number)


def _read_reply(part: Mapping[str, Any], number: int) -> _Turn:
    """Return the tool's turn that a `tool_result` content part stands for."""
    keys = Keys(part)
    kind = keys.take("type")
    content = keys.take("content", "output")
    call_id = keys.take("tool_use_id", "tool_call_id", "call_id")
    if part.get("is_error") is False:
        keys.take("is_error")
    if content is None and any(key.name != "is_error" for key in keys.unread("content part")):
        raise GenexpError(f"a content part of the type {kind!r} has no `content`, only {list(part)}")
    (reply,) = _add_content(_Turn("tool", number, has_loss=False), "" if content is None else content)
    reply.unread += keys.unread("content part", number)
    if call_id:
        reply.passed_on["tool_call_id"] = call_id
        reply.unread.append(UnreadKey("turn", "tool_call_id", number))
    return reply


def _continues_with_calls(earlier: _Turn, later: _Turn) -> bool:
    """Many logs give each call a turn of its own. With no reply in between, the assistant wrote them in one go."""
    return earlier.role == later.role == "assistant" and bool(later.calls) and earlier.has_loss == later.has_loss


def _join(earlier: _Turn, later: _Turn) -> None:
    """Append the later turn to the earlier one."""
    inline, answer_text = split_reasoning(later.text)
    earlier.text = "\n\n".join(filter(None, (earlier.text, answer_text)))
    earlier.reasonings += later.reasonings
    if inline and inline.strip():
        earlier.reasonings.append(inline.strip())
    earlier.calls += later.calls
    earlier.images += later.images
    earlier.passed_on |= later.passed_on
    earlier.unread += later.unread


def _match_replies_to_calls(turns: list[_Turn]) -> None:
    """Pair replies with calls in order. A reply's `tool_call_id` and `name` count as read if they fit its call."""
    waiting: list[dict[str, Any]] = []
    for turn in turns:
        if turn.role != "tool":
            waiting = list(turn.calls)
            continue
        call = waiting.pop(0) if waiting else {"function": {}}
        implied = {"tool_call_id": call.get("id"), "name": call["function"].get("name")}
        agreeing = [name for name, value in implied.items() if value in (None, turn.passed_on.get(name))]
        turn.unread = [key for key in turn.unread if key.place != "turn" or key.name not in agreeing]
