"""The chat side of an example: its conversation, the answer that ends it, and its images, tools and arguments."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from genexp.core.errors import GenexpError
from genexp.data.conversations import IMAGE_TAG, Message, read_conversation, without_padding
from genexp.data.row import Row, cell, column_key, is_blank, matching_columns
from genexp.data.tools import defines_tools, listed, read_tools

IMAGE_COLUMNS = ("images", "image", "image_path", "file_name")
_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction")
_TAG_ON_ITS_LINE = re.compile(f"{IMAGE_TAG}\n|\n{IMAGE_TAG}$")


def usual_cell(row: Row, *names: str) -> Any:
    """The first of these columns that the row has filled in."""
    cells = (cell(row, name) for name in names if matching_columns(name, row.values))
    return next((each for each in cells if not is_blank(each)), None)


def usual_tools(row: Row, is_conversation: bool) -> tuple[dict[str, Any], ...] | None:
    """Return the tools in a column named `tools`, or `functions`, which is OpenAI's older name.

    Only a `tools` column beside a conversation is sure to mean them. The others may hold anything.
    """
    tools = usual_cell(row, "tools")
    if tools is not None and is_conversation:
        return tools_of(row, tools)
    with suppress(GenexpError):
        return tools_of(row, usual_cell(row, "functions") if tools is None else tools)
    return None


def usual_system(row: Row) -> str | None:
    """Return the text in a column named `system`. Anthropic's API also takes it as a list of parts."""
    system = usual_cell(row, "system")
    if isinstance(system, list):
        with suppress(GenexpError):  # a list of anything else is no system prompt, and is remarked on as unused
            return str(read_conversation([{"role": "system", "content": system}], row.origin).messages[0]["content"])
    return system if isinstance(system, str) else None


def unused_columns(row: Row, messages: Sequence[Message], has_tools: bool) -> list[str]:
    """Return a remark for each column that has tools or a system prompt which the model doesn't get."""
    shown_system = messages[0]["content"] if messages[0]["role"] in ("system", "developer") else ""
    remarks = []
    for column, value in row.values.items():
        if is_blank(value):
            continue
        if not has_tools and defines_tools(value):
            remarks.append(
                f"have tools in the column {column!r}, which the model doesn't get. If it should, set `tools: {column}`"
            )
        elif not has_tools and column_key(column) == "tools" and value != "[]":
            remarks.append(f"have a column {column!r} that is no list of functions, so the model gets no tools")
        elif column_key(column) in _SYSTEM_COLUMNS:
            text = usual_system(row) if column_key(column) == "system" else str(value)
            if text is None or text.strip() not in shown_system:
                advice = "" if shown_system else f". If it should, set `system: '{{{{ {column} }}}}'`"
                remarks.append(f"have a system prompt in the column {column!r}, which the model doesn't get{advice}")
    return remarks


def holds_turns(value: Any) -> bool:
    turns = listed(value)
    return bool(turns) and all(isinstance(turn, Mapping) and ("role" in turn or "from" in turn) for turn in turns)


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
