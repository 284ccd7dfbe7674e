"""The chat side of an example: its conversation, the answer that ends it, and its images, tools and arguments."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from genexp.core.errors import GenexpError
from genexp.data.conversations import IMAGE_TAG, Message, read_tools, without_padding
from genexp.data.row import Row, cell, is_blank, matching_columns

IMAGE_COLUMNS = ("images", "image", "image_path", "file_name")
_TAG_ON_ITS_LINE = re.compile(f"{IMAGE_TAG}\n|\n{IMAGE_TAG}$")


def usual_cell(row: Row, *names: str) -> Any:
    """The first of these columns that the row has filled in."""
    cells = (cell(row, name) for name in names if matching_columns(name, row.values))
    return next((each for each in cells if not is_blank(each)), None)


def usual_tools(row: Row) -> Any:
    """`functions` is OpenAI's older name, but a column of that name may hold anything."""
    tools, functions = usual_cell(row, "tools"), usual_cell(row, "functions")
    with suppress(GenexpError):
        return functions if tools is None and tools_of(row, functions) else tools
    return None


def tools_of(row: Row, given: Any) -> tuple[dict[str, Any], ...] | None:
    return read_tools(without_padding(given) if row.columnar else given, row.origin)


def arguments_of(row: Row, given: Any) -> dict[str, Any]:
    try:
        return dict(without_padding(json.loads(given) if isinstance(given, str) else given or {}))
    except (ValueError, TypeError):
        raise GenexpError(f"{row.origin}: `template_args` must be an object, not {given!r}") from None


def placed_images(messages: Sequence[Message], parts: Sequence[Any], listed: Sequence[Any], origin: str) -> list[Any]:
    """The images in the order of their tags. With no tags, they stand at the start of the first user turn."""
    own = [each for each in parts if each is not None]
    tags = sum(message["content"].count(IMAGE_TAG) for message in messages)
    if not parts and not listed:
        return []  # a tag is only text then
    remaining = iter(listed)
    if len(own) < len(parts):
        images = [each for part in parts if (each := next(remaining, None) if part is None else part) is not None]
        images += remaining
    else:
        images = own or list(listed)
        names = {Path(each).name for each in own if isinstance(each, str)}
        others = [each for each in listed if isinstance(each, str) and names and Path(each).name not in names]
        if others or len(listed) > len(images):
            raise GenexpError(f"{origin}: the conversation holds its images, and the image column has another")
    if tags and tags != len(images):
        raise GenexpError(f"{origin}: the conversation has a place for {tags} images, and the row has {len(images)}")
    for message in messages:
        if IMAGE_TAG in message["content"] and message["role"] == "assistant":
            raise GenexpError(f"{origin}: an assistant's turn holds an image, which a model can't write")
        if not parts:  # LLaVA's data gives the tag a line, and templates add their own
            message["content"] = _TAG_ON_ITS_LINE.sub(IMAGE_TAG, message["content"])
    return images


def first_question(messages: Sequence[Message]) -> Message:
    return next((message for message in messages if message["role"] == "user"), messages[0])


def without_leading_tags(messages: Sequence[Message], images: int) -> None:
    """Where images stand by default, they need no tag."""
    question = first_question(messages)
    question["content"] = question["content"].removeprefix(IMAGE_TAG * images)


def is_embedded_image(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith("data:image/")
    return isinstance(value, bytes) or hasattr(value, "save") or (isinstance(value, Mapping) and "bytes" in value)


def without_embedded_images(value: Any) -> Any:
    if is_embedded_image(value):
        return None
    if isinstance(value, dict):
        return {key: without_embedded_images(each) for key, each in value.items()}
    return [without_embedded_images(each) for each in value] if isinstance(value, list) else value
