"""Excel workbooks, from the sheet that has the wanted columns."""

import itertools
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from genexp.core.errors import GenexpError, describe, unknown
from genexp.data import limits
from genexp.data.formats.excel_cells import as_shown
from genexp.data.formats.tables import HEAD_RECORDS, Record, overlap, table_rows, width
from genexp.data.row import BadCell, Row
from genexp.data.spec import FileOptions


def read_excel(path: Path, options: FileOptions, wanted: Collection[str]) -> Iterator[Row]:
    with path.open("rb") as stream:
        sheet = _pick_sheet(_open_workbook(stream, path), options, wanted, path)
        yield from table_rows(_records(sheet, path), path, options, wanted, unit="row")


def _open_workbook(stream: IO[bytes], path: Path) -> Any:
    import openpyxl

    try:
        expanded = sum(member.file_size for member in zipfile.ZipFile(stream).infolist())
        if expanded <= limits.most_expanded_bytes(path.stat().st_size):
            return openpyxl.load_workbook(stream, read_only=True, data_only=True)
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise GenexpError(f"{path}: not an .xlsx workbook ({error}). Save it as .xlsx or CSV.") from None
    raise GenexpError(f"{path}: expands to over {limits.MAX_EXPANSION} times its size, the limit. Save it as CSV.")


def _pick_sheet(workbook: Any, options: FileOptions, wanted: Collection[str], path: Path) -> Any:
    """Return the sheet that `sheet` names, or else the one whose header has the most wanted columns."""
    if options.sheet is not None:
        if options.sheet not in workbook.sheetnames:
            raise GenexpError(f"{path}: {unknown('sheet', options.sheet, workbook.sheetnames)}")
        return workbook[options.sheet]

    def fit(sheet: Any) -> int:
        """Return the most wanted columns that one of the first rows names, or -1 for an empty sheet."""
        head = itertools.islice(_records(sheet, path), HEAD_RECORDS)
        return max((overlap(cells, wanted) for _, cells in head if width(cells)), default=-1)

    fits = [fit(sheet) for sheet in workbook.worksheets]
    best = [sheet for sheet, sheet_fit in zip(workbook.worksheets, fits, strict=True) if sheet_fit == max(fits)]
    if len(best) > 1 and max(fits) >= 0:
        raise GenexpError(f"{path}: the data could be on any of {[sheet.title for sheet in best]}. Set `sheet`.")
    return best[0]


def _records(sheet: Any, path: Path) -> Iterator[Record]:
    sheet.reset_dimensions()  # some writers record a wrong size, which would cut the table short
    number = cell_count = 0
    try:
        for number, cells in enumerate(sheet.iter_rows(), 1):
            cell_count += len(cells)
            if number > limits.MAX_SHEET_ROWS or cell_count > limits.MAX_SHEET_CELLS:
                break
            yield number, list(map(_text, cells))
        else:
            return
    except Exception as error:
        raise GenexpError(f"{path}, row {number + 1}: the sheet is damaged. {describe(error)}") from None
    raise GenexpError(
        f"{path}, row {number}: the sheet is over the limit of {limits.MAX_SHEET_ROWS:,} rows "
        f"or {limits.MAX_SHEET_CELLS:,} cells"
    )


def _text(cell: Any) -> str:
    if cell.value is None:
        return ""
    if cell.data_type == "e":
        return BadCell(f"shows the error {cell.value}")
    return as_shown(cell.value, cell.number_format or "General")
