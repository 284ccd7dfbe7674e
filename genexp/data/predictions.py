"""Predictions from a second file, matched to the data's rows."""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from genexp.core.errors import GenexpError
from genexp.data.example import Example
from genexp.data.formats import format_of
from genexp.data.formats.plain_text import every_line
from genexp.data.labels import label_names
from genexp.data.row import Row, cell, matching_columns
from genexp.data.sources import read_rows
from genexp.data.spec import FileOptions, Source

log = logging.getLogger(__name__)

_KEYS = ("image_id", "id", "index")
_LINE = "line"


def key_column(path: str) -> str:
    """Return the column by which the file's predictions are matched to rows."""
    if _is_text(path):
        return _LINE
    columns = prediction_columns(path)
    key = next((name for name in _KEYS if matching_columns(name, columns)), None)
    if key is None:
        raise GenexpError(f"{path}: needs one of the columns {_KEYS} to match predictions to rows")
    is_samples_file = {"index", "prompt", "references"} <= set(columns)
    return "index" if key == "id" and is_samples_file else key  # Samples keep the rows' ids, which need not be unique.


def prediction_columns(path: str) -> list[str]:
    row = next(_saved_rows(path), None)
    if row is None:
        raise GenexpError(f"{path}: no rows")
    return list(row.values)


class Predictions:
    """A file of predictions. They are matched to rows by `image_id`, `id` or `index`, or by line in a text file.

    An `index` counts the scored examples, as in a run's samples.
    """

    def __init__(self, path: str) -> None:
        key = key_column(path)
        self._path = path
        self._key = key
        self._warned = False
        self._rows: dict[str, Row] = {}
        for row in _saved_rows(path):
            if self._rows.setdefault(str(cell(row, key)), row) is not row:
                raise GenexpError(f"{row.origin}: a second prediction for {key} {cell(row, key)}")
        self._unused = dict(self._rows)
        self._spellings = {"".join(label_names(value)): value for value in self._rows}

    def covered(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield the rows to score. As in the COCO toolkit, an image that has no prediction is left out.

        For a text file, each row gets the number of its line of predictions as its `place`.
        """
        left_out = 0
        for number, row in enumerate(rows, 1):
            if self._key == _LINE:
                self._unused.pop(str(number), None)
                yield row._replace(place=(None, number))
            elif self._key != "image_id" or self._as_saved(cell(row, self._key)) in self._rows:
                yield row
            else:
                left_out += 1
        if left_out:
            log.warning("%d images have no prediction in %s, and are not scored.", left_out, self._path)

    def skip(self, row: Row) -> None:
        """Count the prediction of a left-out row as used. An `index` counts only scored rows, so it has none."""
        if self._key != "index":
            self._unused.pop(self._as_saved(row.place[1] if self._key == _LINE else cell(row, self._key)), None)

    def _as_saved(self, value: object) -> str:
        """Return the key as the file of predictions spells it: pandas may write the id `2` as `2.0` on either side."""
        if str(value) in self._rows:
            return str(value)
        return self._spellings.get("".join(label_names(value)), str(value))

    def of(self, row: Row, example: Example) -> Row:
        """Return the saved row that holds this example's prediction."""
        by_position = {"index": example.index, _LINE: row.place[1]}
        value = self._as_saved(by_position[self._key] if self._key in by_position else cell(row, self._key))
        if value not in self._rows:
            raise GenexpError(f"{row.origin}: {self._path} has no prediction for this row")
        self._unused.pop(value, None)
        saved = self._rows[value]
        is_same = _same_question(saved, example) if self._key == "index" else True
        if is_same is None and not self._warned:
            log.warning(
                "%s can't be checked against %s, so it may answer another row. Set `prompt` to check that.",
                saved.origin,
                row.origin,
            )
            self._warned = True
        if is_same is False:
            raise GenexpError(
                f"{saved.origin} answers another prompt than {row.origin}, which has its index. "
                "Give the data the `split`, `shuffle`, `seed` and `fewshot` that the predictions were made with."
            )
        return saved

    def check_all_used(self, before_limit: Iterable[Row] | None) -> None:
        """Raise an error for a prediction that belongs to no row.

        If `limit` cut the data short, `before_limit` has all its rows. Spare predictions are then expected, except that
        a text file with more lines than the data has rows is out of step with it.
        """
        if before_limit is not None:
            if self._key != _LINE:
                return
            for _ in self.covered(itertools.islice(before_limit, len(self._rows))):
                pass  # Reading a row marks its line as used.
        for value, row in self._unused.items():
            raise GenexpError(f"{row.origin}: {self._key} {value} is not in the data")


def _is_text(path: str) -> bool:
    return Path(path).expanduser().is_file() and format_of(Path(path)) in ("text", None)


def _saved_rows(path: str) -> Iterator[Row]:
    if not _is_text(path):
        return read_rows(Source(path=path), (), _KEYS)
    lines = enumerate(every_line(Path(path).expanduser(), FileOptions()), 1)
    return (Row({_LINE: number, "prediction": line}, f"{path}, line {number}") for number, line in lines)


def _same_question(saved: Row, example: Example) -> bool | None:
    """Return whether the saved row answers this example's question, or None if that can't be told.

    The saved prompt may have shots or a template around the row's own words.
    """
    saved_prompt = saved.values.get("prompt")
    saved_image = saved.values.get("image")
    if example.image and isinstance(saved_image, str) and Path(saved_image).name != example.image.name:
        return False
    if not isinstance(saved_prompt, str) or not saved_prompt.strip():
        return True
    question = example.messages[-1]["content"] if example.messages else example.prompt or example.text
    question = question or example.row.get("prompt")
    if question:
        question = str(question).strip()
        saved_prompt = saved_prompt.strip()
        if saved_prompt.endswith(question) or question.endswith(saved_prompt):
            return True
        prompt_cells = [text for text in _text_cells(example) if text in (example.prompt or "")]
        return bool(prompt_cells) and all(_has_words(saved_prompt, text) for text in prompt_cells)
    shares_a_cell = any(_has_words(saved_prompt, text) for text in _text_cells(example))
    if "references" not in saved.values:
        return True if shares_a_cell else None
    if saved.values["references"] == list(example.references):
        return True
    # The references may have been corrected since. But a shared cell, such as a topic, does not prove that.
    return None if shares_a_cell else False


def _text_cells(example: Example) -> list[str]:
    return [value.strip() for value in example.row.values() if isinstance(value, str) and value.strip()]


def _has_words(prompt: str, words: str) -> bool:
    """Return whether the words occur in the prompt, and not as part of longer words."""
    return re.search(rf"(?<!\w){re.escape(words)}(?!\w)", prompt) is not None
