"""An evaluator with its data read, checked and tokenised: everything that is done once per run."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from genexp.data.example import Example
from genexp.data.fingerprints import fingerprint
from genexp.data.images import check_image
from genexp.data.loading import iter_examples
from genexp.errors import GenexpError, under_key
from genexp.evaluation.base import Evaluator, data_spec, encoded_parts
from genexp.inference.audit import audited
from genexp.inference.batching import Budget
from genexp.inference.codec import Codec

log = logging.getLogger(__name__)


class Unit(NamedTuple):
    example: int
    request: Any


class Task:
    def __init__(self, name: str, evaluator: Evaluator, codec: Codec | None) -> None:
        """With no codec there is no model, and predictions come from the data."""
        self.name, self.evaluator, self.codec = name, evaluator, codec
        self.budget: Budget | None = None
        with under_key(f"eval.{name}"):
            self.examples = self._load()
            self.units = [Unit(each.index, request) for each in self.examples for request in self._requests(each)]
        self.costs = [evaluator.cost(unit.request) if codec else 1 for unit in self.units]
        self.fingerprint = fingerprint(self.examples)
        cut = sorted({unit.example for unit in self.units if any(each.cut for each in encoded_parts(unit.request))})
        self.too_long = len(cut)
        if cut:
            first = self.examples[cut[0]].origin
            log.warning("eval.%s: %d rows were cut to fit the model; the first is %s.", name, len(cut), first)

    def _load(self) -> Sequence[Example]:
        evaluator, codec = self.evaluator, self.codec
        if codec and codec.kind not in evaluator.model_kinds:
            raise GenexpError(
                f"needs a {' or '.join(evaluator.model_kinds)} model, and this one is a {codec.kind} model"
            )
        spec = data_spec(evaluator, with_model=codec is not None)
        stream = iter_examples(spec, one_per_image=evaluator.one_example_per_image)
        examples = list(audited(stream, codec, f"eval.{self.name}") if codec else stream)
        needs_answer = any("target" in need for need in evaluator.needs)
        for example in examples:
            if codec and example.image:
                check_image(example.image, example.origin)
            if needs_answer and example.messages and not example.references:
                raise GenexpError(f"{example.origin}: the conversation must end with the assistant's answer")
        prepared = evaluator.prepare(examples, codec)
        if [each.index for each in prepared] != list(range(len(examples))):
            raise GenexpError("`prepare` must return every example, in order")
        return prepared

    def _requests(self, example: Example) -> Sequence[Any]:
        if self.codec is None:
            return [self.evaluator.saved_prediction(example)]
        requests = self.evaluator.requests(example, self.codec)
        if not requests:
            raise GenexpError(f"{example.origin}: the row has no token to score")
        return requests
