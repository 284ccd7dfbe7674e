"""Finding the evaluation rows that a model was trained on, in its own run or in any run that it descends from.

A run keeps the overlap keys of all that data in one file of its own. So its children need neither its data files nor
the folders of its ancestors.
"""

import logging
import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO

from genexp.codecs.codec import Codec
from genexp.core import files, ranks
from genexp.core.errors import GenexpError
from genexp.core.settings import build
from genexp.data.overlap import seen_in
from genexp.data.spec import DataSpec
from genexp.evaluation.task import Task
from genexp.runs import lineage
from genexp.runs.folder import TRAINING_KEYS, RunFolder
from genexp.runs.resume import saved_config
from genexp.training.sequences import training_key_file, with_usual_columns

log = logging.getLogger(__name__)


def save_training_keys(run: RunFolder, own_key_files: Sequence[Path], codec: Codec) -> None:
    """Write the keys of the run's own training data and its ancestors', and note which ancestors' data is lacking."""
    if not own_key_files and not run.manifest().get("parent"):
        return
    partial = run / f".{TRAINING_KEYS}.partial"
    try:
        with partial.open("wb") as keys:
            for path in own_key_files:
                _append(path, keys)
            gaps = _append_ancestors(run, keys, codec, visited={run.path.resolve()})
        partial.replace(run / TRAINING_KEYS)
    except OSError as error:
        raise files.write_error(run / TRAINING_KEYS, error) from error
    finally:
        partial.unlink(missing_ok=True)
    run.update_manifest(overlap_gaps=gaps)


def knowing_seen_rows(run: RunFolder, tasks: Sequence[Task], own_key_files: Sequence[Path] | None = None) -> list[Task]:
    """Return the tasks, each knowing which of its rows the run or an ancestor trains on. Every rank must call this.

    With `own_key_files`, a warning counts the rows that only an ancestor trained on.
    """
    seen = ranks.from_first(_seen_rows(run, tasks, own_key_files) if ranks.rank() == 0 else None)
    return [task if seen is None else task.having_seen(seen[task.name]) for task in tasks]


def _seen_rows(
    run: RunFolder, tasks: Sequence[Task], own_key_files: Sequence[Path] | None
) -> dict[str, frozenset[int]] | None:
    """Return None if the model has no known training."""
    # A run that an earlier release started has no file of keys.
    key_files = [run / TRAINING_KEYS] if (run / TRAINING_KEYS).is_file() else own_key_files
    if not key_files:
        return None
    manifest = run.manifest()
    for gap in manifest.get("overlap_gaps", []):
        log.warning("%s", gap)
    seen = {task.name: seen_in(key_files, task.examples) for task in tasks}
    if own_key_files is not None and (parent := manifest.get("parent")):
        for task in tasks:
            if inherited := seen[task.name] - seen_in(own_key_files, task.examples):
                message = "eval.%s: %d of its rows were trained on in an earlier stage: %s, or a run before it."
                log.warning(message, task.name, len(inherited), parent["path"])
    return seen


def training_keys_of(run: RunFolder, data: DataSpec, codec: Codec) -> AbstractContextManager[Path]:
    """Yield the file of the run's keys. For a run of an earlier release, its `data` is read again."""
    return nullcontext(run / TRAINING_KEYS) if (run / TRAINING_KEYS).is_file() else training_key_file(data, codec)


def _append_ancestors(child: RunFolder, keys: IO[bytes], codec: Codec, visited: set[Path]) -> list[str]:
    """Append the keys of all the child's ancestors. Return a sentence for each whose data couldn't be had."""
    record = lineage.parent_of(child)
    if record is None:
        return []
    parent = child.find_parent(record)
    if parent is None:
        return [_gap(record["path"], "that run is no longer there")]
    if parent.path in visited:
        return []
    gaps = []
    is_of_a_script = parent.config().get("mode") == "script"
    if is_of_a_script and not parent.manifest().get("overlap_column"):
        gaps.append(_gap(str(parent.path), "its script's run kept nothing of the training rows' text"))
    if (parent / TRAINING_KEYS).is_file():
        _append(parent / TRAINING_KEYS, keys)
        return gaps + parent.manifest().get("overlap_gaps", [])
    if not is_of_a_script:
        try:
            with training_key_file(_unchanged_training_data(parent, codec), codec) as path:
                _append(path, keys)
        except GenexpError as error:
            gaps.append(_gap(str(parent.path), str(error)))
    return gaps + _append_ancestors(parent, keys, codec, visited | {parent.path})


def _unchanged_training_data(run: RunFolder, codec: Codec) -> DataSpec:
    """Return the data of a run that saved no keys. Raise if its files no longer hold what the run trained on."""
    from genexp.training.dataset import data_fingerprint  # It imports `datasets`, which evaluation may not need.

    spec = build(DataSpec, saved_config(run).get("data", {}), "data")
    fingerprint = "+".join(data_fingerprint(with_usual_columns(part.spec, codec)) for part in spec.parts)
    if run.manifest().get("fingerprints", {}).get("data", fingerprint) != fingerprint:
        raise GenexpError("that data has changed since")
    return spec


def _gap(ancestor: str, reason: str) -> str:
    return f"The overlap check leaves out the training data of the earlier stage {ancestor}: {reason.rstrip('.')}."


def _append(path: Path, keys: IO[bytes]) -> None:
    with path.open("rb") as stream:
        shutil.copyfileobj(stream, keys)
