"""What made a run's numbers: the user's commit and code, the packages' versions, and the hub's commits."""

import functools
import platform
import re
import subprocess
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from genexp.core import secrets, source_files, user_code
from genexp.core.version import __version__
from genexp.data import hub
from genexp.data.loading import few_shot_source
from genexp.data.spec import DataSpec
from genexp.evaluation.capabilities import HasOwnSources, has
from genexp.runs import scoring_code
from genexp.runs.added_scores import AddedScores
from genexp.runs.folder import RunFolder
from genexp.runs.records import GitState, LaterOrigin, Origin, Provenance

if TYPE_CHECKING:  # It imports torch, which the process that only starts the ranks does without.
    from genexp.evaluation.task import Task


def present_origin(
    run: RunFolder,
    tasks: Sequence["Task"] = (),
    models: Iterable[tuple[str, str | None]] = (),
    training_data: Iterable[DataSpec] = (),
    script: ModuleType | None = None,
) -> Origin:
    """Return what this process runs with. `models` are (name, revision). Call it once they and the data are opened."""
    definitions = [script] if script else []
    for loaded in user_code.loaded_by_name.values():
        definitions += source_files.definitions_behind(loaded)
    code = scoring_code.file_hashes(filter(None, map(source_files.file_of, definitions)), run)
    folder = scoring_code.working_folder(run)
    for hashes in scoring_code.hashes_of(tasks, run).values():
        code |= {name: checksum for name, checksum in hashes.items() if (folder / name).is_file()}
    commits = {name: hub.cached_commit(name, revision, "model") for name, revision in models if hub.is_hub_id(name)}
    for name, revision in _datasets(tasks, training_data):
        if hub.is_hub_id(name):
            commits[f"datasets/{name}"] = hub.cached_commit(name, revision, "dataset")
    return {"git": git_state(folder, code), "packages": _imported_packages(), "hub": commits, "code": code}


def note_origin(record: RunFolder, origin: Origin, command: str | None = None) -> None:
    """Start the record's provenance, or with `command`, add to it."""
    parent = record.manifest().get("parent")
    provenance: Provenance = {**origin, "parent": parent["path"] if parent else None, "later": []}
    if command:
        # An earlier release recorded nothing, and what its run started with stays unknown.
        unknown: Provenance = {"git": None, "packages": {}, "hub": {}, "code": {}, "parent": None, "later": []}
        provenance = record.manifest().get("provenance", unknown)
        provenance["later"].append({"command": command, **origin})
        provenance["code"] |= origin["code"]
    record.update_manifest(provenance=provenance)


def note_packages(run: RunFolder) -> Provenance | None:
    """Add the packages that this process has imported since it noted its origin, and return the provenance."""
    provenance = run.manifest().get("provenance")
    if provenance:
        origin: Origin = provenance["later"][-1] if provenance["later"] else provenance
        origin["packages"] = _imported_packages()
        run.update_manifest(provenance=provenance)
    return provenance


def later_origins(run: RunFolder) -> list[LaterOrigin]:
    """Return each resume and `rescore`, and then each `evaluate`."""
    manifests = (run.manifest(), AddedScores.of(run).manifest_if_any())
    return [origin for manifest in manifests if "provenance" in manifest for origin in manifest["provenance"]["later"]]


def commit_columns(run: RunFolder) -> dict[str, str]:
    """Return a table's cells for the commit that the run started at, and for any later command at another commit."""
    provenance = run.manifest().get("provenance")
    first = _commit_text(provenance["git"] if provenance else None)
    later = [(origin["command"], _commit_text(origin["git"])) for origin in later_origins(run)]
    if all(commit == first for _, commit in later):
        later = []
    return {"commit": first, "later_commits": "; ".join(f"{command} {commit}".strip() for command, commit in later)}


def git_state(folder: Path, code_files: Iterable[str] = ()) -> GitState | None:
    """Return None if the folder is in no repository with a commit, or git is not installed.

    An untracked file makes it dirty only if it is among `code_files`, since runs themselves leave untracked files.
    """
    commit, root = _git(folder, "rev-parse", "--verify", "HEAD"), _git(folder, "rev-parse", "--show-toplevel")
    if not commit or not root:
        return None
    dirty = _git(folder, "status", "--porcelain", "--untracked-files=no") != ""
    in_repository = [name for name in code_files if (folder / name).is_relative_to(root)]
    if in_repository and _git(folder, "--literal-pathspecs", "ls-files", "--others", "--", *in_repository):
        dirty = True
    return {"commit": commit, "dirty": dirty, "remote": _public_address(_git(folder, "remote", "get-url", "origin"))}


def _git(folder: Path, *arguments: str) -> str | None:
    """Return what git prints, or None if it fails. It takes no lock, because a sweep's jobs ask at the same time."""
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _public_address(remote: str | None) -> str | None:
    """Return only a remote's host and path, since a token may stand before the host or in the query."""
    # This matches a URL and git's `user@host:path`. It doesn't match a local folder, or where an @ is in the path.
    address = re.fullmatch(r"(?:\w[\w+]*://(?:[^/]*@)?|[^/@]+@)(\w[\w.-]*[:/][^@?#]+)(?:[?#][^@]*)?", remote or "")
    return secrets.scrub(address[1]) if address else None


def _commit_text(git: GitState | None) -> str:
    if git is None:
        return ""
    return f"{git['commit']}-dirty" if git["dirty"] else git["commit"]


def _datasets(tasks: Sequence["Task"], training_data: Iterable[DataSpec]) -> list[tuple[str, str | None]]:
    """Return (name, revision) of all that is read through the `datasets` library."""
    specs = [*training_data, *(task.examples[0].spec for task in tasks)]
    specs += [shots for shots in map(few_shot_source, specs) if shots]
    datasets = [(spec.source, spec.revision) for spec in specs if hub.is_dataset(spec) and "/" in spec.source]
    for task in tasks:
        if has(task.evaluator, HasOwnSources):
            datasets += task.evaluator.task_datasets()
    return datasets


def _imported_packages() -> dict[str, str]:
    versions = {}
    for module, distributions in _distributions_by_module().items():
        if module in sys.modules:
            for name in distributions:
                versions[re.sub(r"[-_.]+", "-", name).lower()] = _version(name)
    return dict(sorted(versions.items())) | {"genexp": __version__, "python": platform.python_version()}


_distributions_by_module = functools.cache(metadata.packages_distributions)
_version = functools.cache(metadata.version)
