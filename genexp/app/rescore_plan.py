"""Which evaluators `rescore` runs, and on whose saved answers. It refuses a setting that would change the answers."""

import dataclasses
from typing import Any, NamedTuple

from genexp.core import secrets
from genexp.core.errors import GenexpError, SettingError
from genexp.core.settings import may_change
from genexp.core.user_code import load_named
from genexp.data.spec import DataSpec
from genexp.evaluation.base import Evaluator, GenerationEvaluator
from genexp.evaluation.registry import SERVED_SUFFIX, build_evaluators, installed_class
from genexp.evaluators.tool_calls import ToolCalls
from genexp.runs import resume
from genexp.runs.added_scores import AddedScores
from genexp.runs.folder import RunFolder

_SECTIONS_THAT_MAY_CHANGE = ("eval", "select", "vars")
_KEYS_THAT_SHAPE_ANSWERS = (
    *("type", "_target_", "generate"),
    *("window", "stride"),  # perplexity's
    "turns",  # tool_calls'
    *("tasks", "num_fewshot", "limit", "chat", "template_args"),  # lm-eval's
)


class Rescoring(NamedTuple):
    """One evaluator's part in a `rescore`."""

    name: str
    evaluator: Evaluator
    settings: dict[str, Any]
    """Its config, secrets included."""
    answers_from: str
    """Its own name, or for a new evaluator, the name of the one whose answers it scores."""
    is_changed: bool
    """Whether the overrides added it, or changed its config."""


def plan(run: RunFolder, saved: dict[str, Any], values: dict[str, Any]) -> list[Rescoring]:
    """`saved` is the run's config, and `values` is that with the overrides."""
    for key in _differing_keys(saved, values):
        if key.partition(".")[0] not in _SECTIONS_THAT_MAY_CHANGE:
            raise SettingError(key, "can't change in `rescore`, which takes only overrides of `eval` and `select`")
    existing = {name: settings for name, settings in saved["eval"].items() if settings}
    wanted = {name: settings for name, settings in (values.get("eval") or {}).items() if settings is not None}
    answered = {name: wanted.get(name, settings) for name, settings in existing.items() if run.sample_steps(name)}

    rescorings = []
    for name, settings in wanted.items():
        resume.check_secrets_given({"eval": {name: settings}})
        if name not in existing:
            answers_from, settings = _borrow_answers(name, settings, _of_the_same_kind(name, answered, run))
            rescorings.append(Rescoring(name, _build(name, settings), settings, answers_from, is_changed=True))
            continue
        changed_keys = _differing_keys(existing[name], settings)
        if name in answered:
            for key in filter(_shapes_answers, changed_keys):
                advice = "Add an evaluator under another name" + (", with `evaluate`." if "." in key else ".")
                raise SettingError(f"eval.{name}.{key}", f"can't change, since the answers were made with it. {advice}")
            rescorings.append(Rescoring(name, _build(name, settings), settings, name, bool(changed_keys)))
        elif changed_keys:
            raise SettingError(f"eval.{name}", "has no saved answers yet")
    if not rescorings:
        raise GenexpError(f"{run.path} has no saved answers of an evaluator in its config")
    return rescorings


def _of_the_same_kind(name: str, answered: dict[str, Any], run: RunFolder) -> dict[str, Any]:
    """Return the evaluators whose answers a new one may score. It gets a server's only if its name says so too."""
    served = AddedScores.of(run).served()
    wants_served = bool(served) and name.endswith(SERVED_SUFFIX)
    same_kind = {other: settings for other, settings in answered.items() if (other in served) == wants_served}
    if served and not same_kind:
        raise SettingError(f"eval.{name}", f"would score a server's answers, so call it {name}{SERVED_SUFFIX}")
    return same_kind


def _build(name: str, settings: Any) -> Evaluator:
    return build_evaluators({name: settings})[name]


def _differing_keys(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """A secret that is given again is no difference."""
    old, new = (dict(resume.leaves(secrets.redact(values))) for values in (before, after))
    return [key for key in old | new if old.get(key) != new.get(key)]


def _shapes_answers(key: str) -> bool:
    """Whether an evaluator's key decides what the model is asked. The questions themselves are compared later."""
    section, _, inner_key = key.partition(".")
    if section != "data":
        return section in _KEYS_THAT_SHAPE_ANSWERS
    field = inner_key.partition(".")[0]
    return field != "target" and not may_change(DataSpec(), field, in_evaluator=True)


def _borrow_answers(name: str, settings: Any, answered: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the evaluator whose answers a new one scores, and the new one's config with what it takes from that."""
    if not isinstance(settings, dict) or not (settings.get("type") or settings.get("_target_")):
        build_evaluators(dict.fromkeys(answered) | {name: settings})  # This raises, and suggests a name that is close.
    if target := settings.get("_target_"):
        cls = load_named(str(target), f"eval.{name}._target_", "evaluator class", lambda value: isinstance(value, type))
    else:
        cls = installed_class(settings["type"], f"eval.{name}")

    fitting = {}
    for other_name, other_settings in answered.items():
        other = _build(other_name, other_settings)
        shared = {key: other_settings[key] for key in ("data", *_KEYS_THAT_SHAPE_ANSWERS[2:]) if key in other_settings}
        if isinstance(other, ToolCalls):
            shared.pop("turns", None)
            if issubclass(cls, ToolCalls):
                shared["turns"] = other.turns
            elif other.scores_every_turn:  # Its rows are turns, which no other kind of evaluator has.
                continue
        if isinstance(other, GenerationEvaluator) and issubclass(cls, GenerationEvaluator):
            generate = dataclasses.asdict(other.generate).items()
            defaults = dataclasses.asdict(type(other.generate)())
            # Evaluators differ in their default length, so that is spelled out.
            chosen = {key: value for key, value in generate if value != defaults[key] or key == "max_new_tokens"}
            shared["generate"] = chosen | shared.get("generate", {})
        elif type(other) is not cls:
            continue
        completed = shared | settings
        for key in ("data", "generate"):
            if key in shared and isinstance(settings.get(key), dict):
                completed[key] = shared[key] | settings[key]
        if set(_differing_keys(shared, {key: completed[key] for key in shared})) <= {"data.target"}:
            fitting[other_name] = completed

    if not fitting:
        raise SettingError(
            f"eval.{name}",
            "no evaluator of the run has saved answers of its kind, with its `data` and `generate`. Leave those out "
            "to take them from the run's evaluator, or use `evaluate` to ask the model.",
        )
    first = next(iter(fitting))
    if any(completed != fitting[first] for completed in fitting.values()):
        raise SettingError(
            f"eval.{name}",
            f"could score the answers of {' or '.join(fitting)}. Choose by its `data` or `generate`, as in "
            f"'eval.{name}.data=${{eval.{first}.data}}'",
        )
    every = answered[first].get("every")
    return first, fitting[first] if every is None else {"every": every} | fitting[first]
