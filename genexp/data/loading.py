"""From a data spec to its examples: selecting rows, and few-shot prefixes."""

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
from genexp.data.predictions import Predictions, first_prediction
from genexp.data.row import Row, matching_columns
from genexp.data.sources import file_hash, read_rows
from genexp.data.spec import DataSpec, FewShot
from genexp.errors import GenexpError

log = logging.getLogger(__name__)


def iter_examples(spec: DataSpec) -> Iterator[Example]:
    """Stream the examples. Memory grows only with `shuffle`, which holds `limit` rows."""
    render = Renderer(spec)
    shots, held_out = _few_shots(spec)
    rows: Iterable[Row] = read_rows(spec, render.columns)
    if held_out:
        rows = (row for position, row in enumerate(rows) if position not in held_out)
    if predictions := spec.prediction_path and Predictions(spec.prediction_path):
        rows = predictions.covered(rows)
    if spec.on_empty == "skip":
        rows = _without_empty(rows, render)
    count = 0
    for _, row in _select(rows, spec.limit, spec.shuffle, spec.seed):
        try:
            example = render(row, count, spec.prefix + shots)
        except EmptyFieldError as error:
            raise GenexpError(f"{error}. Fill it in, or set `on_empty: skip`.") from None
        yield render.with_prediction(example, predictions.of(row, count)) if predictions else example
        count += 1
    if not count:
        raise GenexpError(f"{spec.source}: no rows")
    if predictions and count != spec.limit:
        predictions.check_all_used()


def with_default_columns(spec: DataSpec, defaults: Mapping[str, Sequence[str]]) -> DataSpec:
    """Point each unset field at the first of its usual columns that the data has."""
    unset = {key: names for key, names in defaults.items() if getattr(spec, key) is None}
    if not unset:
        return spec
    columns = _first_columns(spec, [name for names in unset.values() for name in names])
    elsewhere = {"prediction": list(first_prediction(spec.prediction_path).values)} if spec.prediction_path else {}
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
    position = int(text) if text.isdecimal() else ord(text) - ord("A") if len(text) == 1 else -1
    readings = {position} if 0 <= position < len(choices) else set()
    if isinstance(label, str) and label in choices:
        readings.add(choices.index(label))
    if len({choices[each] for each in readings}) > 1:
        raise GenexpError(
            f"{example.origin}: the label {label!r} is one choice's text, and another's position or letter. "
            "Make `label` a template that yields the position as a number, such as {{ label | int }}."
        )
    if readings:
        return position if position in readings else readings.pop()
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
