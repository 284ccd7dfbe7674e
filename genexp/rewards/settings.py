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
from genexp.evaluation.registry import BUILT_IN, build_evaluator

KEY = "trainer.reward"
_OWN_KEYS = ("weight", "metric", "name")
# These say when an evaluator runs, or how many rows' scores are summed up. One answer's score has no use for them.
_NOT_FOR_ONE_ANSWER = (
    *(field.name for field in fields(Evaluator) if field.name != "data"),
    "pass_at",
    "against",
    "turns",
)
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
        return _checked(config, key, {}, None)
    if not isinstance(config, Mapping) or not (config.get("type") or config.get("_target_")):
        raise SettingError(key, "must be an evaluator with a `type` or a `_target_`, such as {type: exact_match}")
    settings = {name: value for name, value in config.items() if name not in _OWN_KEYS}
    if config.get("type") in ("lm_eval", "inspect"):
        raise SettingError(f"{key}.type", f"{config['type']} brings its own rows, so it can't score the training rows")
    for name in _NOT_FOR_ONE_ANSWER:
        if name in settings and "_target_" not in settings:
            raise SettingError(f"{key}.{name}", "has no meaning for a reward, which is the score of one answer")
    generate = convert(settings.get("generate") or {}, dict, f"{key}.generate")
    for name in generate:
        if name not in _HOW_ANSWERS_END and name in (field.name for field in fields(Generate)):
            raise SettingError(f"{key}.generate.{name}", "TRL does the sampling. Set its fields, such as `temperature`")
    own = {name: config[name] for name in _OWN_KEYS if config.get(name) is not None}
    return _checked(build_evaluator({"data": {}} | settings, key), key, own, generate.get("max_new_tokens"))


def _checked(evaluator: Evaluator, key: str, own: Mapping[str, Any], max_new_tokens: int | None) -> Reward:
    kind = type(evaluator).__name__
    if not isinstance(evaluator, GenerationEvaluator) or has(evaluator, BringsExamples):
        raise SettingError(key, f"{kind} doesn't score a generated answer, so it can't be a reward")
    if has(evaluator, ScoresAgainstCorpus):
        raise SettingError(key, f"{kind} has corpus metrics, which score an answer against all the others")
    weight = float(convert(own.get("weight", 1), float, f"{key}.weight"))
    if not math.isfinite(weight):
        raise SettingError(f"{key}.weight", f"must be a finite number, not {weight}")

    metric = convert(own.get("metric"), str | None, f"{key}.metric")
    main_metric = next((name for name, declared in evaluator.metrics.items() if declared.better), None)
    if metric is None and main_metric is None:
        raise SettingError(key, f"{kind} has no metric of which more or less is better")
    is_known = not has(evaluator, MetricsKnownLate) or any(
        declared.better and declared.mean_of for declared in evaluator.metrics.values()
    )
    if is_known:
        metric = metric or main_metric
        field_of(evaluator, str(metric), key)

    # A built-in whose main metric has a vague name, such as a judge's `score`, goes by its type.
    by_type = {target.rpartition(":")[2]: name for name, target in BUILT_IN.items() if name in ("judge", "tool_calls")}
    name = convert(own.get("name") or own.get("metric") or by_type.get(kind) or main_metric, str, f"{key}.name")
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
    advice = f" Set `metric` to one that scores each answer: {', '.join(others)}." if others else ""
    raise SettingError(key, f"{metric} is a corpus metric, so one answer has no score.{advice}")


def _field(metric: Metric) -> str | None:
    return metric.mean_of or metric.row_field
