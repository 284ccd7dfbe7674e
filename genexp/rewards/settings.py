"""`trainer.reward`: building each reward's evaluator, and refusing those that can't score one answer."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from genexp.core.errors import SettingError, unknown
from genexp.core.requests import Generate
from genexp.core.settings import convert
from genexp.evaluation.base import Evaluator, GenerationEvaluator
from genexp.evaluation.capabilities import BringsExamples, MetricsKnownLate, ScoresAgainstCorpus, has
from genexp.evaluation.metric import Metric
from genexp.evaluation.registry import build_evaluator, evaluator_class

KEY = "trainer.reward"
_OWN_KEYS = ("weight", "metric", "name")
# These say when an evaluator runs, or how many rows' scores are summed up. One answer's score has no use for them.
_FOR_MANY_ANSWERS = tuple(field.name for field in fields(Evaluator) if field.name != "data")
# The built-ins' options that take several answers, with the value that turns each off.
_BUILT_IN_OPTIONS_OFF = {"pass_at": None, "against": None, "turns": "last"}
_NO_MEANING = "has no meaning for a reward, which is the score of one answer"
# These built-ins' curves go by their type, since a name such as `score` would say too little.
_NAMED_BY_TYPE = {"Judge": "judge", "ToolCalls": "tool_calls"}
_DECLARE_A_MEAN = " If it is the mean of a field, declare it with `mean_of`."
_HOW_ANSWERS_END = ("stop", "max_new_tokens")


@dataclass(frozen=True)
class Reward:
    key: str
    """Its place in the config, for messages."""
    name: str
    """TRL logs it as `rewards/<name>/mean`."""
    evaluator: GenerationEvaluator
    metric: str | None
    """The metric that is the reward. None if only the first scores will show which metrics there are."""
    weight: float = 1.0
    max_new_tokens: int | None = None
    """How many tokens of a completion are read, if the config says so."""

    def settings(self) -> dict[str, Any]:
        """Return all its settings, defaults included, for a resume to compare."""
        own = {"name": self.name, "metric": self.metric, "weight": self.weight, "max_new_tokens": self.max_new_tokens}
        return {"type": type(self.evaluator).__name__, **asdict(self.evaluator), **own}


def build_rewards(config: Any) -> list[Reward]:
    """Return the rewards of `trainer.reward`, which is one evaluator's config or a list of them."""
    if config is None:
        return []
    if not isinstance(config, list | tuple):
        keys_and_configs = [(KEY, config)]
    elif config:
        keys_and_configs = [(f"{KEY}[{position}]", entry) for position, entry in enumerate(config)]
    else:
        raise SettingError(KEY, "is an empty list. Give it at least one evaluator")
    rewards = []
    uses_of_name: Counter[str] = Counter()
    for key, entry in keys_and_configs:
        if isinstance(entry, Mapping) and "data" in entry:
            raise SettingError(f"{key}.data", "a reward scores the training rows. Name their columns under `data`")
        reward = build_reward(entry, key)
        uses_of_name[reward.name] += 1
        count = uses_of_name[reward.name]
        rewards.append(reward if count == 1 else replace(reward, name=f"{reward.name}_{count}"))
    if not any(reward.weight for reward in rewards):
        raise SettingError(KEY, "every `weight` is 0, so nothing would be learned")
    return rewards


