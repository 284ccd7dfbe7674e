"""What a data spec reads, and what it doesn't: its files and its columns. `mode=preview` shows this."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from genexp.core.errors import GenexpError
from genexp.data import generated, hub
from genexp.data.conditions import Condition
from genexp.data.folders import find_files
from genexp.data.formats import format_for
from genexp.data.loading import few_shot_source
from genexp.data.named_columns import columns_named_by
from genexp.data.predictions import key_column, prediction_columns
from genexp.data.rendering import FIELD_KEYS, Renderer
from genexp.data.row import Row, is_blank, matching_columns
from genexp.data.sources import local_files, read_rows, split_column_picks_rows
from genexp.data.spec import DataSpec
from genexp.data.splits import parse_split
from genexp.data.subsets import select_in_any_order

BY_DEFAULT = "by default"
_ROWS_TRIED_PER_COLUMN = 50


class FileUse(NamedTuple):
    path: str
    is_read: bool
    note: str
    """What it is read as, or why it is not read."""


class ColumnUse(NamedTuple):
    name: str
    filled_rows: int
    read_as: list[str]
    """The keys of the config that use it. Empty for a column that is not read."""


def file_uses(spec: DataSpec) -> list[FileUse]:
    """Return every file that the spec reads, and the files beside them that it leaves out."""
    uses = _files_of_source(spec)
    if shots := few_shot_source(spec):
        for use in _files_of_source(shots):
            if use.is_read:
                uses.append(use._replace(note=f"{use.note}, for `fewshot`"))
    if spec.prediction_path:
        note = f"predictions, matched by {key_column(spec.prediction_path)}"
        uses.append(FileUse(spec.prediction_path, True, note))
    read = {use.path for use in uses if use.is_read}
    return [use for use in uses if use.is_read or use.path not in read]


def column_uses(
    spec: DataSpec, also_named: Mapping[str, Iterable[str]], defaults: Iterable[str] = ()
) -> list[ColumnUse]:
    """Return every column of the selected rows.

    `also_named` maps an evaluator's own keys to the columns that they name. `defaults` lists the columns that are
    read though no key names them.
    """
    filled_rows, used_by_default = _scan(spec)
    read_as = defaultdict(list)
    for key, names in (*_named_columns(spec).items(), *also_named.items()):
        for name in names:
            for column in matching_columns(name, filled_rows):
                read_as[column].append(key)
    for name in (*used_by_default, *defaults):
        for column in matching_columns(name, filled_rows):
            read_as[column] = read_as[column] or [BY_DEFAULT]
    return [ColumnUse(column, count, list(dict.fromkeys(read_as[column]))) for column, count in filled_rows.items()]


def prediction_column_uses(spec: DataSpec, defaults: Iterable[str]) -> dict[str, str]:
    """Return what each column of the file of predictions is read as, which is nothing for one that is not read."""
    if not spec.prediction_path:
        return {}
    uses = dict.fromkeys(prediction_columns(spec.prediction_path), "")
    named = {
        BY_DEFAULT: defaults,
        "the row's key": [key_column(spec.prediction_path)],
        "prediction": columns_named_by(spec.prediction) if spec.prediction else (),
    }
    for key, names in named.items():
        for name in names:
            uses.update(dict.fromkeys(matching_columns(name, uses), key))
    return uses


def _files_of_source(spec: DataSpec) -> list[FileUse]:
    if spec.path is None:
        return [FileUse("rows", True, "inline rows")]
    if spec.path.startswith(generated.PREFIX):
        return [FileUse(spec.path, True, "generated rows")]
    if hub.is_dataset(spec):
        files = f", from {spec.data_files}" if spec.data_files else ""
        return [FileUse(spec.path, True, f"a dataset of the `datasets` library{files}")]
    sources: list[Path] = []
    left_out: dict[Path, str] = {}
    for part in parse_split(spec.split):
        listing = find_files(spec, part.name)
        sources += listing.files
        left_out |= listing.left_out
    wanted = Renderer(spec).columns
    uses = []
    for path in local_files(spec):
        if spec.target_paths:
            note = "a source per line" if path in sources else "a reference per line"
        else:
            note = str(format_for(path, spec, wanted))
        uses.append(FileUse(str(path), True, note))
    return uses + [FileUse(str(path), False, reason) for path, reason in left_out.items()]


def _named_columns(spec: DataSpec) -> dict[str, list[str]]:
    """Return the columns that each key of the spec names."""
    named = {}
    for key in (*FIELD_KEYS, "choices", "template_args"):
        value = getattr(spec, key)
        fields: tuple[str, ...] = ()
        if isinstance(value, str):
            fields = (value,)
        elif isinstance(value, tuple):
            fields = value
        named[key] = [name for field in fields for name in columns_named_by(field)]
    named["system"] = Renderer(spec).columns_of("system")
    if spec.prediction_path:
        named["prediction"] = []  # It names a column of the second file.
        key = key_column(spec.prediction_path)
        if key in ("id", "image_id"):
            named["prediction_path"] = [key]
    shots = few_shot_source(spec)
    if shots and shots.target and shots.target != spec.target and shots.path == spec.path:
        named["fewshot.target"] = list(columns_named_by(shots.target))
    if spec.where:
        named["where"] = list(columns_named_by(Condition(spec.where).template))
    if split_column_picks_rows(spec):
        named["split"] = ["split"]
    return named


def _scan(spec: DataSpec) -> tuple[Counter[str], set[str]]:
    """Return how many rows fill each column, and the columns that a conversation uses though no key names them.

    A column counts as used if the row renders differently without it. That saves keeping a list of such columns here.
    """
    render = Renderer(spec)
    filled_rows: Counter[str] = Counter()
    used_by_default: set[str] = set()
    for row in select_in_any_order(read_rows(spec, render.columns), spec):
        filled = {column: int(not is_blank(value)) for column, value in row.values.items()}
        filled_rows.update(filled)
        to_try = [column for column in filled if filled[column] and filled_rows[column] <= _ROWS_TRIED_PER_COLUMN]
        if to_try and (spec.chat or spec.messages):
            complete = _conversation_of(render, row)
            for column in set(to_try).difference(used_by_default, render.columns):
                other_cells = {name: value for name, value in row.values.items() if name != column}
                if _conversation_of(render, row._replace(values=other_cells)) != complete:
                    used_by_default.add(column)
    return filled_rows, used_by_default


def _conversation_of(render: Renderer, row: Row) -> object:
    """Return all that the model would be given of the row, or None if the row can't be rendered."""
    try:
        example = render(row, 0)
    except GenexpError:
        return None
    return example.messages, example.answer, example.tools, example.template_args, example.images
