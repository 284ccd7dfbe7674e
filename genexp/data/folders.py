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
_WRITTEN_BY_MODELS = {
    word + plural
    for word in ("prediction", "pred", "output", "result", "generation", "submission")
    for plural in ("", "s")
}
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
    spellings = {path: _validation_words(path.relative_to(root)) for path in named}
    named = [path for path in named if _validation_words(split) <= spellings[path]] or named
    if derived := _derived(named, root, split):
        left_out = ", ".join(str(path.relative_to(root)) for path in derived)
        log.warning("%s: the split %r leaves out %s. To join them, name the files by a glob.", root, split, left_out)
    kept = [path for path in named if path not in derived]
    if _validation_words(split) and kept and not set.intersection(*(spellings[path] for path in kept)):
        alike = sorted({word for path in kept for word in spellings[path]})
        raise GenexpError(f"{root}: the split {split!r} could be {' or '.join(alike)}. Name one.")
    return Found(kept, by_split=True)


def _derived(named: list[Path], root: Path, split: str) -> list[Path]:
    """Of a split's files, those that were made from another."""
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

    words = {path: frozenset(_words(path.parent.relative_to(root) / stems[path])) for path in named}
    sources = {each for each in words.values() if not each & _WRITTEN_BY_MODELS}
    written = {path for path in named if words[path] not in sources and words[path] - _WRITTEN_BY_MODELS in sources}
    return [path for path in named if is_derived(path) or path in written]


def _splits_among(files: list[Path], root: Path) -> set[str]:
    return {word for path in files for word in _words(path.relative_to(root))} & STANDARD


def split_named(path: Path) -> str | None:
    """As the file's name spells it, or else its folder's."""
    words = re.findall(r"[a-z]+", f"{path.name} {path.parent.name}".lower())
    return next((word for word in words if standard_name(word) in STANDARD), None)


def _validation_words(name: str | Path) -> set[str]:
    """Those can be different splits: MMLU has both `dev` and `val`."""
    return {word for word in re.findall(r"[a-z]+", str(name).lower()) if standard_name(word) == "validation"}


def _words(name: str | Path) -> set[str]:
    return set(map(standard_name, re.findall(r"[a-z]+|\d+", str(name).lower())))
