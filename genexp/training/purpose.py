"""What a run's data and evaluators say about its model: the tokens that it must learn, and how it is to generate."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from genexp.backends.stopping import StopConditions
from genexp.codecs.codec import Codec
from genexp.core.requests import Generate
from genexp.evaluation.selection import Objective
from genexp.evaluation.task import Task
from genexp.models.blueprint import Blueprint
from genexp.models.decoding import Decoding
from genexp.training.dataset import TrainingData

_EXPORTED_OPTIONS = ("min_new_tokens", "repetition_penalty", "no_repeat_ngram_size")
_BEAM_OPTIONS = ("num_beams", "length_penalty", "early_stopping")


def for_training(
    blueprint: Blueprint, data: TrainingData, tasks: Sequence[Task], objective: Objective | None
) -> Blueprint:
    """Return the blueprint with its `taught_tokens` and `decoding`."""
    if blueprint.kind == "classifier":
        return blueprint
    codec = blueprint.codec
    special_tokens = {*codec.tokenizer.get_added_vocab().values(), *codec.tokenizer.all_special_ids}
    return replace(
        blueprint,
        taught_tokens=tuple(sorted(special_tokens & data.labelled_tokens())),
        decoding=_decoding(codec, data, tasks, objective),
    )


def _decoding(codec: Codec, data: TrainingData, tasks: Sequence[Task], objective: Objective | None) -> Decoding:
    """The evaluator that `select` names decides. Without one, an option counts if all that generate agree on it."""
    requested: dict[str, Generate] = {}
    for task in tasks:
        options = getattr(task.evaluator, "generate", None)
        if isinstance(options, Generate):
            requested[task.name] = options
    generating = [task for task in tasks if task.name in requested]
    deciding = [task for task in generating if objective and task.name == objective.instance] or generating

    is_chat = data.has_conversations or any(task.examples[0].messages is not None for task in generating)
    stops = [set(requested[task.name].stop_strings) for task in deciding]
    shared_stops = tuple(set.intersection(*stops)) if stops else ()
    arguments = [_generate_arguments(requested[task.name], task, codec) for task in deciding]
    agreed = {}
    for name, value in arguments[0].items() if arguments else ():
        if all(other.get(name) == value for other in arguments):
            agreed[name] = value
    return {
        "end_ids": sorted(StopConditions(codec, Generate(stop=shared_stops), None, is_chat).ids),
        "max_new_tokens": max((options.max_new_tokens for options in requested.values()), default=None),
        "options": agreed,
    }


def _generate_arguments(options: Generate, task: Task, codec: Codec) -> dict[str, Any]:
    """Return the arguments that plain `generate` needs for this evaluator's answers, apart from sampling."""
    names = _EXPORTED_OPTIONS + (_BEAM_OPTIONS if options.num_beams > 1 else ())
    arguments = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
    if codec.kind == "seq2seq":  # a multilingual decoder starts with its language's token
        arguments |= codec.prompt(task.examples[0]).start or {}
    return arguments
