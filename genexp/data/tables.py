"""Tables with a header: delimited text and Excel workbooks. Every cell is read as text."""

import csv
import datetime
import itertools
import logging
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from genexp.data import limits
from genexp.data.row import Row, column_key
from genexp.data.spec import DataSpec
from genexp.data.text_files import bounded_lines, open_text
from genexp.errors import GenexpError, unknown

log = logging.getLogger(__name__)

Record = tuple[int, list[str]]
"""The line a record starts on, and its cells."""

_HEAD_RECORDS = 50
_DELIMITERS = ",;\t|"
_SEPARATOR_LINE = re.compile(r"sep=(.)\n")


def read_delimited(path: Path, spec: DataSpec, wanted: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(limits.MAX_ROW_CHARACTERS)
    dialect = _detect_dialect(path, spec, wanted)
    advice = " Quote cells that hold the delimiter, or set `delimiter`."
    yield from _rows(_records(path, spec, dialect), wanted, path, "line", advice)


def read_excel(path: Path, spec: DataSpec, wanted: Collection[str]) -> Iterator[Row]:
    import openpyxl

    with path.open("rb") as stream:
        try:
            workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        except (zipfile.BadZipFile, KeyError, OSError, ValueError) as error:
            raise GenexpError(f"{path}: not an .xlsx workbook ({error}). Save it as .xlsx or CSV.") from None
        yield from _rows(_sheet_records(_pick_sheet(workbook, spec, wanted, path)), wanted, path, "row")


def _detect_dialect(path: Path, spec: DataSpec, wanted: Collection[str]) -> dict[str, Any]:
    with open_text(path, spec.encoding) as stream:
        head = list(itertools.islice(bounded_lines(stream, path), 4 * _HEAD_RECORDS))
    if spec.delimiter:
        candidates = spec.delimiter.replace("\\t", "\t")
    elif head and (declared := _SEPARATOR_LINE.fullmatch(head[0])):
        candidates = declared[1]
    else:
        candidates = ("\t" if ".tsv" in path.name.lower() else "") + _DELIMITERS

    def sample(delimiter: str, **options: Any) -> list[list[str]]:
        return [cells for cells in csv.reader(head, delimiter=delimiter, **options) if _width(cells)]

    def fit(delimiter: str) -> tuple[int, int]:
        rows = sample(delimiter, skipinitialspace=True)
        header = rows[_header_position(rows, wanted)] if rows else []
        return _overlap(header, wanted), _width(header)

    delimiter = max(candidates, key=fit)
    later_cells = [cell for cells in sample(delimiter, quoting=csv.QUOTE_NONE)[:2] for cell in cells[1:]]
    dialect = {
        "delimiter": delimiter,
        "skipinitialspace": bool(later_cells) and all(cell.startswith(" ") for cell in later_cells),
    }
    quoted = spec.quoted if spec.quoted is not None else delimiter != "\t" or _tabs_are_quoted(path, spec, dialect)
    return dialect if quoted else {**dialect, "quoting": csv.QUOTE_NONE}


def _tabs_are_quoted(path: Path, spec: DataSpec, dialect: dict[str, Any]) -> bool:
    """Tab-separated files are often written with no quoting, so that a quote in them is just a character."""
    doubtful = None
    try:
        for line, cells in _records(path, spec, dialect):
            lines = "\t".join(cells).rstrip("\n").split("\n")
            if len(lines) > 1 and all(each.count("\t") == len(cells) - 1 for each in lines if each):
                doubtful = doubtful or line
    except GenexpError:
        return False
    if doubtful:
        raise GenexpError(
            f"{path}, line {doubtful}: this is either a quoted cell of several lines, or several rows with stray "
            "quotes. Set `quoted` to true or false."
        )
    return True


def _records(path: Path, spec: DataSpec, dialect: dict[str, Any]) -> Iterator[Record]:
    with open_text(path, spec.encoding) as stream:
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


def _rows(records: Iterable[Record], wanted: Collection[str], path: Path, unit: str, advice: str = "") -> Iterator[Row]:
    filled = (record for record in records if _width(record[1]))
    head = list(itertools.islice(filled, _HEAD_RECORDS))
    if not head:
        return
    position = _header_position([cells for _, cells in head], wanted)
    header_line, header = head[position]
    if position and wanted:
        log.warning("%s: the header is on %s %d; what is above it is not data.", path, unit, header_line)
    names = [name.strip() for name in header[: _width(header)]]
    for name, count in Counter(names).items():
        if count > 1 and _overlap([name], wanted):
            raise GenexpError(f"{path}, {unit} {header_line}: {count} columns are named {name!r}. Rename one.")
    for line, cells in itertools.chain(head[position + 1 :], filled):
        origin = f"{path}, {unit} {line}"
        if unit == "row":
            cells = cells + [""] * (len(names) - len(cells))  # a sheet stores no trailing empty cells
        if len(cells) < len(names) or _width(cells) > len(names):
            raise GenexpError(f"{origin}: {len(cells)} cells, but the header has {len(names)}.{advice}")
        if cells == header and len(names) > 1:
            raise GenexpError(f"{origin}: the header appears again. Remove it, or keep each table in its own file.")
        yield Row(dict(zip(names, cells, strict=False)), origin, path.parent)


def _header_position(rows: Sequence[list[str]], wanted: Collection[str]) -> int:
    """The first row that names the most wanted columns; failing that, the first as wide as the table."""
    overlaps = [_overlap(cells, wanted) for cells in rows]
    if max(overlaps):
        return overlaps.index(max(overlaps))
    usual = Counter(map(_width, rows)).most_common(1)[0][0]
    return next(position for position, cells in enumerate(rows) if _width(cells) >= usual)


def _overlap(cells: Sequence[str], wanted: Collection[str]) -> int:
    return len(set(map(column_key, cells)) & set(map(column_key, wanted)))


def _width(cells: Sequence[str]) -> int:
    """The number of cells, not counting empty ones at the end."""
    return next((position for position in range(len(cells), 0, -1) if cells[position - 1].strip()), 0)


def _pick_sheet(workbook: Any, spec: DataSpec, wanted: Collection[str], path: Path) -> Any:
    if spec.sheet is not None:
        if spec.sheet not in workbook.sheetnames:
            raise GenexpError(f"{path}: {unknown('sheet', spec.sheet, workbook.sheetnames)}")
        return workbook[spec.sheet]

    def fit(sheet: Any) -> int:
        head = itertools.islice(_sheet_records(sheet), _HEAD_RECORDS)
        return max((_overlap(cells, wanted) for _, cells in head if _width(cells)), default=-1)

    fits = [fit(sheet) for sheet in workbook.worksheets]
    best = [sheet for sheet, each in zip(workbook.worksheets, fits, strict=True) if each == max(fits)]
    if len(best) > 1 and max(fits) >= 0:
        raise GenexpError(f"{path}: the data could be on any of {[sheet.title for sheet in best]}. Set `sheet`.")
    return best[0]


def _sheet_records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # some writers record a wrong size, which would cut the table short
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield number, [_as_shown(cell.value, cell.number_format) for cell in cells]


def _as_shown(value: Any, number_format: str | None) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, int | float) and (zeros := re.fullmatch(r"0+(?:\.(0+))?", number_format or "")):
        return f"{value:0{len(zeros[0])}.{len(zeros[1] or '')}f}"
    return str(value)
