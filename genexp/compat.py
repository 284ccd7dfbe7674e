"""All that exists only for an earlier release: genexp 0.1 and 0.2.

Plugins, configs and run folders that were written for those keep working. The rest of the code calls into this module
at the few places where that takes something extra. Nothing here is for new code to use.
"""

import copy
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, ClassVar, TypeVar

from genexp.core.errors import GenexpError

T = TypeVar("T")

# Module paths

_MOVED_MODULES = {
    "genexp.errors": "genexp.core.errors",
    "genexp.settings": "genexp.core.settings",
    "genexp.inference": "genexp.backends",
    "genexp.inference.codec": "genexp.codecs.codec",
    "genexp.inference.handle": "genexp.backends.handle",
    "genexp.inference.types": "genexp.core.requests",
    "genexp.launch": "genexp.app",
    "genexp.launch.app": "genexp.app.hydra_app",
    "genexp.evaluation.shards": "genexp.evaluation.partitions",
}
# For each module of today, the names that it had in a release, and where those are now.
_RENAMED = {
    "genexp.app.hydra_app": {"NoteSweepFolder": "genexp.app.hydra_app:NoteFolders"},
    "genexp.data.loading": {"correct_choice": "genexp.data.choices:correct_choice"},
    "genexp.evaluation.base": {
        **dict.fromkeys(("Predicts", "Scores", "Summarises"), "genexp.evaluation.base:Evaluator"),
        "Sample": "genexp.evaluation.sample:Sample",
    },
}


class _MovedModules:
    """An import finder and loader. Importing an old path gives a module that looks each name up in the new one."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _MOVED_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        target = importlib.import_module(_MOVED_MODULES[module.__name__])
        vars(module).update({name: value for name, value in vars(target).items() if not name.startswith("__")})
        vars(module)["__getattr__"] = lambda name: getattr(target, name)


def keep_old_module_paths() -> None:
    sys.meta_path.append(_MovedModules())


def renamed_in(module_name: str) -> Any:
    """Return a module-level `__getattr__` that finds what the module has renamed under its old name."""

    def look_up(name: str) -> Any:
        if name not in _RENAMED[module_name]:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return pkgutil.resolve_name(_RENAMED[module_name][name])

    return look_up


# Plugins


class ReleasedHooks:
    """Hooks and flags that every evaluator had, and that are now capabilities (see evaluation/capabilities.py).

    A released plugin may read these, override them, or reach them through `super()`.
    """

    one_example_per_image: ClassVar[bool] = False
    scores_depend_on_the_corpus: ClassVar[bool] = False
    brings_its_examples: ClassVar[bool] = False

    def own_examples(self, codec: Any) -> Sequence[Any]:
        raise NotImplementedError

    def usual_columns(self, with_model: bool) -> Mapping[str, Sequence[str]]:
        return {} if with_model else {"prediction": ("prediction",), "target": ("references",)}

    def left_out(self, examples: Sequence[Any], codec: Any) -> Mapping[int, str]:
        return {}

    def saved_prediction(self, example: Any) -> Any:
        raise GenexpError(f"{type(self).__name__} needs a model, so it can't run with mode=score")

    def scoring_threads(self) -> int:
        return 1

    def expected_metric(self, name: str) -> Any:
        return self.metrics.get(name)  # type: ignore[attr-defined]

    def for_samples(self, samples: Any) -> Any:
        return self

    def own_estimate(self, samples: Any) -> Any:
        return None


def claims_capability(evaluator: ReleasedHooks, capability: type) -> bool | None:
    """Whether a plugin has a capability in the released way: by setting its flag, or by overriding one of its hooks.

    Returns None if that says nothing, so that the evaluator's base classes decide.
    """
    released_names = [name for name in vars(capability) if name in vars(ReleasedHooks) and not name.startswith("_")]
    for name in released_names:
        if isinstance(getattr(ReleasedHooks, name), bool):
            return bool(getattr(evaluator, name))
    if any(getattr(type(evaluator), name) is not getattr(ReleasedHooks, name) for name in released_names):
        return True
    return None


def has_own_field(evaluator: object, name: str) -> bool:
    """Whether a plugin declared a field of this name before genexp took the name. It then keeps its own meaning."""
    plugin_classes = (cls for cls in type(evaluator).__mro__ if not cls.__module__.startswith("genexp."))
    return any(name in inspect.get_annotations(cls) for cls in plugin_classes)


def adapt_two_step_reduction(cls: type) -> None:
    """A reduction for 0.1 defines `partial` and `merge` in place of `total`."""

    def total(self: Any, values: Sequence[Any]) -> Any:
        return self.merge([self.partial(list(enumerate(values)))])

    if {"partial", "merge"} <= vars(cls).keys():
        cls.total = total  # type: ignore[attr-defined]


FIRST_EVALUATOR_TYPES = ("captioning", "classification", "exact_match", "multiple_choice", "perplexity", "text_overlap")
"""The built-ins of 0.1. A plugin may have taken any other name before genexp did, and so keeps it."""

PLUGIN_FIELDS_THAT_MAY_CHANGE = (
    "every",
    "batch_size",
    "bootstrap",
    "include_path",
    "concurrency",
    "timeout",
    "retries",
)
"""In 0.2, a field with one of these names could change on a resume, however a plugin declared it."""

# Configs

CONFIGS_ADDED_SINCE_0_1 = (
    *(f"eval/{name}.yaml" for name in ("mmlu", "gsm8k", "hellaswag", "arc_easy")),
    *("experiment/tool_calling.yaml", "model/smollm2_tools.yaml", "like_training.yaml"),
    "like_training_prompts.yaml",
    "experiment/agent.yaml",
)
"""A user may have had a config of such a name before genexp did, so theirs replaces the built-in."""

# Run folders

METRICS_ADDED_SINCE_0_1 = ("majority", "bits_per_byte")
"""Two runs can be compared though only one of them has such a metric, also under a task's prefix."""


