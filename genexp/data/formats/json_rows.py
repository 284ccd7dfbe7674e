"""JSON rows, streamed. `json` parses each value, and this module only feeds it a file that may not fit in memory."""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from genexp.core.errors import GenexpError
from genexp.data import limits
from genexp.data.formats.decoding import open_text
from genexp.data.formats.json_layouts import rows_of_document
from genexp.data.row import Row
from genexp.data.spec import FileOptions

_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_CHUNK = 1 << 16
_TOO_DEEP = f"nested more than {limits.MAX_NESTING} levels deep"


class _TypedNumber(float):
    """A number that prints as it was typed, so that `1.50` stays `1.50`."""

    def __init__(self, typed: str) -> None:
        self.typed = typed

    def __str__(self) -> str:
        return self.typed


def _object_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in values if keys.count(key) > 1)!r} appears twice")
    return values


_DECODER = json.JSONDecoder(parse_float=_TypedNumber, object_pairs_hook=_object_with_unique_keys)


def read_json(path: Path, options: FileOptions, wanted: Collection[str]) -> Iterator[Row]:
    """Yield the rows of JSON objects that follow one another, stand in an array, or lie within a single object."""
    with open_text(path, options.encoding) as stream:
        window = _Window(stream, path)
        if window.skip("["):
            while not window.skip("]"):
                yield window.row()
                if not window.skip(",") and window.peek() != "]":
                    raise window.error("malformed JSON: expected ',' or ']'")
            if window.peek():
                raise window.error("malformed JSON: text follows the array. Each row must be an object.")
        elif window.peek():
            whole_file = ".json" in map(str.lower, path.suffixes)
            first = window.row(limits.MAX_JSON_DOCUMENT_CHARACTERS if whole_file else limits.MAX_ROW_CHARACTERS)
            if window.peek():
                yield first
            else:
                yield from rows_of_document(first, path, wanted, whole_file)
            while window.peek():
                yield window.row()


class _Window:
    """The part of a file that is being parsed, and the line that it starts on."""

    def __init__(self, stream: IO[str], path: Path) -> None:
        self._stream, self._path = stream, path
        self._text = ""
        self._position = 0
        self._line = 1

    def peek(self) -> str:
        """Return the next character that is not white space, or an empty string at the end of the file."""
        while not (match := _NOT_SPACE.search(self._text, self._position)):
            self._advance(len(self._text))
            if not self._grow():
                return ""
        self._advance(match.start())
        return match.group()

    def skip(self, character: str) -> bool:
        """Step over the next character if it is this one, and return whether it was."""
        if self.peek() != character:
            return False
        self._position += 1
        return True

    def row(self, limit: int = limits.MAX_ROW_CHARACTERS) -> Row:
        """Parse the next object, reading more of the file until it is complete. `limit` is in characters."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
                break
            except RecursionError:
                raise self.error(_TOO_DEEP) from None
            except ValueError as error:
                # No JSON token spans lines, so with a line break after the error, more text can't mend it.
                is_malformed = self._text.find("\n", getattr(error, "pos", 0)) >= 0 or not hasattr(error, "pos")
                if not is_malformed and len(self._text) - self._position > limit:
                    raise self.error(limits.ROW_TOO_LARGE) from None
                lines_below = self._text.count("\n", self._position, getattr(error, "pos", 0))
                if is_malformed or not self._grow():
                    where = f" (noticed on line {self._line + lines_below})" if lines_below else ""
                    problem = str(getattr(error, "msg", error)).removesuffix(" at")
                    raise self.error(f"malformed JSON: {problem}{where}") from None
        if end - self._position > limit:
            raise self.error(limits.ROW_TOO_LARGE)
        if not isinstance(value, dict):
            raise self.error(f"a row must be a JSON object, not {json.dumps(value)[:40]}")
        brackets = sum(self._text.count(bracket, self._position, end) for bracket in "[{")
        if brackets > limits.MAX_NESTING and _is_too_deep(value):
            raise self.error(_TOO_DEEP)
        row = Row(value, f"{self._path}, line {self._line}", self._path.parent)
        self._advance(end)
        return row

    def error(self, problem: str) -> GenexpError:
        return GenexpError(f"{self._path}, line {self._line}: {problem}")

    def _grow(self) -> bool:
        """Drop the parsed text and read more. Return False at the end of the file."""
        more = self._stream.read(max(_CHUNK, len(self._text) - self._position))
        self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.MAX_NESTING):
        children = itertools.chain.from_iterable(node.values() if isinstance(node, dict) else node for node in level)
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True
