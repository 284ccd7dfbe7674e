"""Hashes of the user's code behind each evaluator, so that scores from two versions of a metric are never mixed."""

import dataclasses
import hashlib
import inspect
import math
import re
import shlex
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from genexp.core import source_files, user_code
from genexp.core.errors import GenexpError
from genexp.data.sources import file_hash
from genexp.evaluation.base import Evaluator
from genexp.evaluation.capabilities import HasOwnSources, has
from genexp.runs.added_scores import whole_manifest
from genexp.runs.folder import RunFolder
from genexp.runs.records import CodeHashes

if TYPE_CHECKING:  # It imports torch, which the process that only starts the ranks does without.
    from genexp.evaluation.task import Task

_IN_SCRIPT = " (the metric in it)"
"""Follows a script's name where only its metrics are hashed."""


def hashes_of(tasks: Iterable["Task"], run: RunFolder) -> dict[str, CodeHashes]:
    """Return the hashes of each task's code and task files, by the task's name."""
    return {task.name: evaluator_hashes(task.evaluator, run) for task in tasks}


def evaluator_hashes(evaluator: Evaluator, run: RunFolder) -> CodeHashes:
    paths = evaluator.task_files() if has(evaluator, HasOwnSources) else []
    waiting = source_files.definitions_behind(evaluator)
    for field in dataclasses.fields(evaluator):
        value = getattr(evaluator, field.name)
        value = user_code.loaded_by_name.get(value) if isinstance(value, str) else value
        if callable(value):
            waiting += source_files.definitions_behind(value)

    # People edit a training script in order to resume it. So of the script, only what the metric uses is hashed.
    script = source_files.file_of(sys.modules["__main__"])
    script_parts: set[str] = set()
    while waiting:
        definition = waiting.pop()
        path = source_files.file_of(definition)
        if path and path != script:
            paths.append(path)
        elif path and (source := _source_of(definition)) not in script_parts:
            script_parts.add(source)
            for name, value in source_files.globals_used_by(definition).items():
                if isinstance(value, str | int | float | re.Pattern):
                    script_parts.add(f"{name} = {value!r}")
                else:
                    waiting += source_files.definitions_behind(value)

    hashes = file_hashes(paths, run)
    if script and script_parts:
        checksum = hashlib.sha256("\n".join(sorted(script_parts)).encode()).hexdigest()
        hashes[_name_of(script, run) + _IN_SCRIPT] = checksum
    return hashes


def file_hashes(paths: Iterable[Path], run: RunFolder) -> CodeHashes:
    """Return the hashes of the user's files among `paths`, and of the user's files that those import or include."""
    return {_name_of(path, run): file_hash(path) for path in source_files.with_dependencies(paths)}


def rehashed(hashes: CodeHashes, run: RunFolder) -> CodeHashes:
    """Return the hashes that these files have now, without running them."""
    in_script: CodeHashes = {name: None for name in hashes if name.endswith(_IN_SCRIPT)}
    return file_hashes([working_folder(run) / name for name in hashes], run) | in_script


def working_folder(run: RunFolder) -> Path:
    """Return the folder in which the run was started, or the present one if that is gone."""
    started_in = Path(run.manifest()["working_folder"])
    return (started_in if started_in.is_dir() else Path.cwd()).resolve()


def scored_by(run: RunFolder, step: float = math.inf) -> set[str]:
    """Return the names of the evaluators that have a score at `step` or before it."""
    steps_by_name = {name: run.sample_steps(name) for name in whole_manifest(run)["evaluators"]}
    return {name for name, steps in steps_by_name.items() if steps and steps[0] <= step}


def edited_files(run: RunFolder, evaluator: str) -> list[str]:
    """Return the evaluator's files that have changed since they gave its scores. This runs none of them."""
    edited = []
    for name, saved_hash in whole_manifest(run)["scoring_code"].get(evaluator, {}).items():
        path = working_folder(run) / name
        if path.is_file() and file_hash(path) != saved_hash:
            edited.append(name)
    return edited


def check_files(run: RunFolder, evaluators: Iterable[str]) -> None:
    """The quick check, before any rank starts."""
    _refuse(run, {name: edited_files(run, name) for name in sorted(evaluators)})


def check_loaded(run: RunFolder, loaded: Mapping[str, CodeHashes], evaluators: Collection[str]) -> None:
    """The full check, of the code that was really loaded. Only contents count, so files may have moved."""
    changed = {}
    for evaluator, saved in whole_manifest(run)["scoring_code"].items():
        if evaluator in evaluators and evaluator in loaded:
            accepted = {name for name, saved_hash in saved.items() if saved_hash is None}
            differing = [name for name, new_hash in loaded[evaluator].items() if new_hash not in saved.values()]
            changed[evaluator] = [name for name in differing if name not in accepted]
    _refuse(run, changed)


def _refuse(run: RunFolder, changed_files: Mapping[str, list[str]]) -> None:
    evaluators = [f"eval.{name}" for name, names in changed_files.items() if names]
    if not evaluators:
        return
    names = sorted({name for names in changed_files.values() for name in names})
    command = f"python -m genexp rescore {shlex.quote(str(run.path))}"
    raise GenexpError(
        f"{', '.join(names)} changed after {', '.join(evaluators)} was scored, so old and new scores would be mixed.\n"
        f"To score the saved answers with the new code: {command}\n"
        f"If the edit changes no score: {command} --keep-scores\n"
        "After either, repeat this command."
    )


def _name_of(path: Path, run: RunFolder) -> str:
    folder = working_folder(run)
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)


def _source_of(definition: Any) -> str:
    try:
        return inspect.getsource(definition)
    except OSError:  # A class that was made by a call has no source of its own.
        return str(definition.__qualname__)
