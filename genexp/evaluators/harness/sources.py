"""Where an lm-eval evaluator's tasks come from: the user's task files, and datasets."""

from collections.abc import Sequence
from pathlib import Path

from genexp.evaluators.harness.loading import Loaded, task_manager


def task_files(loaded: Loaded, include_path: Sequence[str]) -> list[Path]:
    """Return the YAML files in `include_path` that define the evaluator's tasks and groups."""
    folders = tuple(Path(folder).expanduser().resolve() for folder in include_path)
    if not folders:
        return []
    index = task_manager(folders, with_bundled_tasks=False).task_index
    # A task that is defined inside a group's file is called `group::task`.
    names = {part for name in (*loaded.tasks, *loaded.groups) for part in name.split("::")}
    return [index[name].yaml_path for name in names if name in index and index[name].yaml_path]


def task_datasets(loaded: Loaded) -> list[tuple[str, str | None]]:
    """Return (name, revision) of each task's dataset. A task that reads files names a format, such as `json`."""
    datasets = []
    for task in loaded.tasks.values():
        options = task.get_config("dataset_kwargs") or {}
        if task.DATASET_PATH and ("/" in task.DATASET_PATH or "data_files" not in options):
            datasets.append((task.DATASET_PATH, options.get("revision")))
    return datasets
