"""Finding the data files that a path names: a file, a folder or a glob."""

import glob
import logging
import os
import re
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from genexp.core.errors import GenexpError, unknown
from genexp.data.formats import format_of, uncompressed_name
from genexp.data.spec import Source
from genexp.data.splits import STANDARD, standard_name

log = logging.getLogger(__name__)

_NOT_DATA = re.compile(r"\.|~\$|__MACOSX|(readme|licen[sc]e)\b", re.IGNORECASE)
_WRITTEN_BY_MODELS = {"prediction", "predictions", "pred", "preds", "outputs", "results", "generations"}
_SHARD = re.compile(r"([-_. ]*(part|shard|chunk|of)?[-_. ]*(?<![a-z])(\d+|(?=\D*\d)[0-9a-f]{16,}))+$")


class Found(NamedTuple):
    files: list[Path]
    by_split: bool = False
    """Whether the split's name picked them."""


def find_files(source: Source, split: str | None) -> Found:
    path = Path(source.source).expanduser()
    if path.is_file():
        return Found([path])
    if path.is_dir():
        return _in_folder(path, source, split)
    if matches := sorted(Path(each) for each in glob.glob(str(path), recursive=True) if os.path.isfile(each)):
        root = Path(os.path.commonpath(matches))
        several = len(_splits_among(matches, root)) > 1
        return _of_split(matches, root, split) if split and several else Found(matches)
    siblings = os.listdir(path.parent) if path.parent.is_dir() else []
    close = get_close_matches(path.name, siblings, n=1)
    raise GenexpError(f"{path}: no such file." + (f" Did you mean '{path.with_name(close[0])}'?" if close else ""))


def _in_folder(folder: Path, source: Source, split: str | None) -> Found:
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if (format_of(path) or source.format)
        and path.is_file()
        and not any(_NOT_DATA.match(part) for part in path.relative_to(folder).parts)
    ]
    files = [path for path in files if path.name.lower().startswith("metadata.")] or files
    # Arrow files beside others are usually a cache of them.
    files = [path for path in files if format_of(path) != "arrow" or source.format == "arrow"] or files
    splits, by_split = _splits_among(files, folder), False
    if split and (splits or any(_words(split) <= _words(path.relative_to(folder)) for path in files)):
        files, by_split = _of_split(files, folder, split)
    elif len(splits) > 1:
        raise GenexpError(f"{folder} holds the splits {sorted(splits)}. Set `split`, or name one file.")
    formats = {format_of(path) for path in files}
    if len(formats) > 1:
        if source.format is None:
            raise GenexpError(f"{folder} mixes {' and '.join(sorted(map(str, formats)))} files. Set `format`.")
        files = [path for path in files if format_of(path) == source.format]
    if not files:
        raise GenexpError(f"{folder}: no data files. An image folder needs a metadata.jsonl or metadata.csv.")
    return Found(files, by_split)


def _of_split(files: list[Path], root: Path, split: str) -> Found:
    named = [path for path in files if _words(split) <= _words(path.relative_to(root))]
    if not named:
        raise GenexpError(f"{root}: {unknown('split', split, _splits_among(files, root))}")
    spellings = {path: _as_spelled(path.relative_to(root), split) for path in named}
    named = [path for path in named if _as_spelled(split, split) <= spellings[path]] or named
    if len(alike := {min(spellings[path]) for path in named if spellings[path]}) > 1 and split.lower() not in alike:
        raise GenexpError(f"{root}: the split {split!r} could be {' or '.join(sorted(alike))}. Name one.")
    stems = {path: _SHARD.sub("", uncompressed_name(path).stem.lower()) for path in named}
    bases = {(path.parent, stem) for path, stem in stems.items() if _words(split) <= _words(stem)}

    def is_derived(path: Path) -> bool:
        """As `test_predictions.csv` is from `test.csv`."""
        return any(
            folder == path.parent
            and stem != stems[path]
            and (stems[path].startswith(stem) or _words(stem) == _words(split))
            for folder, stem in bases
            if _words(stems[path]) != _words(split) or not stems[path].isalpha()
        )

    written = [path for path in named if _words(path.relative_to(root)) & _WRITTEN_BY_MODELS]
    if derived := [path for path in named if is_derived(path) or (path in written and written != named)]:
        left_out = ", ".join(str(path.relative_to(root)) for path in derived)
        log.warning("%s: the split %r leaves out %s. To join them, name the files by a glob.", root, split, left_out)
    return Found([path for path in named if path not in derived], by_split=True)


def _splits_among(files: list[Path], root: Path) -> set[str]:
    return {word for path in files for word in _words(path.relative_to(root))} & STANDARD


def splits_named(path: Path) -> set[str]:
    return _words(path.name) & STANDARD


def _as_spelled(name: str | Path, split: str) -> set[str]:
    """The words that stand for the split. MMLU has both `dev` and `val`."""
    return {word for word in re.findall(r"[a-z]+", str(name).lower()) if standard_name(word) in _words(split)}


def _words(name: str | Path) -> set[str]:
    return set(map(standard_name, re.findall(r"[a-z]+|\d+", str(name).lower())))
