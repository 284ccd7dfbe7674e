"""JSON rows, streamed: one per line, in an array, under one key of an object, or in COCO's caption format."""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from genexp.data import limits
from genexp.data.row import Row, matching_columns
from genexp.data.spec import DataSpec
from genexp.data.text_files import open_text
from genexp.errors import GenexpError

_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_CHUNK = 1 << 16
# An error this close to the end of the buffer may only be a literal that the next read completes.
_LONGEST_LITERAL = 16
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


def read_json(path: Path, spec: DataSpec, wanted: Collection[str]) -> Iterator[Row]:
    with open_text(path, spec.encoding) as stream:
        scanner = _Scanner(stream, path)
        if scanner.peek() == "[":
            yield from scanner.array()
            return
        if not scanner.peek():
            return
        # A .json file may be one large object that holds all the rows.
        one_document = ".json" in (suffix.lower() for suffix in path.suffixes)
        first = scanner.row(limits.MAX_JSON_DOCUMENT_CHARACTERS if one_document else limits.MAX_ROW_CHARACTERS)
        if not scanner.peek():
            yield from _rows_of_document(first, path, wanted)
            return
        yield first
        while scanner.peek():
            yield scanner.row()


class _Scanner:
    """Reads JSON values one at a time from a stream, knowing the line each starts on."""

    def __init__(self, stream: IO[str], path: Path) -> None:
        self._stream, self._path = stream, path
        self._buffer, self._position, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while not (found := _NOT_SPACE.search(self._buffer, self._position)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found.group()

    def array(self) -> Iterator[Row]:
        self._advance(self._position + 1)
        while self.peek() != "]":
            yield self.row()
            if self.peek() == ",":
                self._advance(self._position + 1)
            elif self.peek() != "]":
                raise self._error("malformed JSON: expected ',' or ']'")
        self._advance(self._position + 1)
        if self.peek():
            raise self._error("malformed JSON: text follows the array. Each row must be an object.")

    def row(self, limit: int = limits.MAX_ROW_CHARACTERS) -> Row:
        value, end = self._decode(limit)
        if end - self._position > limit:
            raise self._error(limits.ROW_TOO_LARGE)
        if not isinstance(value, dict):
            raise self._error(f"a row must be a JSON object, not {json.dumps(value)[:40]}")
        brackets = sum(self._buffer.count(bracket, self._position, end) for bracket in "[{")
        if brackets > limits.MAX_NESTING and _is_too_deep(value):
            raise self._error(_TOO_DEEP)
        row = Row(value, f"{self._path}, line {self._line}", self._path.parent)
        self._advance(end)
        return row

    def _decode(self, limit: int) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._buffer, self._position)
            except RecursionError:
                raise self._error(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _LONGEST_LITERAL
                if cut_short and len(self._buffer) - self._position > limit:
                    raise self._error(limits.ROW_TOO_LARGE) from None
                below = self._buffer.count("\n", self._position, error.pos)
                if not (cut_short and self._read_more()):
                    where = f" (noticed on line {self._line + below})" if below else ""
                    raise self._error(f"malformed JSON: {error.msg.removesuffix(' at')}{where}") from None
            except ValueError as error:
                raise self._error(f"malformed JSON: {error}") from None

    def _read_more(self) -> bool:
        more = self._stream.read(max(_CHUNK, len(self._buffer) - self._position))
        self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _error(self, problem: str) -> GenexpError:
        return GenexpError(f"{self._path}, line {self._line}: {problem}")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.MAX_NESTING):
        children = itertools.chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True


def _rows_of_document(document: Row, path: Path, wanted: Collection[str]) -> Iterator[Row]:
    values = document.values
    if isinstance(values.get("annotations"), list) and isinstance(values.get("images"), list):
        yield from _coco_rows(values["images"], values["annotations"], path)
        return
    tables = [
        key
        for key, value in values.items()
        if isinstance(value, list) and value and all(isinstance(each, dict) for each in value)
    ]
    if len(tables) != 1 or any(matching_columns(name, values) for name in wanted):
        yield document
        return
    for number, item in enumerate(values[tables[0]], 1):
        yield Row(item, f"{path}, row {number} of {tables[0]!r}", path.parent)


def _coco_rows(images: list[Any], annotations: list[Any], path: Path) -> Iterator[Row]:
    try:
        captions: dict[Any, list[str]] = {image["id"]: [] for image in images}
        for annotation in annotations:
            image_id, caption = annotation["image_id"], annotation["caption"]
            if image_id not in captions:
                raise GenexpError(f"{path}: a caption belongs to image {image_id}, which is not among `images`")
            captions[image_id].append(caption)
    except (KeyError, TypeError) as error:
        raise GenexpError(f"{path}: not a COCO caption file: an entry lacks {error}") from None
    folder = _coco_image_folder(path, str(images[0].get("file_name")) if images else "")
    for image in images:
        values = {**image, "image_id": image["id"], "captions": captions[image["id"]]}
        yield Row(values, f"{path}, image {image['id']}", folder)


def _coco_image_folder(path: Path, first_image: str) -> Path:
    """COCO keeps `annotations/captions_val2017.json` beside `val2017/`."""
    split = path.name.split(".")[0].removeprefix("captions_")
    for base in (path.parent, path.parent / ".."):
        for folder in (base, base / split, base / "images", base / "images" / split):
            if (folder / first_image).is_file():
                return folder
    return path.parent
