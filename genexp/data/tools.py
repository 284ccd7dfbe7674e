"""Reading tools and tool calls, as the usual APIs spell them, into the layout that chat templates expect."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from genexp.core.errors import GenexpError
from genexp.data.chat_keys import Keys, UnreadKey, is_empty
from genexp.data.row import is_blank

ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
# What an API adds to a call for its own bookkeeping. These are never mistaken for arguments.
_CALL_BOOKKEEPING = ("id", "call_id", "index", "status", "cache_control")


def read_tools(value: Any, origin: str) -> tuple[dict[str, Any], ...] | None:
    """Return the tools, each wrapped in a `function` and with its schema under `parameters`. Other keys stay."""
    try:
        tools = listed(json.loads(value) if isinstance(value, str) and value.strip() else value)
        wrapped = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        if all(isinstance(tool["function"]["name"], str) for tool in wrapped):
            return tuple({**tool, "function": _with_parameters(tool["function"])} for tool in wrapped) or None
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise GenexpError(f"{origin}: `tools` must be a list of functions, each with a `name`, or that as JSON text")


def _with_parameters(function: Mapping[str, Any]) -> dict[str, Any]:
    """Return the function with its schema under `parameters`, whichever key held it."""
    schema_key = next((name for name in _SCHEMA_KEYS if not is_empty(function.get(name))), "parameters")
    renamed = {}
    for name, value in function.items():
        if name == schema_key:
            renamed["parameters"] = _decode_if_json(value)  # columnar files often hold a schema as JSON text
        elif name != "parameters":
            renamed[name] = value
    return renamed


def unread_tool_keys(tools: tuple[dict[str, Any], ...]) -> list[UnreadKey]:
    """Return the keys of the tools other than the standard ones."""
    unread = []
    for position, tool in enumerate(tools):
        keys = Keys({**tool, **tool["function"]})
        for name in ("type", "function", "name", "description", "parameters"):
            keys.take(name)
        unread += [key._replace(position=position) for key in keys.unread("tool")]
    return unread


def read_calls(value: Any) -> list[dict[str, Any]]:
    """Return the tool calls in objects or JSON text, which may or may not have a `function` around each call."""
    return [read_call(call)[0] for call in listed_calls(value)]


def listed_calls(value: Any) -> list[Any]:
    calls = listed(_parse_json_text(value, "the tool call"))
    return [_parse_json_text(call, "the tool call") for call in calls]


def read_call(raw_call: Mapping[str, Any]) -> tuple[dict[str, Any], Keys]:
    """Return the call, and the keys that reading it left over."""
    keys = Keys(raw_call)
    if isinstance(raw_call.get("function"), Mapping):
        function = Keys(keys.take("function"))
        keys.left |= function.left
    keys.take("type")
    name, call_id = keys.take("name"), keys.take("call_id", "id")
    keys.take("index")  # the order of the list says the same
    arguments = _parse_json_text(keys.take(*ARGUMENT_KEYS) or {}, "a tool call's `arguments`")
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise GenexpError("a tool call needs a `name`, and `arguments` that are an object")

    _refuse_misplaced_arguments(raw_call, keys, arguments)
    identity = {"id": call_id} if call_id else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}, keys


def _refuse_misplaced_arguments(raw_call: Mapping[str, Any], keys: Keys, arguments: dict[str, Any]) -> None:
    """Raise an error if one of the call's unread keys seems to hold its real arguments."""
    has_arguments_key = any(key in raw_call or key in (raw_call.get("function") or ()) for key in ARGUMENT_KEYS)
    for key in keys.unread("tool call"):
        value = _decode_if_json(keys.left[key.name])
        if key.name in _CALL_BOOKKEEPING or key.changes or _is_schema(value):
            continue
        if key.name in ARGUMENT_KEYS and value != arguments and arguments:
            raise GenexpError(f"a tool call has its arguments twice, and those under `{key.name}` differ")
        if not has_arguments_key or (not arguments and isinstance(value, Mapping) and value):
            raise GenexpError(
                f"a tool call has no `arguments`, and has the unknown key `{key.name}`. "
                "Put its arguments under `arguments`, which is {} for a call without any."
            )


def names_of_calls_in(value: Any) -> set[str]:
    """Return the function names of everything inside `value` that has the form of a call."""
    value = _decode_if_json(value)
    if isinstance(value, list):
        return set().union(*map(names_of_calls_in, value))
    if not isinstance(value, Mapping):
        return set()
    has_arguments = any(key in value and not _is_schema(value[key]) for key in ARGUMENT_KEYS)
    if isinstance(value.get("name"), str) and has_arguments:
        return {value["name"]}
    return names_of_calls_in(list(value.values()))


def defines_tools(value: Any) -> bool:
    """Whether a cell holds tools: named functions, with a schema or with a description and parameters."""
    for tool in listed(_decode_if_json(value)):
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            return False
        if any(map(_is_schema, function.values())) or {"description", "parameters"} <= function.keys():
            return True
    return False


def listed(value: Any) -> list[Any]:
    """Return a list's items, a single value as a list of one, and a blank as an empty list."""
    if isinstance(value, list | tuple):
        return list(value)
    return [] if is_blank(value) else [value]


def _is_schema(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("properties"), Mapping)


def _decode_if_json(value: Any) -> Any:
    """Return the object or list that a text holds as JSON, and any other value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _parse_json_text(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise GenexpError(f"{what} is not valid JSON: {error}") from None
