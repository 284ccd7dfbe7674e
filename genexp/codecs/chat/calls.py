"""Reading tool calls from a model's text, in the syntax in which its chat template writes them.

`learn_syntax` looks at how the template writes two probe calls, and returns one of these parsers:

    Syntax           <tool_call>{"name": "tide", "arguments": {"port": "Oban"}}</tool_call>
    _NameThenJson    to=functions.tide<|channel|>commentary json<|message|>{"port": "Oban"}
    _PythonCall      [tide(port="Oban")]
    _TokenQuoted     <|tool_call>call:tide{port:<|"|>Oban<|"|>}<tool_call|>
    _Markup          <tool_call>tide<arg_key>port</arg_key><arg_value>Oban</arg_value></tool_call>
"""

import ast
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from genexp.codecs.chat.template import KEY, NAME, VALUE, call
from genexp.data.tools import ARGUMENT_KEYS

Call = dict[str, Any]
Tools = Sequence[Mapping[str, Any]]
# The first probe call has a string and a number for arguments, because a template may mark them differently.
_NUMBER = 7654321
_OTHER_KEY = "genexpZ"
_OTHER_NAME = "genexpY"
PROBE_CALLS = [call(NAME, {KEY: VALUE, _OTHER_KEY: _NUMBER}), call(_OTHER_NAME, {KEY: VALUE})]

_NAME = r"(?P<name>[\w.\-/]+)"
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_CONSTANTS = {"true": True, "false": False, "null": None}
_JSON_TYPES = {
    "str": "string",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
    "int": "number",
    "integer": "number",
    "float": "number",
    "nonetype": "null",
    "none": "null",
    "optional": "null",
}
# gpt-oss was trained to name the function after its channel, though its template names it before.
_HARMONY = rf"(?:<\|channel\|>\w+\s*)?to=functions\.{_NAME}[^{{]*?<\|message\|>"


class ParsedCalls(NamedTuple):
    text: str
    """What stands before the calls."""
    calls: list[Call]
    malformed: bool
    """Whether a call was begun that can't be read."""


@dataclass(frozen=True)
class Syntax:
    """Reads calls that are JSON objects with a name in them, which also serves a template that has no calls.

    Subclasses replace `_calls` for a name that stands before its arguments, and `_arguments` for other notations.
    """

    marker: str = "<tool_call>"
    """What opens the first call, if that is a tag."""

    def read(self, text: str, tools: Tools) -> ParsedCalls:
        marker_start = text.find(self.marker) if self.marker else -1
        attempts = list(self._calls(text, max(marker_start, 0), tools))
        if marker_start >= 0:
            words = text[:marker_start]
        elif attempts:
            first_start, _ = attempts[0]
            words = text[:first_start]
        else:
            words = text
        calls = [tool_call for _, tool_call in attempts if tool_call]
        markers = text.count(self.marker) if self.marker else 0
        return ParsedCalls(words, calls, malformed=len(calls) < max(len(attempts), markers))

    def _calls(self, text: str, start: int, tools: Tools) -> Iterator[tuple[int, Call | None]]:
        """Yield (where it starts, the call) for each call from `start` on. A malformed call is None."""
        while (start := text.find("{", start)) >= 0:
            value, end = _json_at(text, start)
            if isinstance(value, dict) and isinstance(value.get("name"), str):
                arguments = next((value[key] for key in ARGUMENT_KEYS if key in value), None)
                arguments = _json_at(arguments, 0)[0] if isinstance(arguments, str) else arguments
                if isinstance(arguments, dict):
                    yield start, {"name": value["name"], "arguments": arguments}
            elif value is None and re.compile(r'\{\s*"name"').match(text, start):
                yield start, None
            start = max(end, start + 1)


@dataclass(frozen=True)
class _NameThenJson(Syntax):
    """A pattern finds each name, and a JSON object of arguments follows."""

    head: str = ""
    """The pattern for all of a call that comes before its arguments. It has the group `name`."""

    def _calls(self, text: str, start: int, tools: Tools) -> Iterator[tuple[int, Call | None]]:
        while match := re.compile(self.head).search(text, start):
            arguments = None
            start = match.end()
            with suppress(*_UNREADABLE):
                arguments, start = self._arguments(text, match.end(), _types(tools, match["name"]))
            tool_call = {"name": match["name"], "arguments": arguments} if isinstance(arguments, dict) else None
            yield match.start(), tool_call

    def _arguments(self, text: str, start: int, types: Mapping[str, Any]) -> tuple[Any, int]:
        """Return the arguments that begin at `start`, or None, and the place from which to look for the next call."""
        return _json_at(text, start)


