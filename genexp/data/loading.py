"""From a data spec to its examples."""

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
    shots, held_out = _few_shots(spec)
    delimiter = spec.fewshot.delimiter if isinstance(spec.fewshot, FewShot) else FewShot.delimiter
    prefix = spec.prefix + shots_as_text(shots, spec.separator, delimiter)
    answered = {question_key(shot) for shot in shots} if for_scoring else set()
    given_away: list[str] = []
    predictions = Predictions(spec.prediction_path) if spec.prediction_path else None

    def unshown() -> Iterator[Row]:
        return (row for row in read_rows(spec, render.columns) if row.place not in held_out)

    def read() -> Iterator[Row]:
        rows = predictions.covered(unshown()) if predictions else unshown()
        return _without_empty(rows, spec) if spec.on_empty == "skip" else rows

    groups: Iterable[list[Row]]
    if one_per_image and not spec.messages:
        groups = select_by_image(read, spec, render.columns_of("image"), render.columns_of("prompt"))
    else:
        groups = ([row] for row in select(read(), spec))
    count = 0
    for rows in groups:
        try:
            example = _merged([render(row, count, prefix) for row in rows])
        except EmptyFieldError as error:
            raise _explained(error, spec) from None
        if answered and question_key(example) in answered:
            given_away.append(example.origin)
            if predictions:
                predictions.skip(rows[0])
            continue
        yield render.with_prediction(example, predictions.of(rows[0], example)) if predictions else example
        count += 1
    if given_away and not count:
        raise GenexpError(f"{spec.source}: every row asks the question of a shot. Take `fewshot` from other rows.")
    if given_away:
        log.warning(
            "%d rows ask the question of a `fewshot` example, and are left out; the first is %s.",
            len(given_away),
            given_away[0],
        )
    if not count:
        raise _no_rows(spec)
    if predictions:
        predictions.check_all_used(unshown() if count + len(given_away) == spec.limit else None)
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
    elsewhere = {"prediction": prediction_columns(spec.prediction_path)} if spec.prediction_path else {}
    found: dict[str, Any] = {
        key: next((name for name in names if matching_columns(name, elsewhere.get(key, columns))), None)
        for key, names in unset.items()
    }
    return replace(spec, **found)


def few_shot_source(spec: DataSpec) -> DataSpec | None:
    """The spec of the worked examples, if there are any."""
    shots = FewShot(n=spec.fewshot) if isinstance(spec.fewshot, int) else spec.fewshot
    if shots is None or not shots.n:
        return None
    if spec.prompt is None or not (shots.target or spec.target or spec.choices):
        raise GenexpError("`fewshot` needs `prompt`, and `target` or `choices`")
    where: dict[str, Any] = {"split": shots.split or spec.split}
    if shots.path:
        where = {"path": shots.path, "rows": None, "name": shots.name, "split": shots.split, "target_path": None}
        where |= {"where": None} | ({} if shots.path == spec.path else {"revision": None, "data_files": None})
        if format_of(Path(shots.path)) != format_of(Path(spec.source)):  # then the options are for another format
            where |= dataclasses.asdict(FileOptions(encoding=spec.encoding))
    target = shots.target or spec.target
    return replace(
        spec,
        **where,
        target=target,
        limit=shots.n,
        shuffle=shots.shuffle,
        seed=shots.seed,
        prediction=None,
        streaming=spec.streaming and not shots.shuffle,
    )


def first_row(spec: DataSpec, likely: Sequence[str] = ()) -> Row:
    row = next(read_rows(spec, Renderer(spec).columns, likely), None)
    if row is None:
        raise _no_rows(spec)
    return row


def _no_rows(spec: DataSpec) -> GenexpError:
    conditions = [f" in the split {spec.split}" if spec.split else "", f" where {spec.where}" if spec.where else ""]
    return GenexpError(f"{spec.source}: no rows{''.join(conditions)}")


def _merged(examples: Sequence[Example]) -> Example:
    first, *others = examples
    for other in others:
        if other.prediction != first.prediction:
            raise GenexpError(f"{other.origin}: another prediction for the image of {first.origin}")
    return replace(first, references=tuple(text for each in examples for text in each.references)) if others else first


def _explained(error: EmptyFieldError, spec: DataSpec) -> GenexpError:
    """Skipping is advised only for a stray row. Where a field is empty throughout, something else is wrong."""
    render, head = Renderer(spec), itertools.islice(read_rows(spec, Renderer(spec).columns), _ROWS_TO_JUDGE_BY)
    empty = [_empty_field(render, row) for row in head]
    if error.advice is None and all(each and each.key == error.key for each in empty):
        formulas = format_of(Path(spec.source)) == "excel"
        cause = "If it holds formulas, open the workbook and save it." if formulas else "Does it name the right column?"
        return GenexpError(f"{error}, as in every row so far. {cause}")
    return GenexpError(f"{error}. {error.advice or 'Fill it in, or set `on_empty: skip`.'}")


def _empty_field(render: Renderer, row: Row) -> EmptyFieldError | None:
    try:
        render(row, 0)
    except EmptyFieldError as error:
        return error
    return None


def _without_empty(rows: Iterable[Row], spec: DataSpec) -> Iterator[Row]:
    render, kept, skipped = Renderer(spec), 0, 0
    first: EmptyFieldError | None = None
    try:
        for row in rows:
            if error := _empty_field(render, row):
                skipped, first = skipped + 1, first or error
            else:
                kept += 1
                yield row
    finally:
        if first and kept:
            log.warning("Skipped %d rows with an empty field; the first is %s. %s", skipped, first, first.advice or "")
    if first and not kept:
        raise _explained(first, spec)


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
