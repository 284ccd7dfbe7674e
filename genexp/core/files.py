"""Writing files so that a crash leaves the old version or the new one, never half of either."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from genexp.core.errors import GenexpError

FORMAT_VERSION = 1
MODEL_CARD = "README.md"
ADAPTER_INFO = "genexp_model.json"
MERGED_PARENT = "merged_parent"
"""In a run folder: the model that the run started from, if that was an adapter, merged into its base."""

# What transformers, peft and genexp write into a model's folder or a checkpoint.
_SAVED_FILE = re.compile(
    r"""((adapter|generation|tokenizer|processor|(video_)?preprocessor)_)?config\.json
    | (adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?
    | (tokenizer|spiece|sentencepiece\.bpe)\.(json|model) | vocab\.(json|txt) | merges\.txt
    | (special_tokens_map|added_tokens|genexp_model|checkpoint|trainer_state)\.json
    | base/((generation_)?config\.json | model.*\.safetensors.* | pytorch_model.*\.bin.*)
    | chat_template\.(jinja|json) | additional_chat_templates/\w+\.jinja
    | (weights|optimizer)/(\.metadata|__\d+_\d+\.distcp) | rng_state(_\d+)?\.pth | (scheduler|scaler)\.pt""",
    re.VERBOSE,
)


class DamagedError(GenexpError):
    """A file of a run is not as it was written."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(path, problem)

    def __str__(self) -> str:
        return " ".join(map(str, self.args))


def write_text(path: Path, text: str | Iterable[str], *, contended: bool = False) -> None:
    """Replace the file atomically. `contended` says that another process may be writing the same file."""
    process_suffix = f".{os.getpid()}" if contended else ""
    partial = path.with_name(f".{path.name}{process_suffix}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
            stream.writelines([text] if isinstance(text, str) else text)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    except OSError as error:
        if partial.is_file():
            partial.unlink()
        raise write_error(path, error) from error


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except FileNotFoundError:
        raise DamagedError(path, "is missing") from None
    except (OSError, ValueError) as error:
        raise DamagedError(path, f"is damaged: {error}") from None


def read_versioned(path: Path) -> dict[str, Any]:
    """Return the contents of a JSON file whose `format_version` this release can read."""
    values = read_json(path)
    if not isinstance(values, dict) or not isinstance(values.get("format_version"), int):
        raise DamagedError(path, "is damaged, or is not genexp's: it has no format_version")
    if values["format_version"] > FORMAT_VERSION:
        raise GenexpError(f"{path} has format version {values['format_version']}. Upgrade genexp to open it.")
    return values


def split_step(name: str) -> tuple[Path, int | None]:
    """Split RUN@STEP. A folder that really has such an @ in its name is taken as it is."""
    path, _, step = name.rpartition("@")
    if path and step.isdecimal() and not Path(name).expanduser().exists():
        return Path(path).expanduser(), int(step)
    return Path(name).expanduser(), None


def partial_folder(path: Path) -> Path:
    """Return the hidden folder where `path` is assembled before `publish_folder` gives it its name."""
    return path.with_name(f".{path.name}.partial")


def saved_files(folder: Path) -> list[Path]:
    """Return the files of a model or a checkpoint, without any that someone has put beside them."""
    candidates = (*folder.glob("*"), *folder.glob("*/*"))
    saved = [path for path in candidates if _SAVED_FILE.fullmatch(path.relative_to(folder).as_posix())]
    return [*saved, folder / MODEL_CARD] if is_unedited(folder / MODEL_CARD) else saved


def with_checksum(markdown: str) -> str:
    """Return the text with a last line from which `is_unedited` can tell that it is still as genexp wrote it."""
    checksum = hashlib.sha256(markdown.encode(errors="backslashreplace")).hexdigest()[:16]
    return f"{markdown}<!-- Written by genexp, which leaves this file alone once you edit it. {checksum} -->\n"


def is_unedited(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    text = path.read_bytes().decode(errors="replace")
    return text == with_checksum(text.rpartition("<!--")[0])


def or_its_link(folder: Path, contents: list[Path]) -> list[Path]:
    """Return what to delete to be rid of `contents`, which are files in `folder`.

    If the folder is a symlink, that is only the link. genexp links no folders, so the files are someone else's.
    """
    return [folder] if contents and folder.is_symlink() else contents


def publish_folder(path: Path) -> None:
    """Give the assembled folder its name. Files that someone added to the folder it replaces stay."""
    partial = partial_folder(path)
    replaced = path.with_name(f".{path.name}.replaced")
    for entry in (*partial.rglob("*"), partial):
        _sync(entry)
    if path.exists():
        _merge_back(replaced, path)  # an earlier call may have crashed and left `replaced` behind
        path.rename(replaced)
    move(partial, path)
    _sync(path.parent)
    _merge_back(replaced, path)


def move(path: Path, target: Path) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)
    except OSError as error:
        raise write_error(target, error) from error


def remove_files(paths: Iterable[Path], root: Path) -> None:
    """Delete these files, and the folders below `root` that are empty without them."""
    folders: set[Path] = set()
    for path in paths:
        path.unlink(missing_ok=True)
        folders.update(root / parent for parent in path.relative_to(root).parents[:-1])
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            folder.rmdir()


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_error(path: Path, cause: BaseException) -> GenexpError:
    """Return the error to raise for a failed write, which tells how much disk space is free."""
    existing_parent = next(parent for parent in path.absolute().parents if parent.exists())
    free = shutil.disk_usage(existing_parent).free
    return GenexpError(f"can't write {path}: {cause}. Is the disk full? It has {free / 1e6:,.0f} MB free.")


def _merge_back(replaced: Path, folder: Path) -> None:
    """Move the files that people added to the `replaced` folder into the new `folder`, and delete the rest."""
    if replaced.is_symlink():
        replaced.unlink()
    saved = saved_files(replaced)
    added = [path for path in replaced.rglob("*") if path not in saved and (path.is_symlink() or path.is_file())]
    for path in added:
        target = folder / path.relative_to(replaced)
        if not target.exists() or path.name == MODEL_CARD:  # people edit the model card
            move(path, target)
    remove(replaced)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
