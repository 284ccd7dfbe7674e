"""Which files in a run folder are genexp's. Only those are ever deleted, and never one that the run reads."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from genexp.core import files
from genexp.core.errors import GenexpError
from genexp.data.loading import few_shot_source
from genexp.data.sources import local_files
from genexp.data.spec import DataSpec, Source
from genexp.models.checkpoint import own_files
from genexp.runs import checkpoints
from genexp.runs.added_scores import AddedScores, whole_manifest
from genexp.runs.config import RunConfig
from genexp.runs.folder import ADDED_SCORES, SET_ASIDE, RunFolder

_EXPORTS = ("model", "merged")
_WORK = (
    "metrics.jsonl",
    "results.json",
    "samples",
    "tables",
    "resamples",
    "checkpoints",
    ADDED_SCORES,
    SET_ASIDE,
    *_EXPORTS,
)
_RECORDS = ("run.json", "config.yaml", "report.html", "logs", "wandb")
_LOG = re.compile(r"rank\d+\.log|failure-rank\d+\.json|failed|heartbeat")
_STEP_FILE = re.compile(r"step-\d+\.jsonl?")


def check_no_clash(run: RunFolder) -> None:
    """A folder that genexp hasn't made a run's must not hold a name that a run would write to."""
    if not run.exists():
        clashes = [name for name in (*_WORK, *_RECORDS) if os.path.lexists(run / name)]
    elif not run.is_genexps():
        clashes = ["run.json"]
    elif run.manifest().get("exported", True):
        clashes = []
    else:
        clashes = [name for name in _EXPORTS if files.saved_files(run / name)]
    if clashes:
        raise GenexpError(
            f"{run.path} holds {', '.join(clashes)}, which a run would write to, and which genexp doesn't know as "
            "its own. Choose another hydra.run.dir."
        )


def holds_work(run: RunFolder) -> bool:
    """Whether starting afresh would destroy something. A run that failed during set-up holds nothing."""
    return run.exists() and any(_work_in(run.path, run))


def clear(run: RunFolder, config: RunConfig) -> None:
    """Delete an earlier run's files, apart from run.json, which keeps the folder a run's."""
    if not run.exists():
        return
    doomed, added = [*_work_in(run.path, run), *_records(run)], AddedScores.of(run)
    if added.is_locked():
        raise GenexpError(f"{run.path} is in use by `evaluate`")
    if added.exists():
        doomed += [*_records(added), added / added.manifest_name]
    # An adapter's `base/` links to its base model's files, and deleting a link leaves those alone.
    resolved = {path.resolve() for path in doomed if not (path.is_symlink() and path.is_file())}
    for name, paths in _inputs(config):
        if resolved.intersection(map(Path.resolve, paths)):
            raise GenexpError(f"overwriting {run.path} would delete {name}, which this run reads")
    files.remove_files(doomed, run.path)


def _work_in(root: Path, run: RunFolder) -> Iterator[Path]:
    manifest = whole_manifest(run)
    yield from (
        path
        for path in (root / "results.json", root / "metrics.jsonl", root / ADDED_SCORES / "metrics.jsonl")
        if path.is_file()
    )
    for kind in ("samples", "tables", "resamples"):
        for instance in manifest.get("evaluators", ()):
            yield from (path for path in (root / kind / instance).glob("*") if _STEP_FILE.fullmatch(path.name))
    for folder in checkpoints.folders_in(root):
        yield from files.or_its_link(folder, own_files(folder))
    for unfinished in (root / "checkpoints").glob(".checkpoint-*"):
        yield from (path for path in unfinished.rglob("*") if path.is_file())
    for name in _EXPORTS if manifest.get("exported", True) else ():
        yield from files.or_its_link(root / name, files.saved_files(root / name))
    for attempt in (root / SET_ASIDE).glob("[0-9]*"):
        yield from _work_in(attempt, run)


def _records(run: RunFolder) -> Iterator[Path]:
    yield from (path for path in (run / "config.yaml", run / "report.html") if path.is_file())
    yield from (path for path in (run / "logs").glob("*") if _LOG.fullmatch(path.name))
    own = run.wandb_folders()
    # Tables wait in `artifacts` until they are synced, another program's too.
    shared = [run / "wandb" / "artifacts"] if set(own) == set((run / "wandb").glob("*run-*")) else []
    for folder in (*own, *shared):
        yield from (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    for link in (run / "wandb").glob("*"):
        if link.is_symlink() and any(link.resolve().is_relative_to(folder.resolve()) for folder in own):
            yield link


def _inputs(config: RunConfig) -> Iterator[tuple[str, Iterable[Path]]]:
    """Each input as the config names it, with its files."""
    models = [config.model.name]
    with suppress(OSError, ValueError, KeyError):
        adapter = Path(config.model.name).expanduser() / "adapter_config.json"
        models.append(json.loads(adapter.read_bytes())["base_model_name_or_path"] or "")
    for name in filter(None, models):
        folder = Path(name).expanduser()
        yield name, [folder, *files.saved_files(folder)]
    if (template := config.model.chat_template) and "{" not in template:
        yield template, [Path(template).expanduser()]
    for spec in (*(part.spec for part in config.data.parts), *(each.data for each in config.evaluators.values())):
        yield from _data_inputs(spec)


def _data_inputs(spec: DataSpec) -> Iterator[tuple[str, Iterable[Path]]]:
    for source in (spec, few_shot_source(spec), Source(path=spec.prediction_path)):
        with suppress(GenexpError):  # a path that leads nowhere names no file of the run's
            if source:
                yield source.source, local_files(source)
    if spec.image_root:  # the only images that genexp writes are wandb's
        root = Path(spec.image_root).expanduser()
        yield spec.image_root, root.rglob("*") if "wandb" in root.resolve().parts else ()
