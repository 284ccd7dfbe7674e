"""Loading the examples of a data spec: reading and selecting its rows, adding shots and predictions, and rendering."""

import dataclasses
import itertools
import logging
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from genexp import compat
from genexp.core.errors import GenexpError
from genexp.data.example import Example
from genexp.data.formats import format_of
from genexp.data.predictions import Predictions, prediction_columns
from genexp.data.rendering import EmptyFieldError, Renderer
from genexp.data.row import Row, matching_columns
from genexp.data.shots import question_key, shots_as_text
from genexp.data.sources import read_rows
from genexp.data.spec import DataSpec, FewShot, FileOptions
from genexp.data.subsets import select, select_by_image

log = logging.getLogger(__name__)
__getattr__ = compat.renamed_in(__name__)

_ROWS_TO_JUDGE_BY = 200


def iter_examples(spec: DataSpec, *, one_per_image: bool = False, for_scoring: bool = False) -> Iterator[Example]:
    """Stream the examples.

    With `one_per_image`, rows that share an image give one example all their references.
    With `for_scoring`, a row that asks a shot's question is left out, because its prompt holds its answer.
    """
    render = Renderer(spec)
    shots, shot_places = _few_shots(spec)
    delimiter = spec.fewshot.delimiter if isinstance(spec.fewshot, FewShot) else FewShot.delimiter
    prefix = spec.prefix + shots_as_text(shots, spec.separator, delimiter)
    shot_questions = {question_key(shot) for shot in shots} if for_scoring else set()
    leaked_origins: list[str] = []
    predictions = Predictions(spec.prediction_path) if spec.prediction_path else None

    def rows_without_shots() -> Iterator[Row]:
        return (row for row in read_rows(spec, render.columns) if row.place not in shot_places)

    def usable_rows() -> Iterator[Row]:
        rows = predictions.covered(rows_without_shots()) if predictions else rows_without_shots()
        return _without_empty(rows, spec) if spec.on_empty == "skip" else rows

    groups: Iterable[list[Row]]
    if one_per_image and not spec.messages:
        groups = select_by_image(usable_rows, spec, render.columns_of("image"), render.columns_of("prompt"))
    else:
        groups = ([row] for row in select(usable_rows(), spec))
    count = 0
    for rows in groups:
        try:
            example = _merged([render(row, count, prefix) for row in rows])
        except EmptyFieldError as error:
            raise _explained(error, spec) from None
        if shot_questions and question_key(example) in shot_questions:
            leaked_origins.append(example.origin)
            if predictions:
                predictions.skip(rows[0])
            continue
        if predictions:
            example = render.with_prediction(example, predictions.of(rows[0], example))
        yield example
        count += 1
    if leaked_origins and not count:
        raise GenexpError(f"{spec.source}: every row asks the question of a shot. Take `fewshot` from other rows.")
    if leaked_origins:
        log.warning(
            "%d rows ask the question of a `fewshot` example, and are left out; the first is %s.",
            len(leaked_origins),
            leaked_origins[0],
        )
    if not count:
        raise _no_rows(spec)
    if predictions:
        stopped_at_limit = count + len(leaked_origins) == spec.limit
        predictions.check_all_used(rows_without_shots() if stopped_at_limit else None)
    for (key, column), rows_affected in render.empty_cells.items():
        log.warning(
            "%s: in %d rows the column %r is empty, so `%s` goes without it.", spec.source, rows_affected, column, key
        )


def with_default_columns(spec: DataSpec, defaults: Mapping[str, Sequence[str]]) -> DataSpec:
    """Point each unset field at the first of its usual columns that the data has."""
    unset = {key: names for key, names in defaults.items() if getattr(spec, key) is None}
    if not unset:
        return spec
    columns = list(first_row(spec, [name for names in unset.values() for name in names]).values)
    saved_columns = prediction_columns(spec.prediction_path) if spec.prediction_path else columns
    fields: dict[str, Any] = {}
    for key, names in unset.items():
        available = saved_columns if key == "prediction" else columns
        fields[key] = next((name for name in names if matching_columns(name, available)), None)
    return replace(spec, **fields)


