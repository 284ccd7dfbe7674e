"""Reading tool calls from a model's text, in the syntax in which its chat template writes them."""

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
_NUMBER, _OTHER_KEY, _OTHER_NAME = 7654321, "genexpZ", "genexpY"
PROBE_CALLS = [call(NAME, {KEY: VALUE, _OTHER_KEY: _NUMBER}), call(_OTHER_NAME, {KEY: VALUE})]

_NAME = r"(?P<name>[\w.\-/]+)"
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_CONSTANTS = {"true": True, "false": False, "null": None}
_JSON_TYPES = {"str": "string", "bool": "boolean", "list": "array", "dict": "object"}
_JSON_TYPES |= dict.fromkeys(("int", "integer", "float"), "number") | dict.fromkeys(
    ("nonetype", "none", "optional"), "null"
)
# gpt-oss was trained to name the function after its channel, though its template names it before.
_HARMONY = rf"(?:<\|channel\|>\w+\s*)?to=functions\.{_NAME}[^{{]*?<\|message\|>"


class Found(NamedTuple):
    text: str
    """What stands before the calls."""
    calls: list[Call]
    malformed: bool


@dataclass(frozen=True)
class Syntax:
    """Each call is a JSON object that holds its name. This also serves a template that has no calls of its own."""

    marker: str = "<tool_call>"
    """What opens the first call, if that is a tag."""

    def read(self, text: str, tools: Tools) -> Found:
        first = text.find(self.marker) if self.marker else -1
        found = list(self._calls(text, max(first, 0), tools))
        start = first if first >= 0 else found[0][0] if found else len(text)
        calls = [each for _, each in found if each]
        return Found(text[:start], calls, len(calls) < max(len(found), text.count(self.marker) if self.marker else 0))

    def _calls(self, text: str, start: int, tools: Tools) -> Iterator[tuple[int, Call | None]]:
        """Where each call starts, and the call unless it is malformed."""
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
class _Named(Syntax):
    """A pattern finds each name, and a JSON object of arguments follows."""

    head: str = ""

    def _calls(self, text: str, start: int, tools: Tools) -> Iterator[tuple[int, Call | None]]:
        while match := re.compile(self.head).search(text, start):
            arguments, start = None, match.end()
            with suppress(*_UNREADABLE):
                arguments, start = self._arguments(text, match.end(), _types(tools, match["name"]))
            yield (
                match.start(),
                {"name": match["name"], "arguments": arguments} if isinstance(arguments, dict) else None,
            )

    def _arguments(self, text: str, start: int, types: Mapping[str, Any]) -> tuple[Any, int]:
        return _json_at(text, start)


@dataclass(frozen=True)
class _Pythonic(_Named):
    def _calls(self, text: str, start: int, tools: Tools) -> Iterator[tuple[int, Call | None]]:
        """Prose such as "g(x)" looks like a call. With no marker before it, a call must name a tool or a keyword."""
        is_marked = bool(self.marker) and self.marker in text
        names = tuple(f"{tool['function']['name']}(" for tool in tools)
        for place, found in super()._calls(text, start, tools):
            if is_marked or text.startswith(names, place) or (found and (found["arguments"] or not tools)):
                yield place, found

    def _arguments(self, text: str, start: int, types: Mapping[str, Any]) -> tuple[Any, int]:
        for end in re.finditer(r"\)", text[start:]):
            with suppress(SyntaxError):
                node = ast.parse(f"f({text[start : start + end.end()]}", mode="eval").body
                if isinstance(node, ast.Call) and not node.args:
                    return {each.arg: _literal(each.value) for each in node.keywords}, start + end.end()
        return None, start


@dataclass(frozen=True)
class _Quoted(_Named):
    """JSON with bare keys, and a token for each quotation mark."""

    quote: str = ""

    def _arguments(self, text: str, start: int, types: Mapping[str, Any]) -> tuple[Any, int]:
        def as_json(match: re.Match[str]) -> str:
            return json.dumps(match[2] if match[1] is None else match[1])

        quote = re.escape(self.quote)
        return _json_at(re.sub(rf"(?s){quote}(.*?){quote}|([\w.\-]+)(?=\s*:)", as_json, text[start:]), 0)[0], start


@dataclass(frozen=True)
class _Marked(_Named):
    """Markup around each key and value. Only the tool's schema tells the text "7" from the number."""

    pair: str = ""
    end: str = ""
    says_type: bool = False

    def _arguments(self, text: str, start: int, types: Mapping[str, Any]) -> tuple[Any, int]:
        arguments: dict[str, Any] = {}
        for match in re.compile(f"(?s){self.pair}|{self.end}|(?P<next>{self.head})").finditer(text, start):
            if match["key"] is None:
                return None if match["next"] else arguments, match.start()
            said = {"string"} if match["text"] is not None else set()
            allowed = said if self.says_type else types.get(match["key"], set())
            arguments[match["key"]] = _typed(match["value"], allowed)
        return None, start


