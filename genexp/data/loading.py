"""From a data spec to its examples: selecting rows, few-shot prefixes and joined predictions."""

import hashlib
import heapq
import itertools
import json
import logging
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from genexp.data.example import EmptyFieldError, Example, Renderer
from genexp.data.row import Row, cell, matching_columns
from genexp.data.sources import file_hash, read_rows
from genexp.data.spec import DataSpec, FewShot
from genexp.errors import GenexpError

log = logging.getLogger(__name__)

_JOIN_KEYS = ("image_id", "id", "index")


def iter_examples(spec: DataSpec) -> Iterator[Example]:
    """Stream the examples. Memory grows only with `shuffle`, which holds `limit` rows."""
    render = Renderer(spec)
    shots, held_out = _few_shots(spec)
    rows: Iterable[Row] = read_rows(spec, render.columns)
    if spec.prediction_path:
        rows = _with_predictions(rows, spec.prediction_path)
    if held_out:
        rows = (row for position, row in enumerate(rows) if position not in held_out)
    if spec.on_empty == "skip":
        rows = _without_empty(rows, render)
    count = 0
    for _, row in _select(rows, spec.limit, spec.shuffle, spec.seed):
        try:
            yield render(row, count, spec.prefix + shots)
        except EmptyFieldError as error:
            raise GenexpError(f"{error}. Fill it in, or set `on_empty: skip`.") from None
        count += 1
    if not count:
        raise GenexpError(f"{spec.source}: no rows")


def with_default_columns(spec: DataSpec, defaults: Mapping[str, Sequence[str]]) -> DataSpec:
    """Point each unset field at the first of its usual columns that the data has."""
    unset = {key: names for key, names in defaults.items() if getattr(spec, key) is None}
    if not unset:
        return spec
    columns = _first_columns(spec, [name for names in unset.values() for name in names])
    if spec.prediction_path:
        columns += _first_columns(DataSpec(path=spec.prediction_path), _JOIN_KEYS)
    found: dict[str, Any] = {
        key: next((name for name in names if matching_columns(name, columns)), None) for key, names in unset.items()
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
        where = {"path": shots.path, "rows": None, "name": shots.name, "split": shots.split, "format": None}
    target = shots.target or spec.target
    return replace(spec, **where, target=target, limit=shots.n, shuffle=shots.shuffle, seed=shots.seed, prediction=None)


def fingerprint(examples: Sequence[Example]) -> dict[str, str]:
    """`rows` identifies the questions and answers, and `prompts` how they were put to the model."""
    render = Renderer(examples[0].spec)
    rows, prompts = hashlib.sha256(), hashlib.sha256()
    for example in examples:
        image = file_hash(example.image) if example.image and example.image.is_file() else None
        rows.update(
            json.dumps([render.inputs(example), example.references, example.label, image], default=str).encode()
        )
        prompts.update(
            json.dumps([example.text, example.prompt, example.messages, example.choices], default=str).encode()
        )
    return {"rows": rows.hexdigest()[:16], "prompts": prompts.hexdigest()[:16]}


def correct_choice(example: Example) -> int:
    """The position of the right choice. The label may be that position, the choice's text, or a letter."""
    label, choices = example.label, example.choices
    text = str(label).strip()
    if text.isdecimal() and int(text) < len(choices):
        return int(text)
    if isinstance(label, str) and label in choices:
        return choices.index(label)
    if len(text) == 1 and 0 <= ord(text) - ord("A") < len(choices):
        return ord(text) - ord("A")
    raise GenexpError(
        f"{example.origin}: the label {label!r} is not one of the {len(choices)} choices. "
        "Give its position from 0, its letter from A, or its text."
    )


def _first_columns(spec: DataSpec, likely: Sequence[str]) -> list[str]:
    row = next(read_rows(spec, Renderer(spec).columns, likely), None)
    if row is None:
        raise GenexpError(f"{spec.source}: no rows")
    return list(row.values)


def _select(rows: Iterable[Row], limit: int | None, shuffle: bool, seed: int) -> Iterable[tuple[int, Row]]:
    """Rows with their positions in the source. A larger `limit` extends a smaller one's selection."""
    if not shuffle:
        return itertools.islice(enumerate(rows), limit)
    draw = random.Random(seed).random
    keyed = ((draw(), position, row) for position, row in enumerate(rows))
    return [(position, row) for _, position, row in (heapq.nsmallest(limit, keyed) if limit else sorted(keyed))]


def _without_empty(rows: Iterable[Row], render: Renderer) -> Iterator[Row]:
    skipped, first = 0, ""
    try:
        for row in rows:
            try:
                render(row, 0)
            except EmptyFieldError:
                skipped, first = skipped + 1, first or row.origin
            else:
                yield row
    finally:
        if skipped:
            log.warning("Skipped %d rows with an empty field; the first is %s.", skipped, first)


def _few_shots(spec: DataSpec) -> tuple[str, set[int]]:
    """The worked examples as text, and the positions they take out of the data."""
    source = few_shot_source(spec)
    if source is None:
        return "", set()
    render = Renderer(source)
    chosen = list(_select(read_rows(source, render.columns), source.limit, source.shuffle, source.seed))
    if len(chosen) != source.limit:
        raise GenexpError(f"{source.source}: `fewshot` asks for {source.limit} rows, and there are {len(chosen)}")
    delimiter = spec.fewshot.delimiter if isinstance(spec.fewshot, FewShot) else FewShot.delimiter
    text = ""
    for position, row in chosen:
        shot = render(row, position)
        answer = shot.references[0] if shot.references else shot.choices[correct_choice(shot)]
        text += f"{shot.prompt}{spec.separator}{answer}{delimiter}"
    same_rows = (source.path, source.name, source.split) == (spec.path, spec.name, spec.split)
    return text, {position for position, _ in chosen} if same_rows else set()


def _with_predictions(rows: Iterable[Row], path: str) -> Iterator[Row]:
    """Add a second file's columns to each row, matched by `image_id`, `id` or `index`."""
    columns = _first_columns(DataSpec(path=path), _JOIN_KEYS)
    key = next((name for name in _JOIN_KEYS if matching_columns(name, columns)), None)
    if key is None:
        raise GenexpError(f"{path}: needs one of the columns {_JOIN_KEYS} to match predictions to rows")
    predictions: dict[str, Row] = {}
    for row in read_rows(DataSpec(path=path), [key]):
        if predictions.setdefault(str(cell(row, key)), row) is not row:
            raise GenexpError(f"{row.origin}: a second prediction for {key} {cell(row, key)}")
    unmatched = 0
    for position, row in enumerate(rows):
        match = predictions.pop(str(position if key == "index" else cell(row, key)), None)
        if match is not None:
            yield row._replace(values={**match.values, **row.values})
        elif key == "image_id":
            unmatched += 1  # the COCO toolkit scores only the images in the results file
        else:
            raise GenexpError(f"{row.origin}: {path} has no prediction for this row")
    if predictions:
        stray = next(iter(predictions.values()))
        raise GenexpError(f"{stray.origin}: {key} {cell(stray, key)} is not in the data")
    if unmatched:
        log.warning("%d images have no prediction in %s, and are not scored.", unmatched, path)
