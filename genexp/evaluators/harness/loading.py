"""Loading tasks and building their requests, as `lm_eval.simple_evaluate` does on one process."""

import functools
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from genexp.core.errors import GenexpError, SettingError, describe, unknown

_SEED = 1234


class Loaded(NamedTuple):
    tasks: dict[str, Any]
    groups: dict[str, Any]


def load_tasks(names: Sequence[str], folders: Sequence[str], unsafe_code: bool) -> Loaded:
    """lm-eval's own tasks take long to index, so they are left out where the user's folders have all that is needed."""
    paths = tuple(Path(each).expanduser().resolve() for each in folders)
    if not paths or not all(_is_complete(name, _manager(paths, False).task_index) for name in names):
        manager = _manager(paths, True)
    else:
        manager = _manager(paths, False)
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
    """As rank 0 of 1, because lm-eval's few-shot prompts change with the number of ranks."""
    from lm_eval.evaluator_utils import get_sample_size

    if task.get_config("num_fewshot") != 0:  # a task that says 0 has nothing to take shots from
        task.set_config(key="num_fewshot", value=task.get_config("num_fewshot") or 0 if shots is None else shots)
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
    """`apply_filters` takes all of a task's documents at once, and a rank has only some."""
    return list(task._filters)


@functools.cache
def _manager(folders: tuple[Path, ...], with_own_tasks: bool) -> Any:
    from lm_eval.tasks import TaskManager

    return TaskManager(include_path=list(folders), include_defaults=with_own_tasks)


def _is_complete(member: Any, index: dict[str, Any]) -> bool:
    if not isinstance(member, str):
        return isinstance(member.get("task"), str) and _is_complete(member["task"], index)
    members = (index[member].cfg or {}).get("task") if member in index else None
    return member in index and (not isinstance(members, list) or all(_is_complete(each, index) for each in members))


def _refuse_code(name: str, runs_code: object, allowed: bool) -> None:
    if runs_code and not allowed:
        raise SettingError(
            "unsafe_code", f"{name} runs the code that the model writes, with no sandbox. Set this to allow it."
        )
