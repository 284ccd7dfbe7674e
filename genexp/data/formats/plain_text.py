"""Plain text as rows: one file, or parallel files that match line by line."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from genexp.core.errors import GenexpError
from genexp.data import limits
from genexp.data.formats.decoding import bounded_lines, open_text
from genexp.data.row import Row
from genexp.data.spec import FileOptions


def read_text(path: Path, options: FileOptions, wanted: Collection[str]) -> Iterator[Row]:
    """Rows with one column, `text`: each line that isn't blank, each paragraph, or the whole file as one document."""
    with open_text(path, options.encoding) as stream:
        lines: list[str] = []
        start = size = 0

        def take_sample() -> Row:
            text = "".join(lines)
            lines.clear()
            is_document = options.sample_by == "document"
            return Row({"text": text if is_document else text.removesuffix("\n")}, f"{path}, line {start}", path.parent)

        for number, line in enumerate(bounded_lines(stream, path), 1):
            ends_paragraph = not line.strip() and options.sample_by != "document"
            if not ends_paragraph:
                if not lines:
                    start, size = number, 0
                lines.append(line)
                size += len(line)
                if size > limits.MAX_ROW_CHARACTERS:
                    raise GenexpError(f"{path}, line {start}: {limits.ROW_TOO_LARGE}. Use a smaller `sample_by`.")
            if lines and (ends_paragraph or options.sample_by == "line"):
                yield take_sample()
        if lines:
            yield take_sample()


def read_parallel(path: Path, targets: Sequence[Path], options: FileOptions) -> Iterator[Row]:
    """Rows with the columns `text` and `target`. A line is skipped only if it is blank in every file."""
    paths = [path, *targets]
    for number, lines in enumerate(itertools.zip_longest(*(every_line(file, options) for file in paths)), 1):
        if not any(lines):
            continue
        if None in lines:
            longer = paths[next(position for position, line in enumerate(lines) if line)]
            raise GenexpError(f"{paths[lines.index(None)]} ends before line {number}, and {longer} goes on")
        text, *references = lines
        target = references if len(references) > 1 else references[0]
        yield Row({"text": text, "target": target}, f"{path}, line {number}", path.parent)


def every_line(path: Path, options: FileOptions) -> Iterator[str]:
    with open_text(path, options.encoding) as stream:
        yield from (line.removesuffix("\n") for line in bounded_lines(stream, path))
