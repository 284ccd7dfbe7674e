"""Finding the data files that a path names: a file, a folder or a glob. docs/data.md states the rules."""

import glob
import itertools
import logging
import mimetypes
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

from genexp.core.errors import GenexpError, unknown
from genexp.data.formats import FORMATS, format_of, uncompressed_name
from genexp.data.row import Row, matching_columns
from genexp.data.spec import FileOptions, Location
from genexp.data.splits import STANDARD, standard_name

log = logging.getLogger(__name__)

_HIDDEN = (".", "~$", "__MACOSX")
_DOCUMENT_NAMES = ("readme", "license", "licence")
_DESCRIPTION_NAMES = ("metadata", "dataset_info", "dataset_infos")
_WRITTEN_BY_MODELS = {
    word + plural
    for word in ("prediction", "pred", "output", "result", "generation", "submission")
    for plural in ("", "s")
}
# The end of a shard's name, such as "-00000-of-00004", "_part2" or a hexadecimal hash.
_SHARD = re.compile(r"([-_. ]*(part|shard|chunk|of)?[-_. ]*(?<![a-z])(\d+|(?=\D*\d)[0-9a-f]{16,}))+$")


@dataclass
class FoundFiles:
    """The files to read, and those that were left out."""

    files: list[Path]
    by_split: bool = False
    """Whether the files were picked by the split's name, so that no `split` column is needed."""
    left_out: dict[Path, str] = field(default_factory=dict)
    """Each other file of the folder or the glob, with the reason why it is not read."""

    def leave_out(self, paths: Iterable[Path], reason: str, *, warn: bool = False) -> None:
        """Drop these files, and record why. Set `warn` if they could well hold rows that the user wants."""
        reasons = dict.fromkeys(paths, reason)
        self.left_out |= reasons
        self.files = [path for path in self.files if path not in reasons]
        if warn and reasons:
            names = ", ".join(map(str, itertools.islice(reasons, 5))) + (", ..." if len(reasons) > 5 else "")
            log.warning("Not read (%s): %s. To choose the files yourself, name them by a glob.", reason, names)

    def keep_only(self, paths: Iterable[Path], reason: str) -> None:
        kept = set(paths)
        self.leave_out([path for path in self.files if path not in kept], reason)


def find_files(source: Location, split: str | None) -> FoundFiles:
    """Return the files of a split, or all the data files if `split` is None."""
    path = Path(source.source).expanduser()
    if path.is_file():
        return FoundFiles([path])
    if path.is_dir():
        return _in_folder(path, source, split)
    if matches := sorted(Path(match) for match in glob.glob(str(path), recursive=True) if os.path.isfile(match)):
        listing = FoundFiles(matches)
        root = Path(os.path.commonpath(matches))
        if split and len(_splits_among(matches, root)) > 1:
            _keep_split(listing, root, split)
        return listing
    siblings = os.listdir(path.parent) if path.parent.is_dir() else []
    close = get_close_matches(path.name, siblings, n=1)
    raise GenexpError(f"{path}: no such file." + (f" Did you mean '{path.with_name(close[0])}'?" if close else ""))


def files_of_split(files: Sequence[Path], split: str) -> FoundFiles:
    """Pick a split from a plain list of files. Files that are named for training never stand in for another split."""
    listing = FoundFiles(list(files))
    root = Path(os.path.commonpath([path.parent for path in files]))
    splits = _splits_among(files, root)
    if len(splits) > 1 or "train" in splits:
        _keep_split(listing, root, split)
    return listing


def split_named(path: Path) -> str | None:
    """Return the split that the file's name mentions, or else its folder's name, as it is spelled there."""
    words = re.findall(r"[a-z]+", f"{path.name} {path.parent.name}".lower())
    return next((word for word in words if standard_name(word) in STANDARD), None)


