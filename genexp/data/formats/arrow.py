"""Parquet and Arrow files, a few rows at a time."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from genexp.core.errors import GenexpError
from genexp.data import limits
from genexp.data.labels import with_class_names
from genexp.data.row import Row, numbered
from genexp.data.spec import FileOptions

_BATCH_ROWS = 64


def read_parquet(path: Path, options: FileOptions, wanted: Collection[str]) -> Iterator[Row]:
    from pyarrow.parquet import ParquetFile

    with _readable(path, "Parquet"), ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            if group.total_byte_size > limits.MAX_ROW_CHARACTERS * max(1, group.num_rows):
                raise GenexpError(f"{path}: {limits.ROW_TOO_LARGE}")
        yield from _rows(file.iter_batches(batch_size=_BATCH_ROWS), file.schema_arrow, path)


def read_arrow(path: Path, options: FileOptions, wanted: Collection[str]) -> Iterator[Row]:
    """Read Arrow's stream format, which `datasets` writes, or its file format, also known as Feather."""
    import pyarrow

    with _readable(path, "Arrow"), pyarrow.memory_map(str(path)) as source:
        if source.read_at(min(6, source.size()), 0) == b"ARROW1":
            reader = pyarrow.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = batches = pyarrow.ipc.open_stream(source)
        yield from _rows(batches, reader.schema, path)


def _rows(batches: Iterable[Any], schema: Any, path: Path) -> Iterator[Row]:
    parts = (batch.slice(start, _BATCH_ROWS) for batch in batches for start in range(0, len(batch), _BATCH_ROWS))
    # `datasets` keeps the names of a column's classes in the schema.
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    rows = (values for part in parts for values in part.to_pylist())
    return numbered(with_class_names(rows, features), str(path), path.parent, columnar=True)


@contextmanager
def _readable(path: Path, kind: str) -> Iterator[None]:
    """Turn the errors of reading the file into one that names it."""
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise GenexpError(f"{path}: not a readable {kind} file: {error}") from None
