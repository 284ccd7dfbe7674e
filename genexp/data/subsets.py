"""Which of a source's rows become examples."""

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
    """A larger `limit` extends a smaller one's selection. Only `shuffle` holds items in memory."""
    if not selection.shuffle:
        return itertools.islice(items, selection.limit)
    draw = random.Random(selection.seed).random
    keyed = ((draw(), position, item) for position, item in enumerate(items))
    return [item for _, _, item in (heapq.nsmallest(selection.limit, keyed) if selection.limit else sorted(keyed))]


def select_by_image(
    read: Callable[[], Iterator[Row]], selection: RowSelection, image: Sequence[str], question: Sequence[str]
) -> Iterable[list[Row]]:
    """Groups of the rows that ask one `question` of one `image`. Those name columns, and `limit` counts groups."""

    def key(number: int, row: Row) -> bytes:
        # With no model there may be no such fields, and then the usual columns tell.
        columns = image or [name for name in _IMAGE_COLUMNS if matching_columns(name, row.values)][:1]
        cells = [cell(row, name) for name in columns]
        cells = [each.tobytes() if hasattr(each, "tobytes") else _one_spelling(each) for each in cells]
        asked = [cell(row, name) for name in question] or row.values.get("prompt")
        return hashlib.sha256(repr(number if is_blank(cells) else (row.folder, cells, asked)).encode()).digest()

    keys = list(itertools.starmap(key, enumerate(read())))
    groups: dict[bytes, list[Row]] = {each: [] for each in select(dict.fromkeys(keys), selection)}
    for each, row in zip(keys, read(), strict=True):
        if each in groups:
            groups[each].append(row)
    return groups.values()


def _one_spelling(cell: Any) -> Any:
    return posixpath.normpath(as_path_text(cell)) if isinstance(cell, str) and cell.strip() else cell