def learn_syntax(one: str, two: str, before_answer: str) -> Syntax:
    """From what the assistant writes for the first of PROBE_CALLS, and for both."""
    if NAME not in one or not all(each in one for each in (KEY, VALUE, _OTHER_KEY, str(_NUMBER))):
        return Syntax()
    before, _, after = one[: one.index(KEY)].rpartition(NAME)
    before = before.rpartition(NAME)[2]
    if (tag := _TAG.match(before)) and tag[0] in before_answer:
        before = before.removeprefix(tag[0])
    marker = tag[0] if (tag := _TAG.match(before.lstrip())) else ""
    if next(Syntax()._calls(one, 0, ()), (0, None))[1]:
        return Syntax(marker)
    if "to=functions." in before:
        return _Named("", _HARMONY)
    between = two.partition(str(_NUMBER))[2].rpartition(_OTHER_NAME)[0]
    opener = _loosely(_from_a_whole_tag(_common_end(before, between) if between else before))
    to_value, _, rest = one.partition(KEY)[2].partition(VALUE)
    if after.strip() == "(":
        return _Pythonic(marker, rf"{_NAME}\(")
    if after.rstrip().endswith('{"'):
        return _Named(marker, opener + _NAME + r"\s*" + _loosely(after.rstrip()[:-2]))
    if after.strip() == "{":
        return _Quoted(marker, opener + _NAME + r"(?=\s*\{)", to_value.lstrip(": "))
    to_key, _, rest = rest.partition(_OTHER_KEY)
    to_number, _, closing = rest.partition(str(_NUMBER))
    tags = _TAG.findall(closing)
    if len(tags) < 2:
        return Syntax(marker)
    separator = f"(?:(?P<text>{_tightly(to_value)})|{_tightly(to_number)})"
    pair = rf"{_loosely(_from_a_whole_tag(_common_end(after, to_key)))}(?P<key>[^\n<>\"]+?){separator}"
    pair += "(?P<value>.*?)" + (r"\n?" if closing.startswith("\n") else "") + re.escape(tags[0])
    return _Marked(marker, opener + _NAME, pair, re.escape(tags[1]), says_type=to_value != to_number)


def _common_end(left: str, right: str) -> str:
    return os.path.commonprefix([left[::-1], right[::-1]])[::-1]


def _from_a_whole_tag(text: str) -> str:
    return re.sub(r"^[^<>]*>", "", text).strip() or text


def _loosely(literal: str) -> str:
    """A pattern for the literal with any white space between its words and signs."""
    return "".join(rf"\s*{re.escape(each)}" for each in re.findall(r"\w+|\S", literal)).removeprefix(r"\s*") + r"\s*"


def _tightly(literal: str) -> str:
    """As `_loosely`, but white space at its end belongs to the value that follows."""
    return r"\s*" + _loosely(literal).removesuffix(r"\s*") + (r"\n?" if literal.endswith("\n") else "")


def _json_at(text: str, start: int) -> tuple[Any, int]:
    with suppress(*_UNREADABLE):
        return json.JSONDecoder(strict=False).raw_decode(text, len(text) - len(text[start:].lstrip()))
    return None, start


def _value(text: str) -> Any:
    with suppress(*_UNREADABLE):
        return json.loads(text)
    with suppress(*_UNREADABLE):
        return _literal(ast.parse(text.strip(), mode="eval").body)
    return text


def _literal(node: ast.expr) -> Any:
    class Constants(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.expr:
            return ast.Constant(_CONSTANTS[name.id]) if name.id in _CONSTANTS else name

    return json.loads(json.dumps(ast.literal_eval(Constants().visit(node))))


def _types(tools: Tools, name: str) -> dict[str, set[str]]:
    with suppress(StopIteration, KeyError, TypeError, AttributeError):
        parameters = next(each["function"] for each in tools if each["function"]["name"] == name)["parameters"]
        # xLAM's tools list their parameters with no object around them.
        return {key: _allowed(each) for key, each in parameters.get("properties", parameters).items()}
    return {}


def _allowed(schema: Any) -> set[str]:
    """The types in a JSON schema, or in a Python annotation that stands for one."""
    if not isinstance(schema, Mapping):
        return set()
    words = re.findall(r"\w+", re.sub(r"(?i)(list|dict|tuple|set)\[.*\]", r"\1", str(schema.get("type") or "")).lower())
    found = {_JSON_TYPES.get(each, each) for each in words}
    values = [*(schema.get("enum") or ()), *([schema["const"]] if "const" in schema else [])]
    return found.union(map(_type_of, values), *map(_allowed, schema.get("anyOf") or schema.get("oneOf") or ()))


def _type_of(value: Any) -> str:
    return _JSON_TYPES[type(value).__name__.lower()]


def _typed(text: str, allowed: set[str]) -> Any:
    value = text if allowed == {"string"} else _value(text)
    return text if "string" in allowed and (isinstance(value, str) or _type_of(value) not in allowed) else value
