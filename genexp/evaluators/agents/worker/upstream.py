"""Everything that the worker takes from Inspect's private modules."""

from pathlib import Path

from inspect_ai._eval.context import init_model_context
from inspect_ai._eval.loader import load_tasks
from inspect_ai._eval.task.constants import TASK_ALL_PARAMS_ATTR, TASK_FILE_ATTR
from inspect_ai._eval.task.results import ScorerInfo, eval_results
from inspect_ai._util import appdirs
from inspect_ai._util.dotenv import init_dotenv
from inspect_ai._util.registry import registry_params
from inspect_ai._util.working import sample_waiting_time
from inspect_ai.log._samples import sample_active
from inspect_ai.scorer._scorer import unique_scorer_name
from inspect_ai.solver import _multiple_choice as multiple_choice_module

__all__ = [
    "TASK_ALL_PARAMS_ATTR",
    "TASK_FILE_ATTR",
    "ScorerInfo",
    "eval_results",
    "init_dotenv",
    "init_model_context",
    "keep_files_in",
    "load_tasks",
    "multiple_choice_module",
    "registry_params",
    "sample_active",
    "sample_waiting_time",
    "unique_scorer_name",
]


def keep_files_in(folder: Path) -> None:
    """Move Inspect's traces and caches out of the user's home. The XDG variables would move other programs' too."""
    appdirs.user_data_path = lambda name: folder / "data" / name  # type: ignore[assignment,misc]
    appdirs.user_cache_path = lambda name: folder / "cache" / name  # type: ignore[assignment,misc]