def few_shot_source(spec: DataSpec) -> DataSpec | None:
    """Return the spec that reads the worked examples, or None if there are none."""
    shots = FewShot(n=spec.fewshot) if isinstance(spec.fewshot, int) else spec.fewshot
    if shots is None or not shots.n:
        return None
    if spec.prompt is None or not (shots.target or spec.target or spec.choices):
        raise GenexpError("`fewshot` needs `prompt`, and `target` or `choices`")
    overrides: dict[str, Any] = {"split": shots.split or spec.split}
    if shots.path:
        overrides = {"path": shots.path, "rows": None, "name": shots.name, "split": shots.split, "target_path": None}
        overrides["where"] = None
        if shots.path != spec.path:
            overrides |= {"revision": None, "data_files": None}
        if format_of(Path(shots.path)) != format_of(Path(spec.source)):
            # The data's file options are for another format, so reset all but the encoding.
            overrides |= dataclasses.asdict(FileOptions(encoding=spec.encoding))
    target = shots.target or spec.target
    return replace(
        spec,
        **overrides,
        target=target,
        chosen=None,
        rejected=None,
        limit=shots.n,
        shuffle=shots.shuffle,
        seed=shots.seed,
        prediction=None,
        streaming=spec.streaming and not shots.shuffle,
    )


def first_row(spec: DataSpec, likely: Sequence[str] = ()) -> Row:
    """Return the first row before any shuffle. The `likely` columns help to find a table's header."""
    row = next(read_rows(spec, Renderer(spec).columns, likely), None)
    if row is None:
        raise _no_rows(spec)
    return row


def _no_rows(spec: DataSpec) -> GenexpError:
    conditions = [f" in the split {spec.split}" if spec.split else "", f" where {spec.where}" if spec.where else ""]
    return GenexpError(f"{spec.source}: no rows{''.join(conditions)}")


def _merged(examples: Sequence[Example]) -> Example:
    """Return the first example, with the references of all the examples. They share an image."""
    first, *duplicates = examples
    for duplicate in duplicates:
        if duplicate.prediction != first.prediction:
            raise GenexpError(f"{duplicate.origin}: another prediction for the image of {first.origin}")
    return (
        replace(first, references=tuple(text for example in examples for text in example.references))
        if duplicates
        else first
    )


def _explained(error: EmptyFieldError, spec: DataSpec) -> GenexpError:
    """Return the error with advice. Skipping is advised only if some of the first rows have the field filled in."""
    render = Renderer(spec)
    head = itertools.islice(read_rows(spec, render.columns), _ROWS_TO_JUDGE_BY)
    row_errors = [_empty_field(render, row) for row in head]
    if error.advice is None and all(row_error and row_error.key == error.key for row_error in row_errors):
        is_workbook = format_of(Path(spec.source)) == "excel"
        cause = (
            "If it holds formulas, open the workbook and save it." if is_workbook else "Does it name the right column?"
        )
        return GenexpError(f"{error}, as in every row so far. {cause}")
    return GenexpError(f"{error}. {error.advice or 'Fill it in, or set `on_empty: skip`.'}")


def _empty_field(render: Renderer, row: Row) -> EmptyFieldError | None:
    try:
        render(row, 0)
    except EmptyFieldError as error:
        return error
    return None


def _without_empty(rows: Iterable[Row], spec: DataSpec) -> Iterator[Row]:
    """Yield the rows that have no empty field, and warn of the others. It is an error if none is left."""
    render = Renderer(spec)
    kept = skipped = 0
    first_error: EmptyFieldError | None = None
    try:
        for row in rows:
            if error := _empty_field(render, row):
                skipped += 1
                first_error = first_error or error
            else:
                kept += 1
                yield row
    finally:
        # This also runs when `limit` stops the reading early.
        if first_error and kept:
            log.warning(
                "Skipped %d rows with an empty field; the first is %s. %s",
                skipped,
                first_error,
                first_error.advice or "",
            )
    if first_error and not kept:
        raise _explained(first_error, spec)


def _few_shots(spec: DataSpec) -> tuple[list[Example], set[Hashable]]:
    """Return the worked examples, and the places of their rows."""
    source = few_shot_source(spec)
    if source is None:
        return [], set()
    render = Renderer(source)
    rows = read_rows(source, render.columns)
    chosen = list(select(_without_empty(rows, source) if spec.on_empty == "skip" else rows, source))
    if len(chosen) != source.limit:
        raise GenexpError(f"{source.source}: `fewshot` asks for {source.limit} rows, and there are {len(chosen)}")
    return [render(row, position) for position, row in enumerate(chosen)], {row.place for row in chosen}
