"""Loading tasks and building their requests, as `lm_eval.simple_evaluate` does on one process."""

import functools
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from genexp.core import ranks
from genexp.core.errors import GenexpError, SettingError, describe, unknown
from genexp.evaluation.rank_errors import attempt

_SEED = 1234  # lm-eval's default for NumPy and for few-shot sampling


class Loaded(NamedTuple):
    tasks: dict[str, Any]
    groups: dict[str, Any]


def load_tasks(names: Sequence[str], folders: Sequence[str], unsafe_code: bool) -> Loaded:
    """Load the named tasks and groups, from the user's `folders` or from those that come with lm-eval.

    Every rank must call this. Rank 0 goes first, so that it alone downloads the data, and the others find it cached.
    """
    load = functools.partial(_load_tasks, names, folders, unsafe_code)
    loaded_first = attempt(lambda: load() if ranks.rank() == 0 else None).value_if_no_rank_failed()
    return attempt(lambda: loaded_first or load()).value_if_no_rank_failed()


def _load_tasks(names: Sequence[str], folders: Sequence[str], unsafe_code: bool) -> Loaded:
    paths = tuple(Path(folder).expanduser().resolve() for folder in folders)
    # lm-eval's bundled tasks take long to index, so they are left out where the user's folders have all that is needed.
    folders_suffice = bool(paths) and all(
        _is_in_index(name, task_manager(paths, with_bundled_tasks=False).task_index) for name in names
    )
    manager = task_manager(paths, with_bundled_tasks=not folders_suffice)
    for name in names:
        if name not in manager.task_index:
            raise SettingError("tasks", unknown("task", name, manager.all_tasks))
        _refuse_code(name, (manager.task_index[name].cfg or {}).get("unsafe_code"), unsafe_code)
    random.seed(0)
    np.random.seed(_SEED)
    try:
        loaded = manager.load(list(names))
    except Exception as error:
        raise SettingError("tasks", f"lm-eval can't load {', '.join(names)}. {describe(error)}") from None
    for name, task in loaded["tasks"].items():
        _refuse_code(name, getattr(task, "UNSAFE_CODE", False), unsafe_code)
        if getattr(task, "MULTIMODAL", False):
            raise SettingError("tasks", f"{name} has images or audio, and genexp hosts only text tasks")
    return Loaded(loaded["tasks"], loaded["groups"])


def build_requests(task: Any, shots: int | None, limit: float | None, chat: Callable[..., str] | None) -> None:
    """Build all of `task.instances` as a single rank, since lm-eval's few-shot prompts change with the world size."""
    from lm_eval.evaluator_utils import get_sample_size

    if task.get_config("num_fewshot") != 0:  # a task that says 0 has nothing to take shots from
        if shots is None:
            shots = task.get_config("num_fewshot") or 0
        task.set_config(key="num_fewshot", value=shots)
    task.set_fewshot_seed(seed=_SEED)
    try:
        task.build_all_requests(
            limit=get_sample_size(task, limit),
            apply_chat_template=bool(chat),
            fewshot_as_multiturn=True,
            chat_template=chat,
        )
    except GenexpError:
        raise
    except Exception as error:
        raise SettingError("tasks", f"lm-eval can't build {task.task_name}'s prompts. {describe(error)}") from None


def filters_of(task: Any) -> list[Any]:
    """Return the task's filters. Its public `apply_filters` needs all documents at once, and a rank has only some."""
    return list(task._filters)


@functools.cache
def task_manager(folders: tuple[Path, ...], with_bundled_tasks: bool) -> Any:
    from lm_eval.tasks import TaskManager

    return TaskManager(include_path=list(folders), include_defaults=with_bundled_tasks)


def _is_in_index(entry: Any, index: dict[str, Any]) -> bool:
    """Whether the index has this task, or this group and all its members. `entry` is a name or a member's config."""
    if not isinstance(entry, str):
        return isinstance(entry.get("task"), str) and _is_in_index(entry["task"], index)
    if entry not in index:
        return False
    members = (index[entry].cfg or {}).get("task")
    if not isinstance(members, list):
        return True
    return all(_is_in_index(member, index) for member in members)


def _refuse_code(name: str, runs_code: object, allowed: bool) -> None:
    if runs_code and not allowed:
        raise SettingError(
            "unsafe_code", f"{name} runs the code that the model writes, with no sandbox. Set this to allow it."
        )
