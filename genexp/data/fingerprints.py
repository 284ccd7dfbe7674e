"""Identifying data: a hash of an evaluator's examples, and the rows that two specs share."""

import hashlib
import json
from collections.abc import Iterator, Sequence

from genexp.data.example import Example
from genexp.data.rendering import Renderer
from genexp.data.row import Row
from genexp.data.sources import file_hash, local_files, read_rows
from genexp.data.spec import DataSpec
from genexp.data.subsets import select_in_any_order


def fingerprint(examples: Sequence[Example]) -> dict[str, str]:
    """Return two hashes: `rows` of the questions and answers, and `prompts` of how they were put to the model."""
    render = Renderer(examples[0].spec)
    rows, prompts = hashlib.sha256(), hashlib.sha256()
    for example in examples:
        image_hash = file_hash(example.image) if example.image and example.image.is_file() else None
        for further_image in example.more_images:
            rows.update(file_hash(further_image).encode() if further_image.is_file() else b"")
        rows.update(
            json.dumps([render.inputs(example), example.references, example.label, image_hash], default=str).encode()
        )
        prompts.update(
            json.dumps([example.text, example.prompt, example.messages, example.choices], default=str).encode()
        )
    return {"rows": rows.hexdigest()[:16], "prompts": prompts.hexdigest()[:16]}


def shared_rows(training: DataSpec, held_out: DataSpec) -> int:
    """Return how many of the held-out rows are also training rows: the same row of the same file or dataset."""
    training_files = {path.resolve() for path in local_files(training)}
    held_out_files = {path.resolve() for path in local_files(held_out)}
    has_local_files = bool(training_files or held_out_files)
    same_dataset = training.path is not None and training.path == held_out.path and not has_local_files
    if not (training_files & held_out_files or same_dataset):
        return 0
    places = {row.place for row in _selected(held_out)}
    return len(places.intersection(row.place for row in _selected(training)))


def _selected(spec: DataSpec) -> Iterator[Row]:
    rows = read_rows(spec, Renderer(spec).columns)
    return iter(select_in_any_order(rows, spec))
