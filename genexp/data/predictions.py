"""Predictions from a second file, matched to the data's rows."""

import logging
from collections.abc import Iterable, Iterator

from genexp.data.row import Row, cell, matching_columns
from genexp.data.sources import read_rows
from genexp.data.spec import DataSpec
from genexp.errors import GenexpError

log = logging.getLogger(__name__)

_KEYS = ("image_id", "id", "index")


def first_prediction(path: str) -> Row:
    row = next(read_rows(DataSpec(path=path), (), _KEYS), None)
    if row is None:
        raise GenexpError(f"{path}: no rows")
    return row


class Predictions:
    """Rows by `image_id`, by `id`, or by `index`, which is an example's position as in a run's samples."""

    def __init__(self, path: str) -> None:
        columns = list(first_prediction(path).values)
        key = next((name for name in _KEYS if matching_columns(name, columns)), None)
        if key is None:
            raise GenexpError(f"{path}: needs one of the columns {_KEYS} to match predictions to rows")
        self._path, self._key = path, key
        self._rows: dict[str, Row] = {}
        for row in read_rows(DataSpec(path=path), [key]):
            if self._rows.setdefault(str(cell(row, key)), row) is not row:
                raise GenexpError(f"{row.origin}: a second prediction for {key} {cell(row, key)}")
        self._unused = dict(self._rows)

    def covered(self, rows: Iterable[Row]) -> Iterator[Row]:
        """As in the COCO toolkit, only the images in the results file are scored."""
        left_out = 0
        for row in rows:
            if self._key != "image_id" or str(cell(row, self._key)) in self._rows:
                yield row
            else:
                left_out += 1
        if left_out:
            log.warning("%d images have no prediction in %s, and are not scored.", left_out, self._path)

    def of(self, row: Row, index: int) -> Row:
        value = str(index if self._key == "index" else cell(row, self._key))
        if value not in self._rows:
            raise GenexpError(f"{row.origin}: {self._path} has no prediction for this row")
        self._unused.pop(value, None)
        return self._rows[value]

    def check_all_used(self) -> None:
        for value, row in self._unused.items():
            raise GenexpError(f"{row.origin}: {self._key} {value} is not in the data")
