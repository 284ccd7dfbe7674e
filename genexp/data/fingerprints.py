"""Identifying data: a hash of an evaluator's examples, and the rows that two specs share."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from genexp.data.example import Example
from genexp.data.rendering import Renderer
from genexp.data.row import Row
from genexp.data.sources import file_hash, local_files, read_rows
from genexp.data.spec import DataSpec
from genexp.data.subsets import select


def fingerprint(examples: Sequence[Example]) -> dict[str, str]:
    """`rows` identifies the questions and answers, and `prompts` how they were put to the model."""
    render = Renderer(examples[0].spec)
    rows, prompts = hashlib.sha256(), hashlib.sha256()
    for example in examples:
        image = file_hash(example.image) if example.image and example.image.is_file() else None
        for more in example.more_images:
            rows.update(file_hash(more).encode() if more.is_file() else b"")
        rows.update(
            json.dumps([render.inputs(example), example.references, example.label, image], default=str).encode()
        )
        prompts.update(
            json.dumps([example.text, example.prompt, example.messages, example.choices], default=str).encode()
        )
    return {"rows": rows.hexdigest()[:16], "prompts": prompts.hexdigest()[:16]}


def shared_rows(training: DataSpec, held_out: DataSpec) -> int:
    """How many of the second spec's rows the first one reads too, from the same place."""
    files = [set(map(Path.resolve, local_files(each))) for each in (training, held_out)]
    same_path = training.path is not None and training.path == held_out.path and not any(files)
    if not (files[0] & files[1] or same_path):
        return 0
    places = {row.place for row in _selected(held_out)}
    return len(places.intersection(row.place for row in _selected(training)))


def _selected(spec: DataSpec) -> Iterator[Row]:
    rows = read_rows(spec, Renderer(spec).columns)
    return iter(select(rows, replace(spec, shuffle=spec.shuffle and bool(spec.limit))))