def build_reward(config: Any, key: str) -> Reward:
    """Return one reward, given an evaluator or its config."""
    if isinstance(config, Evaluator):
        _check_class(type(config), key)
        _check_options(type(config), vars(config), key)
        if config.generate.num_return_sequences > 1:  # type: ignore[attr-defined]
            raise SettingError(f"{key}.generate.num_return_sequences", _NO_MEANING)
        return _reward_of(config, key, {}, None)
    if not isinstance(config, Mapping) or not (config.get("type") or config.get("_target_")):
        raise SettingError(key, "must be an evaluator with a `type` or a `_target_`, such as {type: exact_match}")
    cls = evaluator_class(config, key)
    _check_class(cls, key)
    _check_options(cls, config, key)
    for name in _FOR_MANY_ANSWERS:
        if name in config:
            raise SettingError(f"{key}.{name}", _NO_MEANING)
    generate = convert(config.get("generate", {}), dict, f"{key}.generate")
    for field in fields(Generate):
        if field.name in generate and field.name not in _HOW_ANSWERS_END:
            raise SettingError(
                f"{key}.generate.{field.name}", "TRL does the sampling. Set its fields, such as `temperature`"
            )
    # A user's evaluator may have a setting called `metric` or `name`, which then stays its own.
    own_keys = set(_OWN_KEYS) - {field.name for field in fields(cls)}
    own = {name: value for name, value in config.items() if name in own_keys and value is not None}
    settings = {name: value for name, value in config.items() if name not in own_keys}
    return _reward_of(build_evaluator({"data": {}} | settings, key), key, own, generate.get("max_new_tokens"))


def _check_class(cls: type[Evaluator], key: str) -> None:
    if issubclass(cls, BringsExamples):
        raise SettingError(key, f"{cls.__name__} brings its own rows, so it can't score the training rows")
    if not issubclass(cls, GenerationEvaluator):
        raise SettingError(key, f"{cls.__name__} doesn't score a generated answer, so it can't be a reward")
    for hook in ("predict", "join"):
        if getattr(cls, hook) is not getattr(GenerationEvaluator, hook):
            raise SettingError(key, f"{cls.__name__} has a `{hook}` of its own, and in training TRL writes the answers")


def _check_options(cls: type[Evaluator], settings: Mapping[str, Any], key: str) -> None:
    if cls.__module__.startswith("genexp."):
        for name, off in _BUILT_IN_OPTIONS_OFF.items():
            if settings.get(name, off) != off:
                raise SettingError(f"{key}.{name}", _NO_MEANING)


def _reward_of(evaluator: Any, key: str, own: Mapping[str, Any], max_new_tokens: int | None) -> Reward:
    kind = type(evaluator).__name__
    if has(evaluator, ScoresAgainstCorpus):
        raise SettingError(key, f"{kind} has corpus metrics, which depend on all the rows, so one answer has no score")
    weight = float(convert(own.get("weight", 1), float, f"{key}.weight"))
    if not math.isfinite(weight):
        raise SettingError(f"{key}.weight", f"must be a finite number, not {weight}")

    metric = convert(own.get("metric"), str | None, f"{key}.metric")
    main_metric = next((name for name, declared in evaluator.metrics.items() if declared.better), None)
    if metric is None and main_metric is None:
        raise SettingError(key, f"{kind} has no metric of which more or less is better")
    # A function without `keys` declares no field, since only its first result shows what it returns.
    declares_a_field = any(declared.better and declared.mean_of for declared in evaluator.metrics.values())
    if declares_a_field or not has(evaluator, MetricsKnownLate):
        metric = metric or main_metric
        field_of(evaluator, str(metric), key)

    name = convert(own.get("name") or own.get("metric") or _NAMED_BY_TYPE.get(kind) or main_metric, str, f"{key}.name")
    if not re.fullmatch(r"[\w@.-]+", name):
        raise SettingError(f"{key}.name", f"{name!r} names a curve, so it may hold only letters, digits, _ and -")
    return Reward(key, name, evaluator, metric, weight, max_new_tokens)


def field_of(evaluator: Evaluator, metric: str, key: str) -> str:
    """Return the field of `score` that holds one answer's value of the metric. Raise if there is none."""
    usable = {name: declared for name, declared in evaluator.metrics.items() if declared.better}
    if metric not in usable:
        raise SettingError(f"{key}.metric", unknown("metric", metric, usable))
    if field := _field(usable[metric]):
        return field
    others = [name for name, declared in usable.items() if _field(declared)]
    advice = f" Set `metric` to one that scores each answer: {', '.join(others)}." if others else _DECLARE_A_MEAN
    raise SettingError(key, f"{metric} is a corpus metric, so one answer has no score.{advice}")


def _field(metric: Metric) -> str | None:
    return metric.mean_of or metric.row_field
