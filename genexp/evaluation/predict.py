"""Getting a prediction for each example, from a back end or from the data. Each rank ends up with its own share."""

import dataclasses
import functools
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from genexp.backends.protocol import Backend, Model
from genexp.core import ranks
from genexp.core.errors import GenexpError
from genexp.core.requests import Generate
from genexp.data.example import Example
from genexp.evaluation.base import Evaluator, GenerationEvaluator, encoded_parts
from genexp.evaluation.capabilities import HandlesFailedRequests, has
from genexp.evaluation.partitions import check_partition
from genexp.evaluation.prefix_partitions import PrefixPartitioner
from genexp.evaluation.rank_errors import attempt
from genexp.evaluation.recorder import Recorder
from genexp.evaluation.unanswered import Unanswered

if TYPE_CHECKING:
    from genexp.codecs.audit import Audit

Batch = list[int]
"""The positions of the requests that go into one call of the evaluator's `predict`."""


class Predictions(NamedTuple):
    by_example: dict[int, Any]
    """Those that this rank is to score, by the example's index."""
    path: str
    """Which code path made them, for the log."""


class Predictor(Protocol):
    def predict(self, backend: Backend | None, recorder: Recorder) -> Predictions: ...


class Unit(NamedTuple):
    """One request, which is the smallest piece of work that can go to a rank."""

    example: int
    request: Any


