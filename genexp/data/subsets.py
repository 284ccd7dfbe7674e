"""Applying `limit` and `shuffle` to rows, or to groups of rows that share an image."""

import hashlib
import heapq
import itertools
import posixpath
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from genexp.data.images import as_path_text
from genexp.data.row import Row, cell, is_blank, matching_columns
from genexp.data.spec import RowSelection

T = TypeVar("T")

_IMAGE_COLUMNS = ("image", "image_id", "file_name", "image_path")


def select(items: Iterable[T], selection: RowSelection) -> Iterable[T]:
    """Return the items that `shuffle` and `limit` pick.

    A larger `limit` extends a smaller one's selection. Only `shuffle` holds items in memory.
    """
    if not selection.shuffle:
        return itertools.islice(items, selection.limit)
    draw = random.Random(selection.seed).random
    keyed = ((draw(), position, item) for position, item in enumerate(items))
    return [item for _, _, item in (heapq.nsmallest(selection.limit, keyed) if selection.limit else sorted(keyed))]


def select_in_any_order(items: Iterable[T], selection: RowSelection) -> Iterable[T]:
    """Return the same items as `select`, but skip a shuffle that would only change their order."""
    return select(items, selection) if selection.limit else items


def select_by_image(
    read: Callable[[], Iterator[Row]],
    selection: RowSelection,
    image_columns: Sequence[str],
    question_columns: Sequence[str],
) -> Iterable[list[Row]]:
    """Return groups of rows that have the same image and question. `limit` counts groups.

    `read` is called twice, so that only the selected groups are held in memory.
    """

    def group_key(number: int, row: Row) -> bytes:
        # Saved predictions may be scored with no `image` field. The usual image columns then identify the image.
        columns = image_columns or [name for name in _IMAGE_COLUMNS if matching_columns(name, row.values)][:1]
        cells = [cell(row, name) for name in columns]
        cells = [_image_identity(value) for value in cells]
        question = [cell(row, name) for name in question_columns] or row.values.get("prompt")
        # A row without an image is a group of its own.
        identity = number if is_blank(cells) else (row.folder, cells, question)
        return hashlib.sha256(repr(identity).encode()).digest()

    keys = list(itertools.starmap(group_key, enumerate(read())))
    groups: dict[bytes, list[Row]] = {key: [] for key in select(dict.fromkeys(keys), selection)}
    for key, row in zip(keys, read(), strict=True):
        if key in groups:
            groups[key].append(row)
    return groups.values()


def _image_identity(value: Any) -> Any:
    """Return a value that is equal for two cells with the same image: its pixels, or its normalised path."""
    if hasattr(value, "tobytes"):
        return value.tobytes()
    if isinstance(value, str) and value.strip():
        return posixpath.normpath(as_path_text(value))
    return value
