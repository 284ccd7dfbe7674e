"""Finding an evaluator by `type` (built in, or an entry point) or by `_target_`."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from importlib.metadata import entry_points
from typing import Any

from genexp import compat
from genexp.core.errors import SettingError, unknown
from genexp.core.settings import build, convert
from genexp.core.user_code import load_named
from genexp.evaluation.base import Evaluator
from genexp.evaluation.reductions import Reduction, Sum

ENTRY_POINT_GROUP = "genexp.evaluators"
SERVED_SUFFIX = "_served"
"""It ends the name under which `evaluate --serve` records an evaluator's scores."""
BUILT_IN = {
    "captioning": "genexp.evaluators.captioning:Captioning",
    "classification": "genexp.evaluators.classification:Classification",
    "exact_match": "genexp.evaluators.exact_match:ExactMatch",
    "function": "genexp.evaluators.function:Function",
    "inspect": "genexp.evaluators.agents.evaluator:Inspect",
    "judge": "genexp.evaluators.judge:Judge",
    "lm_eval": "genexp.evaluators.harness.evaluator:LmEval",
    "multiple_choice": "genexp.evaluators.multiple_choice:MultipleChoice",
    "perplexity": "genexp.evaluators.perplexity:Perplexity",
    "regression": "genexp.evaluators.regression:Regression",
    "text_overlap": "genexp.evaluators.text_overlap:TextOverlap",
    "tool_calls": "genexp.evaluators.tool_calls:ToolCalls",
}
_PAIRWISE_JUDGE = "genexp.evaluators.pairwise_judge:PairwiseJudge"

_ADDED_BY_THE_ENGINE = {"n", "seconds", "too_long"}


def build_evaluators(configs: Mapping[str, Any]) -> dict[str, Evaluator]:
    """Return the evaluators by name, given instances or configs. A config of None switches off a preset's evaluator."""
    evaluators = {}
    for name, config in configs.items():
        key = f"eval.{name}"
        if not re.fullmatch(r"\w[\w-]*", str(name)):
            raise SettingError(key, "an evaluator's name may hold only letters, digits, _ and -")
        if isinstance(config, Mapping) and not (config.get("type") or config.get("_target_")):
            close_matches = get_close_matches(name, [other_name for other_name in configs if other_name != name], n=1)
            hint = f". Or did you mean eval.{close_matches[0]}?" if close_matches else ""
            raise SettingError(key, f"needs a `type` ({', '.join(BUILT_IN)}) or a `_target_`{hint}")
        if config is not None:
            evaluators[name] = build_evaluator(config, key)
    return evaluators


def build_evaluator(config: Any, key: str) -> Evaluator:
    """Return one evaluator, given an instance or its config. Errors name `key`."""
    evaluator = config if isinstance(config, Evaluator) else _build(config, key)
    _check_declarations(evaluator, key)
    return evaluator


def installed_class(type_name: Any, key: str) -> type[Evaluator]:
    """Return the class that a `type` stands for: a built-in, or one that an installed package has registered."""
    targets = dict(BUILT_IN)
    if type_name not in compat.FIRST_EVALUATOR_TYPES:
        targets |= {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
    if not isinstance(type_name, str) or type_name not in targets:
        raise SettingError(f"{key}.type", unknown("evaluator", type_name, targets))
    return _load_class(targets[type_name], key)


def evaluator_class(config: Mapping[str, Any], key: str) -> type[Evaluator]:
    """Return the class that a config names, by `_target_` or else by `type`."""
    target = config.get("_target_")
    return installed_class(config.get("type"), key) if target is None else _load_class(str(target), key)


def _build(config: Any, key: str) -> Evaluator:
    fields = convert(config, dict, key)
    cls = evaluator_class(fields, key)
    fields = {name: value for name, value in fields.items() if name not in ("type", "_target_")}
    # A judge that compares two answers has other metrics than one that grades, and so a class of its own.
    if fields.get("against") is not None and f"{cls.__module__}:{cls.__name__}" == BUILT_IN["judge"]:
        cls = _load_class(_PAIRWISE_JUDGE, key)
    return build(cls, fields, key)


def _load_class(target: str, key: str) -> type[Evaluator]:
    return load_named(target, f"{key}._target_", "evaluator class", _is_evaluator_class)


def _is_evaluator_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Evaluator)


def _check_declarations(evaluator: Evaluator, key: str) -> None:
    owner = type(evaluator).__name__
    try:
        reduce, metrics = evaluator.reduce, evaluator.metrics
    except NotImplementedError:
        raise SettingError(key, f"{owner} must declare `reduce` and `metrics`") from None
    if taken := _ADDED_BY_THE_ENGINE & {*reduce, *metrics}:
        raise SettingError(key, f"{owner} declares {sorted(taken)}, which the engine adds itself")
    for field, reduction in reduce.items():
        if not isinstance(reduction, Reduction):
            raise SettingError(key, f"{owner} must reduce {field!r} with Sum(), Count() or Gather()")
    for name, metric in metrics.items():
        if metric.mean_of and not isinstance(reduce.get(metric.mean_of), Sum):
            raise SettingError(key, f"{owner}'s {name!r} is the mean of {metric.mean_of!r}, which it doesn't Sum()")
