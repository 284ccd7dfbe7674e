"""Tables in text files, with whichever delimiter and quoting they were saved with."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from genexp.core.errors import GenexpError
from genexp.data import limits
from genexp.data.formats.decoding import bounded_lines, open_text
from genexp.data.formats.tables import HEAD_RECORDS, Record, likeliest_header, overlap, table_rows, width
from genexp.data.row import Row
from genexp.data.spec import FileOptions

_DELIMITERS = ",;\t|"
_SEPARATOR_LINE = re.compile(r"sep=(.)\n")


def read_delimited(path: Path, options: FileOptions, wanted: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(limits.MAX_ROW_CHARACTERS)
    records = _records(path, options, _detect_dialect(path, options, wanted))
    yield from table_rows(records, path, options, wanted, unit="line")


def _detect_dialect(path: Path, options: FileOptions, wanted: Collection[str]) -> dict[str, Any]:
    """Return the arguments for `csv.reader`. The delimiter is the one that gives the best header."""
    with open_text(path, options.encoding) as stream:
        head = list(itertools.islice(bounded_lines(stream, path), 4 * HEAD_RECORDS))
    if options.delimiter:
        candidates = options.delimiter.replace("\\t", "\t")
    elif head and (declared := _SEPARATOR_LINE.fullmatch(head[0])):
        candidates = declared[1]
    else:
        candidates = ("\t" if ".tsv" in path.name.lower() else "") + _DELIMITERS

    def sample(delimiter: str, **dialect: Any) -> list[list[str]]:
        return [cells for cells in csv.reader(head, delimiter=delimiter, **dialect) if width(cells)]

    def fit(delimiter: str) -> tuple[int, int]:
        rows = sample(delimiter, skipinitialspace=True)
        if options.columns:
            return sum(len(cells) == len(options.columns) for cells in rows), 0
        header = rows[likeliest_header(rows, wanted)] if rows else []
        return overlap(header, wanted), width(header)

    delimiter = max(candidates, key=fit)
    records = sample(delimiter, quoting=csv.QUOTE_NONE)
    if records and not options.columns:
        records = records[likeliest_header(records, wanted) :]
    dialect = {"delimiter": delimiter, "skipinitialspace": _has_spaces_after_delimiters(records, options)}
    quoted = options.quoted
    if quoted is None:
        quoted = delimiter != "\t" or _tabs_are_quoted(path, options, dialect)
    return dialect if quoted else {**dialect, "quoting": csv.QUOTE_NONE}


def _has_spaces_after_delimiters(records: list[list[str]], options: FileOptions) -> bool:
    """Return whether cells are written as `a, b`, judging by the first two records.

    Under a header with such spaces, one in the next record is enough, since a quoted cell may go without.
    """
    spaced = [[cell.startswith(" ") for cell in cells[1:]] for cells in records[:2]]
    if not spaced or not spaced[0] or not all(spaced[0]):
        return False
    return len(spaced) == 1 or (all(spaced[1]) if options.columns else any(spaced[1]))


def _tabs_are_quoted(path: Path, options: FileOptions, dialect: dict[str, Any]) -> bool:
    """Return whether a tab-separated file uses quoting. In many, a quote is just a character."""
    ambiguous_line = None
    try:
        for line, cells in _records(path, options, dialect):
            lines = "\t".join(cells).rstrip("\n").split("\n")
            if len(lines) > 1 and all(text.count("\t") == len(cells) - 1 for text in lines if text):
                ambiguous_line = ambiguous_line or line
    except GenexpError:
        return False
    if ambiguous_line:
        raise GenexpError(
            f"{path}, line {ambiguous_line}: this is either a quoted cell of several lines, or several rows with stray "
            "quotes. Set `quoted` to true or false."
        )
    return True


def _records(path: Path, options: FileOptions, dialect: dict[str, Any]) -> Iterator[Record]:
    with open_text(path, options.encoding) as stream:
        reader = csv.reader(bounded_lines(stream, path), strict=True, **dialect)
        line = 1
        try:
            for cells in reader:
                if not (line == 1 and cells[:1] == ["sep="]):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            problem = f"malformed row ({error}). Look for a stray or unclosed quote."
            raise GenexpError(
                f"{path}, line {line}: {limits.ROW_TOO_LARGE if 'limit' in str(error) else problem}"
            ) from None
