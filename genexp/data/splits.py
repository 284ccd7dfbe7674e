"""`split`, in the syntax of `datasets`: a name, a slice of it, or several of those joined by a plus."""

import itertools
import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from genexp.core.errors import GenexpError, SettingError, unknown
from genexp.data.row import Row, matching_columns

_USUAL_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("validation", "valid", "val", "dev", "eval"), "validation"
)
STANDARD = frozenset(_USUAL_NAMES.values())

_PART = re.compile(r"([^\[\]]*?)\s*(?:\[\s*(-?\d[\d_]*%?)?\s*:\s*(-?\d[\d_]*%?)?\s*\])?")
_ROWS_TO_JUDGE_BY = 1000


class Part(NamedTuple):
    name: str | None
    start: str | None = None
    stop: str | None = None

    def bounds(self, count: Callable[[], int]) -> tuple[int, int | None]:
        """The rows are counted only if that is needed. Per cents round as they do in `datasets`."""
        ends = (self.start, self.stop)
        total = count() if any(each and (each[0] == "-" or each[-1] == "%") for each in ends) else 0

        def position(end: str) -> int:
            number = round(int(end[:-1]) * total / 100) if end.endswith("%") else int(end)
            return max(0, total + number) if number < 0 else number

        return position(self.start or "0"), position(self.stop) if self.stop else None


def parse_split(split: str | None) -> list[Part]:
    parts = []
    for text in (split or "").split("+"):
        match = _PART.fullmatch(text.strip())
        if not match or any(end and end.endswith("%") and abs(int(end[:-1])) > 100 for end in match.groups()[1:]):
            raise SettingError("split", f"{split!r} is not a name or a slice, such as train, train[:80%] or test[100:]")
        parts.append(Part(match[1] or None, match[2], match[3]))
    return parts


def standard_name(name: object) -> str:
    text = str(name).strip().lower()
    return _USUAL_NAMES.get(text, text)


def find_split(name: str, names: Collection[str], source: str) -> str:
    """`validation` finds `val`, unless both are there."""
    alike = [name] if name in names else [each for each in names if standard_name(each) == standard_name(name)]
    if len(alike) != 1:
        raise GenexpError(f"{source}: {unknown('split', name, names)}")
    return alike[0]


def by_split_column(rows: Iterator[Row], name: str, source: str, *, picked_already: bool) -> Iterator[Row] | None:
    """The rows whose `split` column has that name. None if there is no such column, or it means something else."""
    head = list(itertools.islice(rows, 1))
    if not head or not (columns := matching_columns("split", head[0].values)):
        return None
    head += itertools.islice(rows, _ROWS_TO_JUDGE_BY)
    seen, wanted = {standard_name(row.values.get(columns[0])) for row in head}, standard_name(name)
    is_there = name.lower() in {_spelling(row, columns[0]) for row in head}
    chosen = _with_value(itertools.chain(head, rows), columns[0], name, source, exactly=is_there)
    if picked_already:  # then the column may only say where a row once came from
        return chosen if {wanted} < seen else None
    return chosen if seen & {*STANDARD, "restval"} or wanted not in STANDARD else None


def _with_value(rows: Iterator[Row], column: str, name: str, source: str, exactly: bool) -> Iterator[Row]:
    seen: set[str] = set()
    taken = name.lower() if exactly else None
    for row in rows:
        seen.add(value := _spelling(row, column))
        if standard_name(value) == standard_name(name):
            if (taken := taken or value) == value or standard_name(name) != "validation":
                yield row
            elif taken != name.lower():
                raise GenexpError(f"{source}: the column {column!r} has both {taken} and {value}. Pick one by `where`.")
    if taken is None:
        raise GenexpError(f"{source}: in the column {column!r}, {unknown('split', name, seen)}")


def _spelling(row: Row, column: str) -> str:
    return str(row.values.get(column)).strip().lower()