def without_vote(exact_match: T) -> T:
    """Return the evaluator as it summarises samples of 0.1, which took no majority vote."""
    earlier = copy.copy(exact_match)
    object.__setattr__(earlier, "_votes", False)
    return earlier


def without_torn_start(line: bytes) -> bytes:
    """After a full disk, 0.2 appended an event to the unfinished one. Events are flat, and start with `step`."""
    start = line.rfind(b'{"step": ')
    return line[start:] if line.startswith(b"{") and start > 0 else line


def grew_embeddings(saved_model_settings: Mapping[str, Any]) -> bool:
    """Whether a checkpoint's embeddings have rows for `added_tokens`. 0.1 never grew them, nor saved that key."""
    return "added_tokens" in saved_model_settings


def score_metric_of(sample: Mapping[str, Any]) -> str | None:
    """Return the metric behind the `score` of an lm-eval sample of 0.2, which didn't name it."""
    scores = sample.get("scores") if "doc_id" in sample else None
    for key, score in (scores or {}).items():
        if isinstance(score, int | float) and 0 <= score <= 1:
            name = key.removesuffix(",none").replace(",", ", ")
            return name if score == sample.get("score") else f"1 - {name}"
    return None


def presentation_of(metric_names: Sequence[str], config: Any) -> dict[str, Any]:
    """Return the fields of an evaluator's `Presentation`, for a run folder that doesn't hold them."""
    fields: dict[str, Any] = {"has_answers": "perplexity" not in metric_names, "group_column": "task"}
    has_choices = "accuracy_norm" in metric_names or "f1_macro" in metric_names
    if has_choices or (isinstance(config, Mapping) and config.get("tasks")):
        fields["view"] = "choices"
    if {"score", "unparsed", "failed"} <= set(metric_names):  # a judge
        fields["alerts"] = {"unparsed": "of the verdicts can't be read, and the score is without them."}
        fields["no_score_when"] = ("failed", "unparsed")
    if tasks := isinstance(config, Mapping) and config.get("tasks"):  # lm-eval's
        names = tasks if isinstance(tasks, list | tuple) else str(tasks).split(",")
        fields["headlines"] = tuple(f"{str(name).strip()}/" for name in names)
    return fields