@dataclass(frozen=True)
class _PythonCall(_NameThenJson):
    """A call is written as in Python, with keyword arguments."""

    def _calls(self, text: str, start: int, tools: Tools) -> Iterator[tuple[int, Call | None]]:
        """Prose such as "g(x)" or "g()" looks like a call.

        So with no marker before it, a call must name one of the tools, or have an argument such as `x=1`. Where no
        tools are listed, there is no name to check, and any call that parses counts.
        """
        is_marked = bool(self.marker) and self.marker in text
        names = tuple(f"{tool['function']['name']}(" for tool in tools)
        for place, tool_call in super()._calls(text, start, tools):
            if is_marked or text.startswith(names, place) or (tool_call and (tool_call["arguments"] or not tools)):
                yield place, tool_call

    def _arguments(self, text: str, start: int, types: Mapping[str, Any]) -> tuple[Any, int]:
        # A string may hold parentheses, so each closing one is tried until the text up to it parses.
        for end in re.finditer(r"\)", text[start:]):
            with suppress(SyntaxError):
                node = ast.parse(f"f({text[start : start + end.end()]}", mode="eval").body
                if isinstance(node, ast.Call) and not node.args:
                    return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}, start + end.end()
        return None, start


@dataclass(frozen=True)
class _TokenQuoted(_NameThenJson):
    """JSON with bare keys, and a token for each quotation mark."""

    quote: str = ""

    def _arguments(self, text: str, start: int, types: Mapping[str, Any]) -> tuple[Any, int]:
        def as_json(match: re.Match[str]) -> str:
            return json.dumps(match["key"] if match["string"] is None else match["string"])

        quote = re.escape(self.quote)
        string_or_key = rf"(?s){quote}(?P<string>.*?){quote}|(?P<key>[\w.\-]+)(?=\s*:)"
        arguments, _ = _json_at(re.sub(string_or_key, as_json, text[start:]), 0)
        return arguments, start  # offsets in the rewritten text don't fit `text`, so the search goes on from here


@dataclass(frozen=True)
class _Markup(_NameThenJson):
    """Markup around each key and value. Only the tool's schema tells the text "7" from the number."""

    pair: str = ""
    """The pattern for one argument, with the groups `key` and `value`, and `is_string` if it is marked as one."""
    end: str = ""
    """The pattern for the tag that closes a call."""
    says_type: bool = False
    """Whether the markup itself tells strings from other values, so that no schema is needed."""

    def _arguments(self, text: str, start: int, types: Mapping[str, Any]) -> tuple[Any, int]:
        arguments: dict[str, Any] = {}
        for match in re.compile(f"(?s){self.pair}|{self.end}|(?P<next>{self.head})").finditer(text, start):
            if match["next"]:  # The next call starts before this one is closed.
                return None, match.start()
            if match["key"] is None:  # It is the tag that closes the call.
                return arguments, match.start()
            if self.says_type:
                allowed = set() if match["is_string"] is None else {"string"}
            else:
                allowed = types.get(match["key"], set())
            arguments[match["key"]] = _typed(match["value"], allowed)
        return None, start


def learn_syntax(one_call: str, two_calls: str, before_answer: str) -> Syntax:
    """Return a parser, given what the template writes for the first of PROBE_CALLS and for both.

    `before_answer` is the mark that opens an answer. A tag that the calls share with it can't be their marker.

    In `<tool_call><function=NAME><parameter=KEY>VALUE...`, `before_name` is `<tool_call><function=`, `after_name` is
    `><parameter=`, and the marker is `<tool_call>`.
    """
    if not all(word in one_call for word in (NAME, KEY, VALUE, _OTHER_KEY, str(_NUMBER))):
        return Syntax()
    before_name, _, after_name = one_call[: one_call.index(KEY)].rpartition(NAME)
    before_name = before_name.rpartition(NAME)[2]  # Some templates announce the name before the call itself.
    shared_tag = _TAG.match(before_name)
    if shared_tag and shared_tag[0] in before_answer:
        before_name = before_name.removeprefix(shared_tag[0])
    first_tag = _TAG.match(before_name.lstrip())
    marker = first_tag[0] if first_tag else ""

    _, call_as_json = next(Syntax()._calls(one_call, 0, ()), (0, None))
    if call_as_json:
        return Syntax(marker)
    if "to=functions." in before_name:
        return _NameThenJson("", _HARMONY)
    if after_name.strip() == "(":
        return _PythonCall(marker, rf"{_NAME}\(")

    # What opens every call is the text that stands before both the first name and the second.
    between_calls = two_calls.partition(str(_NUMBER))[2].rpartition(_OTHER_NAME)[0]
    opener = _common_end(before_name, between_calls) if between_calls else before_name
    head = _loosely(_from_a_whole_tag(opener)) + _NAME
    if after_name.rstrip().endswith('{"'):
        return _NameThenJson(marker, head + r"\s*" + _loosely(after_name.rstrip().removesuffix('{"')))
    key_to_string, _, after_string = one_call.partition(KEY)[2].partition(VALUE)
    if after_name.strip() == "{":
        return _TokenQuoted(marker, head + r"(?=\s*\{)", quote=key_to_string.lstrip(": "))
    return _learn_markup(marker, head, after_name, key_to_string, after_string)


