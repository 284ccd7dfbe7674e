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
from genexp.runs import checkpoints, lineage, replacement
from genexp.runs.added_scores import AddedScores, whole_manifest
from genexp.runs.config import RunConfig
from genexp.runs.folder import ADDED_SCORES, SET_ASIDE, TRAINING_KEYS, RunFolder

_EXPORTS = ("model", "merged")
# A run's work is what it would take computing to get back. Its bookkeeping is written anew by any run.
_WORK_NAMES = (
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
_BOOKKEEPING_NAMES = ("run.json", "config.yaml", "report.html", "logs", "wandb", TRAINING_KEYS, files.MERGED_PARENT)
_LOG = re.compile(r"rank\d+\.log|server\.log|failure-rank\d+\.json|failed|heartbeat")
_STEP_FILE = re.compile(r"step-\d+\.(jsonl?|eval)")


def check_no_clash(run: RunFolder, exports: bool = True) -> None:
    """Refuse a folder in which a run would write over files that genexp didn't write.

    A run without `exports`, as a script's is, leaves model/ to the user.
    """
    if not run.exists():
        clashes = [name for name in (*_WORK_NAMES, *_BOOKKEEPING_NAMES) if os.path.lexists(run / name)]
    elif not run.is_genexps():
        clashes = ["run.json"]
    elif not exports or run.manifest().get("exported", True):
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
    return run.exists() and any(_work_files(run.path, run))


def clear(run: RunFolder, config: RunConfig) -> None:
    """Delete an earlier run's files. run.json stays, so that the folder is still known as genexp's."""
    if not run.exists():
        return
    to_delete = [*_work_files(run.path, run), *_bookkeeping_files(run)]
    added = AddedScores.of(run)
    if added.is_locked():
        raise GenexpError(f"{run.path} is in use by `evaluate`")
    if added.exists():
        to_delete += [*_bookkeeping_files(added), added / added.manifest_name]
    # An adapter's `base/` links to its base model's files, and deleting a link leaves those alone.
    resolved = {path.resolve() for path in to_delete if not (path.is_symlink() and path.is_file())}
    for name, paths in _inputs(config):
        if resolved.intersection(map(Path.resolve, paths)):
            raise GenexpError(f"overwriting {run.path} would delete {name}, which this run reads")
    files.remove_files(to_delete, run.path)
    files.remove(run / replacement.STAGING)  # A `rescore` that was killed leaves it.


def _work_files(root: Path, run: RunFolder) -> Iterator[Path]:
    """Yield the run's results, samples, checkpoints and exports under `root`: its folder, or a set-aside attempt."""
    manifest = whole_manifest(run)
    for path in (root / "results.json", root / "metrics.jsonl", root / ADDED_SCORES / "metrics.jsonl"):
        if path.is_file():
            yield path
    for kind in ("samples", "tables", "resamples"):
        for instance in manifest.get("evaluators", ()):
            yield from (path for path in (root / kind / instance).glob("*") if _STEP_FILE.fullmatch(path.name))
    for folder in checkpoints.folders_in(root):
        yield from files.or_its_link(folder, own_files(folder))
    for unfinished in (root / "checkpoints").glob(".checkpoint-*"):
        yield from (path for path in unfinished.rglob("*") if path.is_file())
    if manifest.get("exported", True):
        for name in _EXPORTS:
            yield from files.or_its_link(root / name, files.saved_files(root / name))
    for attempt in (root / SET_ASIDE).glob("[0-9]*"):
        yield from _work_files(attempt, run)
        replaced_by_rescore = ("run.json", "config.yaml", f"{ADDED_SCORES}/{AddedScores.manifest_name}")
        yield from (attempt / name for name in replaced_by_rescore if (attempt / name).is_file())


def _bookkeeping_files(run: RunFolder) -> Iterator[Path]:
    yield from (path for path in (run / "config.yaml", run / "report.html", run / TRAINING_KEYS) if path.is_file())
    yield from files.or_its_link(run / files.MERGED_PARENT, files.saved_files(run / files.MERGED_PARENT))
    yield from (path for path in (run / "logs").glob("*") if _LOG.fullmatch(path.name))
    wandb_folders = run.wandb_folders()
    # Every wandb run in the folder stages its tables in `artifacts`, so that is ours only if all those runs are.
    artifacts = [run / "wandb" / "artifacts"] if set(wandb_folders) == set((run / "wandb").glob("*run-*")) else []
    for folder in (*wandb_folders, *artifacts):
        yield from (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    for link in (run / "wandb").glob("*"):
        if link.is_symlink() and any(link.resolve().is_relative_to(folder.resolve()) for folder in wandb_folders):
            yield link


def _inputs(config: RunConfig) -> Iterator[tuple[str, Iterable[Path]]]:
    """Yield (name as the config gives it, files) for each model, template and data source that the run reads."""
    parent = lineage.run_named(config.model.name)
    models = [str(parent / "model") if parent else config.model.name]
    with suppress(OSError, ValueError, KeyError):
        adapter = Path(models[0]).expanduser() / "adapter_config.json"
        models.append(json.loads(adapter.read_bytes())["base_model_name_or_path"] or "")
    for name in filter(None, models):
        folder = Path(name).expanduser()
        yield name, [folder, *files.saved_files(folder)]
    template = config.model.chat_template
    if template and "{" not in template:  # Without braces it is a path, and not the template's text.
        yield template, [Path(template).expanduser()]
    for spec in (
        *(part.spec for part in config.data.parts),
        *(evaluator.data for evaluator in config.evaluators.values()),
    ):
        yield from _data_inputs(spec)
    for evaluator in config.evaluators.values():
        if isinstance(against := getattr(evaluator, "against", None), str):  # A judge's other answers.
            path, _ = files.split_step(against)
            yield against, [path, *path.glob("samples/*/*")]


def _data_inputs(spec: DataSpec) -> Iterator[tuple[str, Iterable[Path]]]:
    for source in (spec, few_shot_source(spec), Source(path=spec.prediction_path)):
        with suppress(GenexpError):  # a path that leads nowhere names no file of the run's
            if source:
                yield source.source, local_files(source)
    if spec.image_root:  # genexp writes images only under wandb/, so no other image folder needs to be listed.
        root = Path(spec.image_root).expanduser()
        yield spec.image_root, root.rglob("*") if "wandb" in root.resolve().parts else ()
