"""An evaluator with its data read, checked and tokenised: everything that is done once per run."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from genexp.codecs.audit import audited
from genexp.codecs.codec import Codec
from genexp.core.errors import GenexpError, under_key
from genexp.data.example import Example
from genexp.data.fingerprints import fingerprint
from genexp.data.images import check_image
from genexp.data.loading import iter_examples
from genexp.evaluation.base import Evaluator, data_spec
from genexp.evaluation.predict import Predictor, Requests, Saved

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    name: str
    evaluator: Evaluator
    examples: Sequence[Example]
    predictor: Predictor

    @property
    def fingerprint(self) -> dict[str, str]:
        return fingerprint(self.examples)

    @property
    def counts(self) -> dict[str, float]:
        """The metrics that are known before anything is predicted."""
        return {"too_long": len(self.predictor.cut)}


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
    examples = list(audited(_read(evaluator, with_model=True), codec, f"eval.{name}"))
    for example in examples:
        if example.image:
            check_image(example.image, example.origin)
    prepared = _prepared(evaluator, examples, codec)
    requests = Requests(name, evaluator, prepared, codec)
    if requests.cut:
        first = prepared[requests.cut[0]].origin
        log.warning("eval.%s: %d rows were cut to fit the model; the first is %s.", name, len(requests.cut), first)
    return Task(name, evaluator, prepared, requests)


def _for_saved_predictions(name: str, evaluator: Evaluator) -> Task:
    examples = _prepared(evaluator, list(_read(evaluator, with_model=False)), None)
    return Task(name, evaluator, examples, Saved(evaluator, examples))


def _read(evaluator: Evaluator, with_model: bool) -> Iterable[Example]:
    return iter_examples(data_spec(evaluator, with_model), one_per_image=evaluator.one_example_per_image)


def _prepared(evaluator: Evaluator, examples: Sequence[Example], codec: Codec | None) -> Sequence[Example]:
    for example in examples if any("target" in need for need in evaluator.needs) else ():
        if example.messages and not example.references:
            raise GenexpError(f"{example.origin}: the conversation must end with the assistant's answer")
    prepared = evaluator.prepare(examples, codec)
    if [each.index for each in prepared] != list(range(len(examples))):
        raise GenexpError("`prepare` must return every example, in order")
    return prepared
