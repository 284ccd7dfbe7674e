"""Finding a table's header and naming its cells, for delimited text and workbooks alike."""

import itertools
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from genexp.core.errors import GenexpError
from genexp.data import limits
from genexp.data.row import Row, column_key
from genexp.data.spec import FileOptions

log = logging.getLogger(__name__)

Record = tuple[int, list[str]]
"""The line a record starts on, and its cells."""

HEAD_RECORDS = 50


def table_rows(
    records: Iterable[Record], path: Path, options: FileOptions, wanted: Collection[str], unit: Literal["line", "row"]
) -> Iterator[Row]:
    """Yield the records below the header as rows. `unit` is `line` for a text file and `row` for a workbook."""
    filled = (record for record in records if width(record[1]))
    head = list(itertools.islice(filled, HEAD_RECORDS))
    if not head:
        return
    if options.columns:
        names = list(options.columns)
        header_position = -1  # There is no header, so the data starts at the first record.
        if overlap(head[0][1], names) == len(names):
            raise GenexpError(f"{path}, {unit} {head[0][0]}: this is a header already. Unset `columns`.")
    else:
        header_position = _header_position(head, wanted)
        names = _names(head[header_position], f"{path}, {unit}", wanted)
        if header_position and wanted:
            log.warning(
                "%s: the header is on %s %d; what is above it is not data.", path, unit, head[header_position][0]
            )
    for line, cells in itertools.chain(head[header_position + 1 :], filled):
        origin = f"{path}, {unit} {line}"
        if unit == "row":
            cells = cells + [""] * (len(names) - len(cells))  # a sheet stores no trailing empty cells
        if len(cells) < len(names) or width(cells) > len(names):
            named = "`columns`" if options.columns else "the header"
            advice = " Quote cells that hold the delimiter, or set `delimiter`." if unit == "line" else ""
            raise GenexpError(f"{origin}: {len(cells)} cells, but {named} has {len(names)}.{advice}")
        if header_position >= 0 and cells == head[header_position][1] and len(names) > 1:
            raise GenexpError(f"{origin}: the header appears again. Remove it, or keep each table in its own file.")
        if sum(map(len, cells)) > limits.MAX_ROW_CHARACTERS:
            raise GenexpError(f"{origin}: {limits.ROW_TOO_LARGE}")
        yield Row(dict(zip(names, cells, strict=False)), origin, path.parent, table=True)


def likeliest_header(rows: Sequence[list[str]], wanted: Collection[str]) -> int:
    """Return the position of the first row that names the most wanted columns, or else the first of full width."""
    overlaps = [overlap(cells, wanted) for cells in rows]
    if max(overlaps):
        return overlaps.index(max(overlaps))
    usual = Counter(map(width, rows)).most_common(1)[0][0]
    return next(position for position, cells in enumerate(rows) if width(cells) >= usual)


def overlap(cells: Sequence[str], wanted: Collection[str]) -> int:
    """Return how many of the wanted columns these cells name."""
    return len(set(map(column_key, cells)) & set(map(column_key, wanted)))


def width(cells: Sequence[str]) -> int:
    """The number of cells, not counting empty ones at the end."""
    return next((position for position in range(len(cells), 0, -1) if cells[position - 1].strip()), 0)


def _header_position(head: Sequence[Record], wanted: Collection[str]) -> int:
    """Return the header's position among the first records.

    A data cell may happen to hold a column's name, so a single match counts only if the rows above look like a title.
    """
    rows = [cells for _, cells in head]
    position = likeliest_header(rows, wanted)
    if not position or overlap(rows[position], wanted) > 1:
        return position
    line_above, above = head[position - 1]
    after_blank_line = head[position][0] > line_above + 1 + sum(cell.count("\n") for cell in above)
    narrower = all(width(cells) < width(rows[position]) for cells in rows[:position])
    is_title = (
        narrower
        or (after_blank_line and position == 1)
        or (after_blank_line and width(rows[0]) < width(rows[position]))
    )
    return position if is_title else likeliest_header(rows, ())


def _names(header: Record, where: str, wanted: Collection[str]) -> list[str]:
    """Return the header's column names. It is an error if a wanted one appears twice."""
    line, cells = header
    names = [name.strip() for name in cells[: width(cells)]]
    for name, count in Counter(names).items():
        if count > 1 and overlap([name], wanted):
            raise GenexpError(
                f"{where} {line}: {count} columns are named {name!r}. "
                "Rename one or, if the table has no header, set `columns`."
            )
    return names