def _in_folder(folder: Path, source: Location, split: str | None) -> FoundFiles:
    listing = FoundFiles(_visible_files(folder))
    listing.leave_out(filter(_is_document, listing.files), "a readme or a licence")
    if source.format is None:
        listing.keep_only(filter(format_of, listing.files), "not a data format")
    listing.leave_out([path for path in listing.files if not path.is_file()], "a broken link", warn=True)
    _keep_image_lists(listing, folder, source, split)
    formats = {format_of(path) for path in listing.files if _bare_name(path) not in _DESCRIPTION_NAMES}
    if source.format != "arrow" and formats - {"arrow"}:
        arrow_files = [path for path in listing.files if format_of(path) == "arrow"]
        listing.leave_out(arrow_files, "Arrow beside another format, taken for its cache", warn=True)
    splits = _splits_among(listing.files, folder)
    if split and (splits or _named_for(split, listing.files, folder)):
        _keep_split(listing, folder, split)
    elif len(splits) > 1:
        raise GenexpError(f"{folder} holds the splits {sorted(splits)}. Set `split`, or name one file.")
    _leave_out_descriptions(listing, source)
    formats = {format_of(path) for path in listing.files}
    if len(formats) > 1:
        if source.format is None:
            raise GenexpError(f"{folder} mixes {' and '.join(sorted(map(str, formats)))} files. Set `format`.")
        listing.keep_only([path for path in listing.files if format_of(path) == source.format], f"not {source.format}")
    if not listing.files:
        raise GenexpError(f"{folder}: no data files. An image folder needs a metadata.jsonl or metadata.csv.")
    return listing


def _visible_files(folder: Path) -> list[Path]:
    files = []
    for parent, folder_names, file_names in os.walk(folder):
        folder_names[:] = [name for name in folder_names if not name.startswith(_HIDDEN)]
        files += [Path(parent, name) for name in file_names if not name.startswith(_HIDDEN)]
    return sorted(files)


def _is_document(path: Path) -> bool:
    """True for `readme.txt` and `LICENSE-MIT`, and false for `license-plates.txt` and any table."""
    if format_of(path) not in ("text", None):
        return False
    in_capitals = re.split(r"[^A-Z]", path.name)[0]
    return _bare_name(path) in _DOCUMENT_NAMES or in_capitals.lower() in _DOCUMENT_NAMES


def _keep_image_lists(listing: FoundFiles, folder: Path, options: FileOptions, split: str | None) -> None:
    """In an image folder, as `datasets` lays it out, the metadata files are the data."""
    first_rows = {}
    for path in listing.files:
        if _bare_name(path) == "metadata":
            rows = _first_rows(path, options)
            is_one_object = path.suffix.lower() == ".json" and len(rows) == 1
            if rows and not is_one_object and _lists_an_image(rows[0]):
                first_rows[path] = rows[0]
    if not first_rows:
        return
    has_split_column = any(matching_columns("split", row.values) for row in first_rows.values())
    named = _named_for(split, listing.files, folder) if split and not has_split_column else []
    if named and first_rows.keys().isdisjoint(named):
        return  # Only the other files know of this split.
    listing.keep_only(first_rows, "a metadata file lists this folder's images")


def _lists_an_image(row: Row) -> bool:
    return "file_name" in row.values or any(map(_names_an_image, row.values.values()))


def _names_an_image(cell: object) -> bool:
    if isinstance(cell, list):
        return any(map(_names_an_image, cell))
    if not isinstance(cell, str):
        return False
    name = cell.strip().lower()
    return name.endswith(".webp") or (mimetypes.guess_type(Path(name).name)[0] or "").startswith("image/")


def _leave_out_descriptions(listing: FoundFiles, options: FileOptions) -> None:
    """A metadata file beside data describes it, unless it has the data's own columns."""
    descriptions = [path for path in listing.files if _bare_name(path) in _DESCRIPTION_NAMES]
    if not descriptions or len(descriptions) == len(listing.files):
        return
    data_file = next(path for path in listing.files if path not in descriptions)
    columns = _columns(data_file, options)
    without_data_columns = [path for path in descriptions if not columns or not columns <= _columns(path, options)]
    listing.leave_out(without_data_columns, "metadata, without the columns of the other files", warn=True)


