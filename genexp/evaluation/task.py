"""An evaluator with its data read, checked and tokenised: everything that is done once per run."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from genexp.codecs.audit import Audit, Findings, warn_of_unused_keys
from genexp.codecs.codec import Codec
from genexp.core.errors import GenexpError, under_key
from genexp.core.requests import Encoded
from genexp.data.chat_rows import IMAGE_COLUMNS
from genexp.data.example import Example
from genexp.data.fields import Field
from genexp.data.fingerprints import fingerprint
from genexp.data.images import check_image
from genexp.data.loading import iter_examples, with_default_columns
from genexp.data.row import Row, cell, is_blank, matching_columns
from genexp.data.spec import DataSpec
from genexp.evaluation import ceiling
from genexp.evaluation.base import Evaluator, GenerationEvaluator, Metric, Sample, data_spec, grouped_by
from genexp.evaluation.groups import groups_of
from genexp.evaluation.predict import Predictor, Requests, Saved
from genexp.evaluation.summarise import with_subsets

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    name: str
    evaluator: Evaluator
    examples: Sequence[Example]
    predictor: Predictor
    counts: dict[str, float] = field(default_factory=lambda: {"too_long": 0})
    """The metrics that are known before anything is predicted."""
    groups: Sequence[str] = ()
    group_columns: Sequence[str] = ()
    within_groups: Sequence[Example] = ()
    """The examples as prepared with their group alone, where that differs."""
    seen: frozenset[int] = frozenset()

    @property
    def declared(self) -> dict[str, Metric]:
        return with_subsets(self.evaluator.metrics, set(self.groups), 0 < len(self.seen) < len(self.examples))

    def having_seen(self, seen: frozenset[int]) -> "Task":
        return replace(self, seen=seen, counts=self.counts | {"seen_in_training": len(seen)})

    def marks(self, index: int) -> Sample:
        """What a sample keeps of its row, and what is known about it."""
        example = self.examples[index]
        columns = [*self.evaluator.keep_columns, *self.group_columns]
        marks = _own_id(example) | {name: cell(Row(example.row, example.origin), name) for name in columns}
        if self.groups:
            marks |= (
                {"source_group": marks["group"]} if marks.get("group", self.groups[index]) != self.groups[index] else {}
            )
            marks["group"] = self.groups[index]
        return marks | ({"seen_in_training": True} if index in self.seen else {})

    @property
    def fingerprint(self) -> dict[str, str]:
        return fingerprint(self.examples)


def _own_id(example: Example) -> Sample:
    """Return {"id": the row's id}, or nothing if it has none. The column's name is matched as any other's is."""
    for column in matching_columns("id", example.row)[:1]:
        value = example.row[column]
        if isinstance(value, float) and value.is_integer():  # pandas writes whole numbers so, once one is missing
            return {"id": int(value)}
        if not is_blank(value) and not isinstance(value, list | tuple | Mapping):
            return {"id": value if isinstance(value, str | int | float) else str(value)}
    return {}


def make_tasks(evaluators: Mapping[str, Evaluator], codec: Codec | None) -> list[Task]:
    """With no codec there is no model, and predictions come from the data."""
    tasks = []
    for name, evaluator in evaluators.items():
        with under_key(f"eval.{name}"):
            task = _for_model(name, evaluator, codec) if codec else _for_saved_predictions(name, evaluator)
            tasks.append(_with_groups(task, codec))
            for index in range(len(task.examples)) if evaluator.keep_columns else ():
                tasks[-1].marks(index)  # a missing column is found now
    return tasks


def _with_groups(task: Task, codec: Codec | None) -> Task:
    if not (field := grouped_by(task.evaluator)):
        return task
    task = replace(task, groups=groups_of(task.examples, field), group_columns=Field("group_by", field).columns)
    if not task.evaluator.scores_depend_on_the_corpus:
        return task
    members = defaultdict(list)
    for example, group in zip(task.examples, task.groups, strict=True):
        members[group].append(example)
    prepared = (each for group in members.values() for each in task.evaluator.prepare(group, codec))
    return replace(task, within_groups=sorted(prepared, key=lambda each: each.index))


def _for_model(name: str, evaluator: Evaluator, codec: Codec) -> Task:
    if codec.kind not in evaluator.model_kinds:
        raise GenexpError(f"needs a {' or '.join(evaluator.model_kinds)} model, and this one is a {codec.kind} model")
    spec = evaluator.data if evaluator.brings_its_examples else data_spec(evaluator, with_model=True)
    if codec.kind == "vision" and spec.messages:
        spec = with_default_columns(spec, {"image": IMAGE_COLUMNS[:2]})
    warn_of_unused_keys(spec, codec, f"eval.{name}")
    examples = _read(name, evaluator, spec, codec)
    for example in examples:
        for image in example.images:
            check_image(image, example.origin)
    audit = Audit(codec, spec)
    requests = Requests(name, evaluator, prepared := _prepared(evaluator, examples, codec), codec, audit)
    for warning in audit.findings.warnings(f"eval.{name}"):
        log.warning("%s", warning)
    counts: dict[str, float] = {"too_long": len(requests.cut)}
    if audit.findings.unknown_tokens:
        counts["unknown_tokens"] = audit.findings.unknown_tokens
    if requests.cut and spec.too_long == "skip":
        examples = _without(examples, requests.cut, "are too long for the model")
        prepared = _prepared(evaluator, examples, codec)
        requests = Requests(name, evaluator, prepared, codec, Audit(codec, spec))
    rows = [
        ceiling.Row(examples[unit.example], prepared[unit.example], unit.request)
        for unit in requests.units
        if isinstance(unit.request, Encoded)
    ]
    if len(rows) == len(examples):  # a plugin may ask in some other way
        counts |= _check_references(name, evaluator, rows, codec)
    return Task(name, evaluator, prepared, requests, counts)


def _check_references(
    name: str, evaluator: Evaluator, rows: Sequence[ceiling.Row], codec: Codec | None
) -> dict[str, float]:
    """Warn of references that no model could score with, and return the `ceiling` metric if the evaluator has one."""
    if not isinstance(evaluator, GenerationEvaluator):
        return {}
    value, warnings = ceiling.find_ceiling(name, evaluator, rows, codec)
    for warning in warnings:
        log.warning("%s", warning)
    return {} if value is None else {"ceiling": value}


def _for_saved_predictions(name: str, evaluator: Evaluator) -> Task:
    if evaluator.brings_its_examples:
        raise GenexpError(f"{type(evaluator).__name__} needs a model, so it can't run with mode=score")
    examples = _read(name, evaluator, data_spec(evaluator, with_model=False), None)
    prepared = _prepared(evaluator, examples, None)
    rows = [ceiling.Row(source, example, None) for source, example in zip(examples, prepared, strict=True)]
    counts = {"too_long": 0} | _check_references(name, evaluator, rows, None)
    return Task(name, evaluator, prepared, Saved(evaluator, prepared), counts)


def _read(name: str, evaluator: Evaluator, spec: DataSpec, codec: Codec | None) -> Sequence[Example]:
    if codec and evaluator.brings_its_examples:
        return evaluator.own_examples(codec)
    examples = list(iter_examples(spec, one_per_image=evaluator.one_example_per_image, for_scoring=True))
    left_out, findings = evaluator.left_out(examples, codec), Findings()
    for index, reason in left_out.items():
        findings.add(reason, examples[index].origin)
    kept = _without(examples, left_out, next(iter(left_out.values()))) if left_out else examples
    for warning in findings.warnings(f"eval.{name}"):
        log.warning("%s", warning)
    return kept


def _without(examples: Sequence[Example], indexes: Collection[int], reason: str) -> Sequence[Example]:
    if len(indexes) == len(examples):
        raise GenexpError(f"all {len(examples)} rows {reason}")
    return [replace(each, index=at) for at, each in enumerate(each for each in examples if each.index not in indexes)]


def _prepared(evaluator: Evaluator, examples: Sequence[Example], codec: Codec | None) -> Sequence[Example]:
    for example in examples if any("target" in need for need in evaluator.needs) else ():
        if example.messages and not example.references:
            raise GenexpError(f"{example.origin}: the conversation must end with the assistant's answer")
    prepared = evaluator.prepare(examples, codec)
    if [each.index for each in prepared] != list(range(len(examples))):
        raise GenexpError("`prepare` must return every example, in order")
    return prepared
