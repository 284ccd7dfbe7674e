"""From evaluators to tasks: reading their data, checking it, and making its requests."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import cast

from genexp.codecs.audit import Audit, Findings, findings_without_a_model, too_long_for, warn_of_unused_keys
from genexp.codecs.codec import Codec
from genexp.codecs.messages import MessageCodec, MessageRequest
from genexp.core.errors import GenexpError, SettingError, under_key
from genexp.core.requests import Encoded
from genexp.data.chat_rows import IMAGE_COLUMNS
from genexp.data.example import Example
from genexp.data.fields import Field
from genexp.data.images import check_image
from genexp.data.loading import iter_examples, with_default_columns
from genexp.data.spec import DataSpec
from genexp.evaluation import ceiling
from genexp.evaluation.base import Evaluator, GenerationEvaluator
from genexp.evaluation.capabilities import (
    BringsExamples,
    LeavesOutRows,
    OneExamplePerImage,
    ReadsExamples,
    ScoresAgainstCorpus,
    ScoresSavedPredictions,
    has,
)
from genexp.evaluation.columns import data_spec, needs_references
from genexp.evaluation.groups import cluster_field, find_clusters, group_field, groups_of
from genexp.evaluation.predict import Requests, SavedPredictions
from genexp.evaluation.task import Task
from genexp.evaluation.unanswered import Unanswered, is_unanswered

log = logging.getLogger(__name__)


def make_tasks(evaluators: Mapping[str, Evaluator], codec: Codec | MessageCodec | None) -> list[Task]:
    """With no codec there is no model, and the predictions come from the data."""
    tasks = []
    for name, evaluator in evaluators.items():
        with under_key(f"eval.{name}"):
            if codec is None:
                task = with_groups(_task_for_saved_predictions(name, evaluator), None)
            elif isinstance(codec, MessageCodec):
                task = with_groups(_task_for_messages(name, evaluator, codec), None)
            else:
                task = with_groups(_task_for_tokens(name, evaluator, codec), codec)
            task = with_clusters(task)
            if evaluator.keep_columns:
                for example in task.examples:
                    task.source_columns(example.index)  # a missing column raises now, and not after generating
            tasks.append(task)
    return tasks


def _task_for_tokens(name: str, evaluator: Evaluator, codec: Codec) -> Task:
    if codec.kind not in evaluator.model_kinds:
        raise GenexpError(f"needs a {' or '.join(evaluator.model_kinds)} model, and this one is a {codec.kind} model")
    brings_examples = has(evaluator, BringsExamples)
    spec = evaluator.data if brings_examples else data_spec(evaluator, with_model=True)
    if codec.kind == "vision" and spec.messages:
        spec = with_default_columns(spec, {"image": IMAGE_COLUMNS[:2]})
    warn_of_unused_keys(spec, codec, f"eval.{name}")
    examples = (
        evaluator.own_examples(codec) if has(evaluator, BringsExamples) else read_examples(name, evaluator, spec, codec)
    )
    _check_images(examples)

    prepared, audit = prepare_examples(evaluator, examples, codec), Audit(codec, spec)
    requests = Requests(name, evaluator, prepared, codec, audit)
    _warn(audit.findings.warnings(f"eval.{name}"))
    counts: dict[str, float] = {"too_long": len(requests.too_long)}
    if audit.findings.unknown_tokens:
        counts["unknown_tokens"] = audit.findings.unknown_tokens
    if requests.too_long and spec.too_long == "skip":
        examples = _without(examples, requests.too_long, too_long_for(spec.max_length))
        prepared = prepare_examples(evaluator, examples, codec)
        requests = Requests(name, evaluator, prepared, codec)

    prompts = [unit.request for unit in requests.units]
    has_one_prompt_per_example = len(prompts) == len(examples) and all(isinstance(p, Encoded) for p in prompts)
    if has_one_prompt_per_example:  # a plugin may ask the model in some other way
        counts |= _check_references(name, evaluator, examples, prepared, prompts, codec)
    return Task(name, evaluator, prepared, requests, counts)


def _task_for_messages(name: str, evaluator: Evaluator, codec: MessageCodec) -> Task:
    may_generate = has(evaluator, BringsExamples) or isinstance(evaluator, GenerationEvaluator)
    if not may_generate:
        return _task_for_likelihoods(name, evaluator, codec)
    examples = evaluator.own_examples(cast(Codec, codec)) if has(evaluator, BringsExamples) else None
    if examples is None:
        examples = read_examples(name, evaluator, codec.checked_data(data_spec(evaluator, with_model=True)), None)
        _warn(findings_without_a_model(examples).warnings(f"eval.{name}"))
    _check_images(examples)
    prepared = prepare_examples(evaluator, examples, None)
    requests = Requests(name, evaluator, prepared, codec)
    if isinstance(evaluator, GenerationEvaluator):
        for unit in requests.units:
            if isinstance(unit.request, MessageRequest):
                codec.check(unit.request, evaluator.generate)
    counts = {**codec.known_counts, "too_long": len(requests.too_long)}
    return Task(name, evaluator, prepared, requests, counts | _check_references(name, evaluator, examples, prepared))


def _task_for_likelihoods(name: str, evaluator: Evaluator, codec: MessageCodec) -> Task:
    """A back end that takes messages may score tokens too."""
    if "causal" not in evaluator.model_kinds:
        raise GenexpError(f"needs a {' or '.join(evaluator.model_kinds)} model that genexp loads itself")
    task = _task_for_tokens(name, evaluator, codec.for_likelihoods())
    if any(example.images for example in task.examples):
        raise SettingError("data.image", "a server gives log-likelihoods only of text")
    return replace(task, counts={**codec.known_counts, **task.counts})


def _task_for_saved_predictions(name: str, evaluator: Evaluator) -> Task:
    read_prediction = evaluator.saved_prediction if has(evaluator, ScoresSavedPredictions) else None
    if read_prediction is None or has(evaluator, BringsExamples):
        raise GenexpError(f"{type(evaluator).__name__} needs a model, so it can't run with mode=score")
    examples = read_examples(name, evaluator, data_spec(evaluator, with_model=False), None)
    _warn(findings_without_a_model(examples).warnings(f"eval.{name}"))
    prepared = prepare_examples(evaluator, examples, None)
    predictions = []
    for example in prepared:
        has_no_answer = example.spec.prediction == "prediction" and is_unanswered(example.row)  # in a samples file
        predictions.append(Unanswered(str(example.row["error"])) if has_no_answer else read_prediction(example))
    counts = {"too_long": 0} | _check_references(name, evaluator, examples, prepared)
    return Task(name, evaluator, prepared, SavedPredictions(evaluator, predictions), counts)


def read_examples(name: str, evaluator: Evaluator, spec: DataSpec, codec: Codec | None) -> Sequence[Example]:
    if has(evaluator, ReadsExamples):
        examples = list(evaluator.read_examples(name, spec))
    else:
        examples = list(iter_examples(spec, one_per_image=has(evaluator, OneExamplePerImage), for_scoring=True))
    reasons = evaluator.left_out(examples, codec) if has(evaluator, LeavesOutRows) else {}
    if not reasons:
        return examples
    kept, findings = _without(examples, reasons, next(iter(reasons.values()))), Findings()
    for index, reason in reasons.items():
        findings.add(reason, examples[index].origin)
    _warn(findings.warnings(f"eval.{name}"))
    return kept


def _without(examples: Sequence[Example], indexes: Collection[int], reason: str) -> Sequence[Example]:
    """Return the other examples, numbered anew."""
    if len(indexes) == len(examples):
        raise GenexpError(f"all {len(examples)} rows {reason}")
    kept = [example for example in examples if example.index not in indexes]
    return [replace(example, index=index) for index, example in enumerate(kept)]


def _check_images(examples: Sequence[Example]) -> None:
    for example in examples:
        for image in example.images:
            check_image(image, example.origin)


def prepare_examples(evaluator: Evaluator, examples: Sequence[Example], codec: Codec | None) -> Sequence[Example]:
    if needs_references(evaluator):
        for example in examples:
            if example.messages and not example.references:
                raise GenexpError(f"{example.origin}: the conversation must end with the assistant's answer")
    prepared = evaluator.prepare(examples, codec)
    if [example.index for example in prepared] != list(range(len(examples))):
        raise GenexpError("`prepare` must return every example, in order")
    return prepared


def _check_references(
    name: str,
    evaluator: Evaluator,
    examples: Sequence[Example],
    prepared: Sequence[Example],
    prompts: Sequence[Encoded] | None = None,
    codec: Codec | None = None,
) -> dict[str, float]:
    """Warn of references that no model could score with, and return the `ceiling` metric if the evaluator has one."""
    if not isinstance(evaluator, GenerationEvaluator):
        return {}
    rows = [
        ceiling.Row(example, prepared[example.index], prompts[example.index] if prompts else None)
        for example in examples
    ]
    value, warnings = ceiling.find_ceiling(name, evaluator, rows, codec)
    _warn(warnings)
    return {} if value is None else {"ceiling": value}


def with_groups(task: Task, codec: Codec | None) -> Task:
    field = group_field(task.evaluator)
    if not field:
        return task
    task = replace(task, groups=groups_of(task.examples, field), group_columns=Field("group_by", field).columns)
    return _prepared_within_groups(task, codec) if has(task.evaluator, ScoresAgainstCorpus) else task


def with_clusters(task: Task) -> Task:
    field = cluster_field(task.evaluator)
    if not field and not any(example.turn for example in task.examples):
        return task
    columns = [*task.group_columns, *(Field("cluster_by", field).columns if field else ())]
    return replace(task, clusters=find_clusters(task.examples, field), group_columns=columns)


def _prepared_within_groups(task: Task, codec: Codec | None) -> Task:
    examples_by_group = defaultdict(list)
    for example, group in zip(task.examples, task.groups, strict=True):
        examples_by_group[group].append(example)
    within_groups: list[Example] = []
    for examples in examples_by_group.values():
        within_groups += task.evaluator.prepare(examples, codec)
    return replace(task, within_groups=sorted(within_groups, key=lambda example: example.index))


def _warn(warnings: Sequence[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)