def _columns(path: Path, options: FileOptions) -> set[str]:
    return {name for row in _first_rows(path, options)[:1] for name in row.values}


def _first_rows(path: Path, options: FileOptions) -> list[Row]:
    """Return up to two rows, or none if the file is unreadable. Its fault is reported if it is read as data."""
    if (name := format_of(path)) is None:
        return []
    try:
        return list(itertools.islice(FORMATS[name].read(path, options, ()), 2))
    except GenexpError:
        return []


def _keep_split(listing: FoundFiles, root: Path, split: str) -> None:
    """Narrow the listing to the files that are named for the split."""
    named = _named_for(split, listing.files, root)
    if not named:
        raise GenexpError(f"{root}: {unknown('split', split, _splits_among(listing.files, root))}")
    spellings = {path: _validation_words(path.relative_to(root)) for path in named}
    spelled_alike = [path for path in named if _validation_words(split) <= spellings[path]]
    listing.keep_only(spelled_alike or named, f"not of the split {split!r}")
    listing.leave_out(
        _derived_files(listing.files, root, split), f"named after another file of the split {split!r}", warn=True
    )
    listing.by_split = True
    if (
        _validation_words(split)
        and listing.files
        and not set.intersection(*(spellings[path] for path in listing.files))
    ):
        alike = sorted({word for path in listing.files for word in spellings[path]})
        raise GenexpError(f"{root}: the split {split!r} could be {' or '.join(alike)}. Name one.")


def _derived_files(files: list[Path], root: Path, split: str) -> list[Path]:
    """Return the files that seem to be made from another file of the split, such as `test_predictions.jsonl`.

    Such a file has the other's name with something added. Shard numbers don't count.
    """
    stems = {path: _SHARD.sub("", uncompressed_name(path).stem.lower()) for path in files}
    originals = {(path.parent, stem) for path, stem in stems.items() if _words(split) <= _words(stem)}
    words = {path: frozenset(_words(path.parent.relative_to(root) / stems[path])) for path in files}
    words_of_data = {path_words for path_words in words.values() if not path_words & _WRITTEN_BY_MODELS}
    derived = []
    for path in files:
        siblings = [stem for folder, stem in originals if folder == path.parent and stem != stems[path]]
        adds_a_models_word = words[path] not in words_of_data and words[path] - _WRITTEN_BY_MODELS in words_of_data
        if adds_a_models_word or any(_is_longer_name_of(stems[path], sibling, split) for sibling in siblings):
            derived.append(path)
    return derived


def _is_longer_name_of(stem: str, original: str, split: str) -> bool:
    """True for `qa_test_old` beside `qa_test`, and for any longer name beside a plain `test`."""
    if _words(stem) == _words(split) and stem.isalpha():
        return False
    adds_words = stem.startswith(original) and not stem[len(original)].isalnum()
    return adds_words or _words(original) == _words(split)


def _named_for(split: str, files: Iterable[Path], root: Path) -> list[Path]:
    return [path for path in files if _words(split) <= _words(path.relative_to(root))]


def _splits_among(files: Iterable[Path], root: Path) -> set[str]:
    """Return the standard splits that the files' paths mention."""
    return {word for path in files for word in _words(path.relative_to(root))} & STANDARD


def _bare_name(path: Path) -> str:
    return path.name.partition(".")[0].lower()


def _validation_words(name: str | Path) -> set[str]:
    """Return the name's words for validation data. They can be different splits: MMLU has both `dev` and `val`."""
    return {word for word in re.findall(r"[a-z]+", str(name).lower()) if standard_name(word) == "validation"}


def _words(name: str | Path) -> set[str]:
    """Return the words and numbers in a name, with each split's name in its standard spelling."""
    return set(map(standard_name, re.findall(r"[a-z]+|\d+", str(name).lower())))
