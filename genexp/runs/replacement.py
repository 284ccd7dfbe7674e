"""Replacing many files of a run as one change. After a kill, the run has either all the old files or all the new.

The new files are staged in a hidden folder. Renaming that folder is the moment of the change. Its files are then moved
into place, by the process that staged them or else by the next one that opens the run.
"""

import fcntl
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from genexp.core import files

STAGING = ".replacement.partial"
READY = ".replacement.ready"
_REMOVAL_SUFFIX = ".remove"


@contextmanager
def staging(run: Path) -> Iterator[Path]:
    """Yield an empty folder, to be filled as the run is laid out. It is discarded unless `replace` is called."""
    folder = run / STAGING
    files.remove(folder)
    try:
        yield folder
    finally:
        files.remove(folder)


def replace(run: Path, outdated: Iterable[Path], keep_in: Path) -> None:
    """Put the staged files in their places. The `outdated` files go to `keep_in`, also those with no successor."""
    staged = run / STAGING
    for path in outdated:
        if path.is_file():
            name = path.relative_to(run)
            copy = staged / keep_in.relative_to(run) / name
            try:
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, copy)
            except OSError as error:
                raise files.write_error(copy, error) from error
            if not (staged / name).exists():
                files.write_text(staged / f"{name}{_REMOVAL_SUFFIX}", "")
    staged.rename(run / READY)
    finish(run)


def finish(run: Path) -> None:
    """Move any files that are ready into place. Several processes may do this at once."""
    ready = run / READY
    if not ready.is_dir():
        return
    with suppress(FileNotFoundError), (ready / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        paths = [path for path in ready.rglob("*") if path.is_file() and path.name != ".lock"]
        # A program that reads results.json by itself must not find it ahead of the files that it sums up.
        for path in sorted(paths, key=lambda path: path == ready / "results.json"):
            target = run / path.relative_to(ready)
            if path.suffix == _REMOVAL_SUFFIX:
                target.with_suffix("").unlink(missing_ok=True)
            else:
                files.move(path, target)
        shutil.rmtree(ready, ignore_errors=True)
