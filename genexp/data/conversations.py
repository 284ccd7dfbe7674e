"""Reading a conversation, however it was saved, into one form.

A message has a `role` and its text as `content`. An assistant's may have `reasoning_content`, `tool_calls` with their
arguments as objects, and a `weight`. IMAGE_TAG marks the place of each image. Other keys go to the template unchanged.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from genexp.core.errors import GenexpError
from genexp.data.row import is_blank

Message = dict[str, Any]
IMAGE_TAG = "<image>"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = (
    dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call", "tool_call"), "assistant")
    | dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool")
    | {"human": "user"}
)
_CALLING_ROLES = ("function_call", "tool_call")
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_INLINE_REASONING = re.compile(r"(?:\s*<think>)?(.*?)</think>(.*)", re.DOTALL)
_SHAPE = "`messages` must be a list of objects, each with a `role` and a `content`"


class Read(NamedTuple):
    messages: list[Message]
    image_parts: list[Any]
    """What each image part names or holds. None where it leaves that to a column."""


def read_conversation(value: Any, origin: str) -> Read:
    found = Read([], [])
    try:
        turns = json.loads(value) if isinstance(value, str) else value
        for turn in turns:
            found.messages.append(_message(turn, found.image_parts))
    except GenexpError as error:
        raise GenexpError(f"{origin}: in turn {len(found.messages) + 1}, {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise GenexpError(f"{origin}: {_SHAPE}") from None
    if not found.messages:
        raise GenexpError(f"{origin}: {_SHAPE}")
    return found


def read_tools(value: Any, origin: str) -> tuple[dict[str, Any], ...] | None:
    """In the layout that chat templates expect, which wraps each function."""
    try:
        tools = _listed(json.loads(value) if isinstance(value, str) and value.strip() else value)
        wrapped = [each if "function" in each else {"type": "function", "function": each} for each in tools]
        if all(isinstance(each["function"]["name"], str) for each in wrapped):
            return tuple(wrapped) or None
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise GenexpError(f"{origin}: `tools` must be a list of functions, each with a `name`, or that as JSON text")


def read_calls(value: Any) -> list[dict[str, Any]]:
    """Tool calls as objects or JSON text, with or without the `function` around each."""
    calls = []
    for call in _listed(_parsed(value, "the tool call")):
        function = call.get("function") or call
        arguments = _parsed(function.get("arguments", function.get("parameters")) or {}, "a tool call's `arguments`")
        if not isinstance(function.get("name"), str) or not isinstance(arguments, dict):
            raise GenexpError("a tool call needs a `name`, and `arguments` that are an object")
        identity = {"id": call["id"]} if call.get("id") else {}
        calls.append({**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def split_reasoning(content: str) -> tuple[str | None, str]:
    """The reasoning that is written into an answer between think tags, if any, and the rest."""
    found = _INLINE_REASONING.fullmatch(content) if "</think>" in content else None
    return (found[1], found[2].lstrip("\n")) if found else (None, content)


def reasoning_of(message: Message) -> str:
    return str(message.get("reasoning_content") or split_reasoning(message["content"])[0] or "")


def without_padding(value: Any) -> Any:
    """A columnar file gives every object the keys of all the others, as nulls."""
    if isinstance(value, Mapping):
        return {key: without_padding(each) for key, each in value.items() if each is not None}
    return [without_padding(each) for each in value] if isinstance(value, list) else value


def _message(turn: Mapping[str, Any], image_parts: list[Any]) -> Message:
    renamed = {"from": "role", "value": "content"} if turn.get("from") else {}
    message = {renamed.get(key, key): each for key, each in turn.items() if each is not None}
    role = message["role"].strip().lower()
    message["role"] = _ROLES.get(role, role if role in ("system", "user", "assistant", "tool") else message["role"])
    if role in _CALLING_ROLES:
        reasoning, calls = split_reasoning(text) if isinstance(text := message.pop("content"), str) else (None, text)
        message |= {"tool_calls": calls, "reasoning_content": reasoning}
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        message["tool_calls"] = read_calls(calls)
    reasonings = [str(each) for key in REASONING_KEYS if not is_blank(each := message.pop(key, None))]

    content = message.get("content", "") if calls or reasonings else message["content"]
    if message["role"] == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list | Mapping):
        content = "".join(_part(each, image_parts, reasonings) for each in _listed(content))
    message["content"] = str(content)
    if reasonings:
        message["reasoning_content"] = "\n\n".join(dict.fromkeys(reasonings))
    if message.get("weight", 1) not in (0, 1):
        raise GenexpError(f"`weight` is {message['weight']!r}. It can be 0, for no loss, or 1.")
    return message


def _is_parts(content: Any) -> bool:
    kinds = (*_TEXT_PARTS, *_IMAGE_PARTS)
    return isinstance(content, list) and any(
        isinstance(each, Mapping) and each.get("type") in kinds for each in content
    )


def _part(part: Any, image_parts: list[Any], reasonings: list[str]) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") or "text"
    if kind in _IMAGE_PARTS:
        source = next(filter(None, map(part.get, ("image", "image_url", "url", "path", "value"))), None)
        image_parts.append(source.get("url") or source if isinstance(source, Mapping) else source)
        return IMAGE_TAG
    if kind not in (*_TEXT_PARTS, *REASONING_KEYS):
        raise GenexpError(f"a content part has the type {kind!r}. genexp reads text, reasoning and images.")
    text = next((each for each in map(part.get, ("text", "value", "content", kind)) if isinstance(each, str)), None)
    if text is None:
        raise GenexpError(f"a content part of the type {kind!r} has no `text`, only {list(part)}")
    if kind in REASONING_KEYS:
        reasonings.append(text)
        return ""
    return text


def _parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise GenexpError(f"{what} is not valid JSON: {error}") from None


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if is_blank(value) else [value]