class Requests:
    """An evaluator's requests for all its examples. They are made once, and answered at every evaluation."""

    def __init__(
        self, name: str, evaluator: Evaluator, examples: Sequence[Example], codec: Any, audit: "Audit | None" = None
    ) -> None:
        self._name, self._evaluator = name, evaluator
        self.units: list[Unit] = []
        self.too_long: set[int] = set()
        """The indexes of the examples that had to be cut to fit the model."""
        for example in examples:
            requests = evaluator.requests(example, codec)
            if not requests:
                raise GenexpError(f"{example.origin}: the row has no token to score")
            self.units += [Unit(example.index, request) for request in requests]
            sequences = [sequence for request in requests for sequence in encoded_parts(request)]
            if audit:
                audit.note(example, sequences)
            if any(sequence.cut for sequence in sequences):
                self.too_long.add(example.index)
        self._costs = [evaluator.cost(unit.request) for unit in self.units]
        self._plans: dict[tuple[int, bool], list[list[Batch]]] = {}

    def predict(self, backend: Backend | None, recorder: Recorder) -> Predictions:
        if backend is None:
            raise GenexpError(f"eval.{self._name} was prepared for a model, and has none")
        setting = (ranks.world_size(), backend.reproducible)
        if setting not in self._plans:
            self._plans[setting] = self._plan(*setting)
        batches_by_rank = self._plans[setting]
        own_batches = batches_by_rank[ranks.rank()]

        # A rank that failed still has to leave `serve` normally, because the others may need its shards of the weights.
        with (
            recorder.progress(self._name, sum(map(len, own_batches))) as advance,
            backend.serve(self._name, self._evaluator.batch_size, advance) as model,
        ):
            asking = attempt(lambda: self._ask(model, own_batches), recorder.failed)
        outputs_by_example = self._collect_by_example(batches_by_rank, asking.value_if_no_rank_failed())

        def join() -> dict[int, Any]:
            return {index: self._join(outputs) for index, outputs in outputs_by_example.items()}

        predictions = attempt(join, recorder.failed).value_if_no_rank_failed()
        return Predictions(predictions, ", ".join(dict.fromkeys(model.paths)))

    def asks_the_same_as(self, other: object) -> bool:
        """Whether the other evaluator's generations can stand for this one's. Every rank gets the same answer."""
        if not isinstance(other, Requests) or self._decoding is None or self._decoding != other._decoding:
            return False
        return len(self.units) == len(other.units) and self._digest == other._digest

    @property
    def _decoding(self) -> tuple[Generate, object] | None:
        """The settings that answers depend on, or None if the evaluator may do more than plainly generate."""
        evaluator = self._evaluator
        if not isinstance(evaluator, GenerationEvaluator):
            return None
        overrides_predict = type(evaluator).predict is not GenerationEvaluator.predict
        overrides_join = type(evaluator).join is not Evaluator.join
        return None if overrides_predict or overrides_join else (evaluator.generate, evaluator.batch_size)

    @functools.cached_property
    def _digest(self) -> bytes:
        """A hash of the requests, apart from which file and row each came from."""
        digest = hashlib.sha256()
        for index, request in self.units:
            for field in dataclasses.fields(request):
                value = None if field.name == "origin" else getattr(request, field.name)
                digest.update(repr((index, value.tobytes() if isinstance(value, np.ndarray) else value)).encode())
        return digest.digest()

    def _plan(self, world_size: int, reproducible: bool) -> list[list[Batch]]:
        """Return each rank's batches. A rank has just one, unless the batches must be the same on any world size."""
        overrides_shard = type(self._evaluator).shard is not Evaluator.shard
        if not reproducible and (world_size == 1 or overrides_shard):
            return [[list(positions)] for positions in _partition(self._evaluator, self._costs)]

        # Requests with a common prefix go to the same rank, which then computes that prefix once.
        sequences = [[sequence.ids for sequence in encoded_parts(unit.request)] for unit in self.units]
        partitioner = PrefixPartitioner(sequences, self._costs)
        if not reproducible:
            return [[positions] for positions in partitioner.partition(world_size)]

        # Rounding depends on a batch's shape. So the data alone fixes the batches, and ranks get whole ones.
        batches = partitioner.fixed_batches()
        batch_indexes_by_rank = _partition(self._evaluator, [partitioner.cost(batch) for batch in batches])
        return [[batches[index] for index in batch_indexes] for batch_indexes in batch_indexes_by_rank]

    def _ask(self, model: Model, batches: Sequence[Batch]) -> dict[int, Any]:
        """Return each request's output, by its position."""
        outputs_by_position: dict[int, Any] = {}
        for batch in filter(None, batches):
            outputs = self._evaluator.predict(model, [self.units[position].request for position in batch])
            if len(outputs) != len(batch):
                raise GenexpError(f"`predict` gave {len(outputs)} outputs for {len(batch)} requests")
            outputs_by_position.update(zip(batch, outputs, strict=True))
        failures = {} if has(self._evaluator, HandlesFailedRequests) else getattr(model, "failures", {})
        for position in outputs_by_position:
            if self.units[position].example in failures:
                outputs_by_position[position] = Unanswered(failures[self.units[position].example])
        return outputs_by_position

    def _join(self, outputs: Sequence[Any]) -> Any:
        """An example has no answer if any of its requests failed."""
        failed = [output for output in outputs if isinstance(output, Unanswered)]
        return failed[0] if failed else self._evaluator.join(outputs)

    def _collect_by_example(
        self, batches_by_rank: Sequence[Sequence[Batch]], outputs: dict[int, Any]
    ) -> dict[int, list[Any]]:
        """Return the outputs of each example that this rank scores. One that spans ranks goes to the first of them."""
        ranks_of_example = defaultdict(set)
        for rank, batches in enumerate(batches_by_rank):
            for batch in batches:
                for position in batch:
                    ranks_of_example[self.units[position].example].add(rank)

        spanning = {index for index, holders in ranks_of_example.items() if len(holders) > 1}
        if spanning:
            to_send = {place: output for place, output in outputs.items() if self.units[place].example in spanning}
            for received in ranks.all_gather(to_send):
                outputs = outputs | received

        outputs_by_example, own_rank = defaultdict(list), ranks.rank()
        for position in sorted(outputs):
            index = self.units[position].example
            if min(ranks_of_example[index]) == own_rank:
                outputs_by_example[index].append(outputs[position])
        return outputs_by_example


class SavedPredictions:
    """Predictions that lie in the data, so that no back end is asked."""

    def __init__(self, evaluator: Evaluator, predictions: Sequence[Any]) -> None:
        self._evaluator, self._predictions = evaluator, predictions

    def predict(self, backend: Backend | None, recorder: Recorder) -> Predictions:
        own_indexes = _partition(self._evaluator, [1] * len(self._predictions))[ranks.rank()]
        return Predictions({index: self._predictions[index] for index in own_indexes}, "saved predictions")


def _partition(evaluator: Evaluator, costs: Sequence[float]) -> Sequence[Sequence[int]]:
    positions_by_rank = evaluator.shard(costs, ranks.world_size())
    check_partition(positions_by_rank, len(costs), ranks.world_size())
    return positions_by_rank
