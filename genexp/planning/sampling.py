"""Sizing a dataset in bounded time: how many rows it has, and a random sample of them."""

import itertools
import random
import time
from dataclasses import replace
from typing import NamedTuple

import pyarrow.parquet

from genexp.data import hub
from genexp.data.example import Example
from genexp.data.loading import iter_examples
from genexp.data.row import matching_columns
from genexp.data.sources import local_files, split_column_picks_rows
from genexp.data.spec import DataSpec
from genexp.data.splits import parse_split

SAMPLE_ROWS = 2000
_BYTES_TO_COUNT_LINES_IN = 1 << 28


class Survey(NamedTuple):
    rows: int
    is_lower_bound: bool
    """Whether reading had to stop early, in data that doesn't tell its size."""
    was_read_whole: bool
    sample: list[Example]
    """Up to `SAMPLE_ROWS` of the rows that were read, in random order."""
    longest: Example
    """Of the rows that were read, the one with the most characters."""


def survey(spec: DataSpec, seconds: float) -> Survey:
    """Read the rows for about this long. Of a shuffled `limit` the first rows are read, since any others need all."""
    examples = iter_examples(replace(spec, shuffle=False))
    longest = next(examples)  # A download happens here, and is not timed.
    most_characters = _characters(longest)
    sample, rows = [longest], 1
    generator = random.Random(0)
    deadline = time.monotonic() + seconds
    was_read_whole = True
    for example in examples:
        rows += 1
        if len(sample) < SAMPLE_ROWS:
            sample.append(example)
        elif (place := generator.randrange(rows)) < SAMPLE_ROWS:
            sample[place] = example
        if (characters := _characters(example)) > most_characters:
            longest, most_characters = example, characters
        if rows > SAMPLE_ROWS and time.monotonic() > deadline:
            was_read_whole = False
            break
    generator.shuffle(sample)
    stated_rows = None if was_read_whole else _rows_without_reading(spec, longest)
    if stated_rows:
        rows = min(stated_rows, spec.limit or stated_rows)
    return Survey(rows, not (was_read_whole or stated_rows), was_read_whole, sample, longest)


def _characters(example: Example) -> int:
    texts = (example.text, example.text_pair, example.prompt, example.messages, example.answer, example.tools)
    return sum(len(str(text)) for text in itertools.chain(texts, example.references) if text)


def _rows_without_reading(spec: DataSpec, example: Example) -> int | None:
    """Return the size of a dataset, of Parquet files or of JSON Lines. Return None if only reading would tell."""
    has_other_splits = matching_columns("split", example.row) and split_column_picks_rows(spec)
    if spec.where or spec.streaming or spec.path is None or has_other_splits:
        return None
    parts = parse_split(spec.split)
    if hub.is_dataset(spec):
        sizes = [hub.row_count(hub.load_split(spec, part.name)) for part in parts]
    else:
        files = local_files(spec)
        if len(parts) > 1 or not files or not {path.suffix for path in files} <= {".parquet", ".jsonl"}:
            return None
        parquet_rows = sum(pyarrow.parquet.read_metadata(path).num_rows for path in files if path.suffix == ".parquet")
        line_files = [path for path in files if path.suffix == ".jsonl"]
        lines = 0.0
        for path in line_files:
            with path.open("rb") as file:
                start = file.read(_BYTES_TO_COUNT_LINES_IN // len(line_files))
            lines += start.count(b"\n") * path.stat().st_size / max(1, len(start))
        sizes = [parquet_rows + round(lines)]
    return sum(len(range(size)[slice(*part.bounds(size.__int__))]) for part, size in zip(parts, sizes, strict=True))