def _learn_markup(marker: str, head: str, after_name: str, key_to_string: str, after_string: str) -> Syntax:
    """Return the parser for a call that reads: NAME, after_name, KEY, key_to_string, VALUE, after_string.

    The probe's second argument is a number. In `...KEY>VALUE</parameter><parameter=KEY2>7</parameter></function>`,
    `key_to_string` and `key_to_number` are both `>`, and `closing` is `</parameter></function>`.
    """
    before_second_key, _, after_second_key = after_string.partition(_OTHER_KEY)
    key_to_number, _, closing = after_second_key.partition(str(_NUMBER))
    closing_tags = _TAG.findall(closing)
    if len(closing_tags) < 2:
        return Syntax(marker)
    end_of_value, end_of_call = closing_tags[:2]
    before_key = _loosely(_from_a_whole_tag(_common_end(after_name, before_second_key)))
    separator = f"(?:(?P<is_string>{_tightly(key_to_string)})|{_tightly(key_to_number)})"
    after_value = (r"\n?" if closing.startswith("\n") else "") + re.escape(end_of_value)
    pair = rf"{before_key}(?P<key>[^\n<>\"]+?){separator}(?P<value>.*?){after_value}"
    return _Markup(marker, head, pair, re.escape(end_of_call), says_type=key_to_string != key_to_number)


def _common_end(left: str, right: str) -> str:
    return os.path.commonprefix([left[::-1], right[::-1]])[::-1]


def _from_a_whole_tag(text: str) -> str:
    """Drop the end of a tag from the text's start: `value><arg_key>` becomes `<arg_key>`."""
    return re.sub(r"^[^<>]*>", "", text).strip() or text


def _loosely(literal: str) -> str:
    """A pattern for the literal with any white space between its words and signs."""
    return "".join(rf"\s*{re.escape(piece)}" for piece in re.findall(r"\w+|\S", literal)).removeprefix(r"\s*") + r"\s*"


def _tightly(literal: str) -> str:
    """As `_loosely`, but white space at its end belongs to the value that follows."""
    return r"\s*" + _loosely(literal).removesuffix(r"\s*") + (r"\n?" if literal.endswith("\n") else "")


def _json_at(text: str, start: int) -> tuple[Any, int]:
    """Return the JSON value at `start` and where it ends, or (None, start) if there is none."""
    with suppress(*_UNREADABLE):
        return json.JSONDecoder(strict=False).raw_decode(text, len(text) - len(text[start:].lstrip()))
    return None, start


def _value(text: str) -> Any:
    """Return the text read as JSON, or else as a Python literal, or else the text itself."""
    with suppress(*_UNREADABLE):
        return json.loads(text)
    with suppress(*_UNREADABLE):
        return _literal(ast.parse(text.strip(), mode="eval").body)
    return text


def _literal(node: ast.expr) -> Any:
    """Return a Python literal as a JSON value. JSON's true, false and null may stand in it."""

    class Constants(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.expr:
            return ast.Constant(_CONSTANTS[name.id]) if name.id in _CONSTANTS else name

    return json.loads(json.dumps(ast.literal_eval(Constants().visit(node))))


def _types(tools: Tools, name: str) -> dict[str, set[str]]:
    """Return the JSON types that each parameter of the named tool allows, as far as its schema says."""
    with suppress(StopIteration, KeyError, TypeError, AttributeError):
        parameters = next(tool["function"] for tool in tools if tool["function"]["name"] == name)["parameters"]
        # xLAM's tools list their parameters with no object around them.
        return {key: _allowed(schema) for key, schema in parameters.get("properties", parameters).items()}
    return {}


def _allowed(schema: Any) -> set[str]:
    """Return the types in a JSON schema, or in a Python annotation that stands for one, such as `Optional[int]`."""
    if not isinstance(schema, Mapping):
        return set()
    # `List[int]` allows a list and no number, so the types of a container's items are dropped.
    annotation = re.sub(r"(?i)(list|dict|tuple|set)\[.*\]", r"\1", str(schema.get("type") or ""))
    types = {_JSON_TYPES.get(word, word) for word in re.findall(r"\w+", annotation.lower())}
    types.update(_type_of(value) for value in schema.get("enum") or ())
    if "const" in schema:
        types.add(_type_of(schema["const"]))
    for alternative in schema.get("anyOf") or schema.get("oneOf") or ():
        types |= _allowed(alternative)
    return types


def _type_of(value: Any) -> str:
    return _JSON_TYPES[type(value).__name__.lower()]


def _typed(text: str, allowed: set[str]) -> Any:
    """Return an argument's value. Where a string is allowed, it stays text unless it reads as another allowed type."""
    if allowed == {"string"}:
        return text
    value = _value(text)
    if "string" in allowed and (isinstance(value, str) or _type_of(value) not in allowed):
        return text
    return value
