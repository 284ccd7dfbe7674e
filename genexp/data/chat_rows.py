"""Reading what a chat row holds beside its turns: its system prompt, tools, template arguments and images."""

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
    """Return the cell of the first of these columns that the row has filled in, or None."""
    cells = (cell(row, name) for name in names if matching_columns(name, row.values))
    return next((value for value in cells if not is_blank(value)), None)


def usual_tools(row: Row, is_conversation: bool) -> tuple[dict[str, Any], ...] | None:
    """Return the tools in a column named `tools`, or `functions`, which is OpenAI's older name.

    A malformed `tools` column beside a conversation is an error. In any other case the column may mean something else,
    so it is ignored unless it holds valid tools.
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
    """Return whether a cell holds one or more turns of a conversation."""
    turns = listed(value)
    return bool(turns) and all(isinstance(turn, Mapping) and ("role" in turn or "from" in turn) for turn in turns)


def tools_of(row: Row, value: Any) -> tuple[dict[str, Any], ...] | None:
    """Return the tools that a cell of this row defines, or None if it is empty."""
    return read_tools(without_padding(value) if row.columnar else value, row.origin)


def arguments_of(row: Row, value: Any) -> dict[str, Any]:
    """Return the chat template's arguments from a cell, which holds an object or JSON text."""
    try:
        return dict(without_padding(json.loads(value) if isinstance(value, str) else value or {}))
    except (ValueError, TypeError):
        raise GenexpError(f"{row.origin}: `template_args` must be an object, not {value!r}") from None


def placed_images(
    messages: Sequence[Message], parts: Sequence[Any], column_images: Sequence[Any], origin: str
) -> list[Any]:
    """Return the row's images in the order of their tags, and tidy the line breaks around the tags in `messages`.

    `parts` has the image of each image part in the conversation, or None where the part leaves it to the image column.
    """
    if not parts and not column_images:
        return []  # Without images, a tag is ordinary text.
    images = _merge_images(parts, column_images, origin)
    tags = sum(message["content"].count(IMAGE_TAG) for message in messages)
    if tags and tags != len(images):
        raise GenexpError(f"{origin}: the conversation has a place for {tags} images, and the row has {len(images)}")
    for message in messages:
        if IMAGE_TAG in message["content"] and message["role"] == "assistant":
            raise GenexpError(f"{origin}: an assistant's turn holds an image, which a model can't write")
        if not parts:  # LLaVA's data gives the tag a line, and templates add their own
            message["content"] = _TAG_ON_ITS_LINE.sub(IMAGE_TAG, message["content"])
    return images


def _merge_images(parts: Sequence[Any], column_images: Sequence[Any], origin: str) -> list[Any]:
    """Return one list of images from the conversation's image parts and the image column."""
    if not parts:
        return list(column_images)
    if any(part is None for part in parts):
        # The column's images fill the empty parts in order, and the rest follow.
        remaining = iter(column_images)
        images = [next(remaining, None) if part is None else part for part in parts]
        return [image for image in images if image is not None] + list(remaining)
    # Every part has its image, so the column may only repeat them.
    part_names = {Path(part).name for part in parts if isinstance(part, str)}
    column_names = {Path(image).name for image in column_images if isinstance(image, str)}
    if (part_names and not column_names <= part_names) or len(column_images) > len(parts):
        raise GenexpError(f"{origin}: the conversation holds its images, and the image column has another")
    return list(parts)


def first_question(messages: Sequence[Message]) -> Message:
    """Return the first user turn, or the first turn if there is none."""
    return next((message for message in messages if message["role"] == "user"), messages[0])


def remove_leading_tags(messages: Sequence[Message], image_count: int) -> None:
    """Remove the tags if they all open the first user turn, which is where images go by default."""
    question = first_question(messages)
    question["content"] = question["content"].removeprefix(IMAGE_TAG * image_count)


def is_embedded_image(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith("data:image/")
    return isinstance(value, bytes) or hasattr(value, "save") or (isinstance(value, Mapping) and "bytes" in value)


def without_embedded_images(value: Any) -> Any:
    if is_embedded_image(value):
        return None
    if isinstance(value, dict):
        return {key: without_embedded_images(item) for key, item in value.items()}
    return [without_embedded_images(item) for item in value] if isinstance(value, list) else value
