"""Parsing the `split` key, and picking a split's rows by a `split` column.

The syntax is that of `datasets`: a name, a slice such as train[:80%], or several of those joined by a plus.
"""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from genexp.core.errors import GenexpError, SettingError, unknown
from genexp.data.labels import class_names
from genexp.data.row import Row, is_blank, matching_columns

log = logging.getLogger(__name__)

_USUAL_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("validation", "valid", "val", "dev", "eval"), "validation"
)
STANDARD = frozenset(_USUAL_NAMES.values())
_RESTVAL = "restval"
"""The fourth split in Karpathy's COCO files."""

_PART = re.compile(r"([^\[\]]*?)\s*(?:\[\s*(-?\d[\d_]*%?)?\s*:\s*(-?\d[\d_]*%?)?\s*\])?")


class SplitPart(NamedTuple):
    """One term of `split`: a name, and the ends of its slice as they were typed."""

    name: str | None
    start: str | None = None
    stop: str | None = None

    def bounds(self, count: Callable[[], int]) -> tuple[int, int | None]:
        """Return (start, stop) in rows. `count` is called only if need be. Per cents round as in `datasets`."""
        ends = [end for end in (self.start, self.stop) if end]
        needs_total = any(end.startswith("-") or end.endswith("%") for end in ends)
        total = count() if needs_total else 0

        def position(end: str) -> int:
            number = round(int(end[:-1]) * total / 100) if end.endswith("%") else int(end)
            return max(0, total + number) if number < 0 else number

        return position(self.start or "0"), position(self.stop) if self.stop else None


def parse_split(split: str | None) -> list[SplitPart]:
    parts = []
    for text in (split or "").split("+"):
        match = _PART.fullmatch(text.strip())
        if not match or any(end and end.endswith("%") and abs(int(end[:-1])) > 100 for end in match.groups()[1:]):
            raise SettingError("split", f"{split!r} is not a name or a slice, such as train, train[:80%] or test[100:]")
        parts.append(SplitPart(match[1] or None, match[2], match[3]))
    return parts


def standard_name(name: object) -> str:
    """Return `train`, `validation` or `test` for their usual spellings, and any other name in lower case."""
    text = str(name).strip().lower()
    return _USUAL_NAMES.get(text, text)


def find_split(name: str, names: Collection[str], source: str) -> str:
    """Return the one of `names` that the name means: itself, or else its only synonym, as `val` for `validation`."""
    alike = (
        [name]
        if name in names
        else [candidate for candidate in names if standard_name(candidate) == standard_name(name)]
    )
    if len(alike) != 1:
        raise GenexpError(f"{source}: {unknown('split', name, names)}")
    return alike[0]


def values_to_pick(values: Iterable[object], name: str, source: str, *, picked_already: bool) -> set[str] | None:
    """Return the spellings of a `split` column's values that the name picks, or None if the column picks no rows.

    `picked_already` says that these rows are a dataset's own split of that name.
    """
    wanted = standard_name(name)
    seen = set()
    for value in values:
        spelling = _spelling(value)
        seen.add(spelling)
        if spelling == name.lower() and (len(seen) > 1 or not picked_already):
            break  # Later rows can't change the answer.
    alike = {spelling for spelling in seen if standard_name(spelling) == wanted}
    if picked_already:
        if not alike or alike == seen:
            return None  # The column only says where a row once came from.
        log.warning("%s: of its split %r, only the rows whose `split` column says so too are read.", source, name)
    if not alike:
        if wanted not in STANDARD or {standard_name(spelling) for spelling in seen} & {*STANDARD, _RESTVAL}:
            raise GenexpError(f"{source}: in the column 'split', {unknown('split', name, seen)}")
        log.warning("%s: its `split` column names no usual split, so `split: %s` reads all its rows.", source, name)
        return None
    if wanted != "validation":
        return {name.lower(), *(spelling for spelling, usual in _USUAL_NAMES.items() if usual == wanted)}
    if name.lower() in alike:
        return {name.lower()}
    if len(alike) > 1:  # MMLU has both `dev` and `val`.
        raise GenexpError(f"{source}: the column 'split' has both {' and '.join(sorted(alike))}. Name one.")
    return alike


def split_values(rows: Iterable[Row]) -> Iterator[object] | None:
    """Return the cells of the `split` column, or None if the first row has no such column."""
    rows = iter(rows)
    first = next(rows, None)
    if first is None or not matching_columns("split", first.values):
        return None
    return map(_split_cell, itertools.chain([first], rows))


def rows_with(rows: Iterable[Row], spellings: Collection[str], source: str) -> Iterator[Row]:
    """Yield the rows whose `split` cell has one of these spellings. Warn of unusual values, which may be typos."""
    strays: Counter[str] = Counter()
    for row in rows:
        spelling = _spelling(_split_cell(row))
        if spelling in spellings:
            yield row
        elif spelling not in _USUAL_NAMES and spelling != _RESTVAL:
            strays[spelling] += 1
    if strays and not _USUAL_NAMES.keys().isdisjoint(spellings):
        counts = ", ".join(f"{count:,} with {value!r}" for value, count in strays.most_common(5))
        log.warning("%s: rows whose `split` column names no usual split are not read: %s.", source, counts)


def _split_cell(row: Row) -> object:
    columns = matching_columns("split", row.values)
    value = row.values[columns[0]] if columns else None
    names = class_names(value)
    return names[value] if names and isinstance(value, int) else value


def _spelling(value: object) -> str:
    return "" if is_blank(value) else str(value).strip().lower()
