"""An evaluator with its data read, checked and tokenised: everything that is done once per run."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from genexp.codecs.audit import Audit, Findings, warn_of_unused_keys
from genexp.codecs.codec import Codec
from genexp.core.errors import GenexpError, under_key
from genexp.data.chat_rows import IMAGE_COLUMNS
from genexp.data.example import Example
from genexp.data.fingerprints import fingerprint
from genexp.data.images import check_image
from genexp.data.loading import iter_examples, with_default_columns
from genexp.data.spec import DataSpec
from genexp.evaluation.base import Evaluator, data_spec
from genexp.evaluation.predict import Predictor, Requests, Saved

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    name: str
    evaluator: Evaluator
    examples: Sequence[Example]
    predictor: Predictor
    counts: dict[str, float] = field(default_factory=lambda: {"too_long": 0})
    """The metrics that are known before anything is predicted."""

    @property
    def fingerprint(self) -> dict[str, str]:
        return fingerprint(self.examples)


def make_tasks(evaluators: Mapping[str, Evaluator], codec: Codec | None) -> list[Task]:
    """With no codec there is no model, and predictions come from the data."""
    tasks = []
    for name, evaluator in evaluators.items():
        with under_key(f"eval.{name}"):
            tasks.append(_for_model(name, evaluator, codec) if codec else _for_saved_predictions(name, evaluator))
    return tasks


def _for_model(name: str, evaluator: Evaluator, codec: Codec) -> Task:
    if codec.kind not in evaluator.model_kinds:
        raise GenexpError(f"needs a {' or '.join(evaluator.model_kinds)} model, and this one is a {codec.kind} model")
    spec = data_spec(evaluator, with_model=True)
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
        prepared = _prepared(evaluator, _without(examples, requests.cut, "are too long for the model"), codec)
        requests = Requests(name, evaluator, prepared, codec, Audit(codec, spec))
    return Task(name, evaluator, prepared, requests, counts)


def _for_saved_predictions(name: str, evaluator: Evaluator) -> Task:
    examples = _prepared(evaluator, _read(name, evaluator, data_spec(evaluator, with_model=False), None), None)
    return Task(name, evaluator, examples, Saved(evaluator, examples))


def _read(name: str, evaluator: Evaluator, spec: DataSpec, codec: Codec | None) -> Sequence[Example]:
    examples = list(iter_examples(spec, one_per_image=evaluator.one_example_per_image))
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
