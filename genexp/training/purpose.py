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
from genexp.runs.method_fields import Method
from genexp.training.dataset import TrainingData

_EXPORTED_OPTIONS = ("min_new_tokens", "repetition_penalty", "no_repeat_ngram_size")
_BEAM_OPTIONS = ("num_beams", "length_penalty", "early_stopping")


def for_training(
    blueprint: Blueprint, data: TrainingData, tasks: Sequence[Task], objective: Objective | None, method: Method = "sft"
) -> Blueprint:
    """Return the blueprint with its `taught_tokens` and `decoding`. Only SFT teaches a model new tokens."""
    if blueprint.kind == "classifier":
        return blueprint
    codec = blueprint.codec
    special_tokens = {*codec.tokenizer.get_added_vocab().values(), *codec.tokenizer.all_special_ids}
    return replace(
        blueprint,
        taught_tokens=tuple(sorted(special_tokens & data.labelled_tokens())) if method == "sft" else (),
        decoding=_decoding(codec, data, tasks, objective),
    )


def _decoding(codec: Codec, data: TrainingData, tasks: Sequence[Task], objective: Objective | None) -> Decoding:
    """Return how the exported model should generate.

    If `select` names an evaluator that generates, its options are used. Otherwise an option is used only if all the
    evaluators that generate agree on it.
    """
    options_by_task: dict[str, Generate] = {}
    for task in tasks:
        options = getattr(task.evaluator, "generate", None)
        if isinstance(options, Generate):
            options_by_task[task.name] = options
    generating = [task for task in tasks if task.name in options_by_task]
    selected = [task for task in generating if objective and task.name == objective.instance]
    deciding = selected or generating

    is_chat = data.has_conversations or any(task.examples[0].messages is not None for task in generating)
    stops = [set(options_by_task[task.name].stop_strings) for task in deciding]
    shared_stops = tuple(set.intersection(*stops)) if stops else ()
    arguments_per_task = [_generate_arguments(options_by_task[task.name], task, codec) for task in deciding]
    return {
        "end_ids": sorted(StopConditions(codec, Generate(stop=shared_stops), None, is_chat).ids),
        "max_new_tokens": max((options.max_new_tokens for options in options_by_task.values()), default=None),
        "options": _shared_items(arguments_per_task),
    }


def _shared_items(mappings: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the items that have the same value in all the mappings."""
    if not mappings:
        return {}
    first, *rest = mappings
    return {name: value for name, value in first.items() if all(mapping.get(name) == value for mapping in rest)}


def _generate_arguments(options: Generate, task: Task, codec: Codec) -> dict[str, Any]:
    """Return the arguments that plain `generate` needs for this evaluator's answers, apart from sampling."""
    names = _EXPORTED_OPTIONS + (_BEAM_OPTIONS if options.num_beams > 1 else ())
    arguments = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
    if codec.kind == "seq2seq":  # a multilingual decoder starts with its language's token
        arguments |= codec.prompt(task.examples[0]).start or {}
    return arguments
