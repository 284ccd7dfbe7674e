"""Step 1: a prediction for each example, from a back end or from the data. Each rank ends up with its own share."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from genexp.backends.protocol import Backend, Model
from genexp.core import ranks
from genexp.core.errors import GenexpError
from genexp.data.example import Example
from genexp.evaluation.base import Predicts, encoded_parts
from genexp.evaluation.shards import check_partition
from genexp.evaluation.sharing import Sharing
from genexp.evaluation.teamwork import Observer, attempt

if TYPE_CHECKING:
    from genexp.codecs.audit import Audit
    from genexp.codecs.codec import Codec


class Predictions(NamedTuple):
    by_example: dict[int, Any]
    """Those that this rank is to score."""
    path: str


class Predictor(Protocol):
    def predict(self, backend: Backend | None, observer: Observer) -> Predictions: ...


class Unit(NamedTuple):
    example: int
    request: Any


class Requests:
    """The examples, tokenised once per run into the units that are sharded."""

    def __init__(
        self, name: str, evaluator: Predicts, examples: Sequence[Example], codec: "Codec", audit: "Audit"
    ) -> None:
        self._name, self._evaluator = name, evaluator
        self.units: list[Unit] = []
        self.cut: set[int] = set()
        """The examples that don't fit the model."""
        for example in examples:
            if not (requests := evaluator.requests(example, codec)):
                raise GenexpError(f"{example.origin}: the row has no token to score")
            self.units += [Unit(example.index, request) for request in requests]
            audit.note(example, parts := [part for request in requests for part in encoded_parts(request)])
            self.cut |= {example.index for part in parts if part.cut}
        self._costs = [evaluator.cost(unit.request) for unit in self.units]
        self._plans: dict[tuple[int, bool], list[list[list[int]]]] = {}

    def predict(self, backend: Backend | None, observer: Observer) -> Predictions:
        if backend is None:
            raise GenexpError(f"eval.{self._name} was prepared for a model, and has none")
        if (key := (ranks.world_size(), backend.reproducible)) not in self._plans:
            self._plans[key] = self._plan(*key)
        shards = [[at for batch in batches for at in batch] for batches in self._plans[key]]
        own, batches = shards[ranks.rank()], self._plans[key][ranks.rank()]
        # A rank that failed still has to leave `serve` normally, because the others may need its shards.
        with (
            observer.progress(self._name, len(own)) as advance,
            backend.serve(self._name, self._evaluator.batch_size, advance) as model,
        ):
            outputs = attempt(
                lambda: {at: each for batch in batches for at, each in self._ask(model, batch).items()}, observer
            )
        parts = self._whole_examples(shards, outputs.agreed())
        joined = attempt(lambda: {index: self._evaluator.join(each) for index, each in parts.items()}, observer)
        return Predictions(joined.agreed(), ", ".join(dict.fromkeys(model.paths)))

    def _plan(self, world_size: int, reproducible: bool) -> list[list[list[int]]]:
        """For each rank, the units of each call to `predict`."""
        if not reproducible and (world_size == 1 or type(self._evaluator).shard is not Predicts.shard):
            return [[list(shard)] for shard in _shards(self._evaluator, self._costs)]
        sharing = Sharing([[part.ids for part in encoded_parts(unit.request)] for unit in self.units], self._costs)
        if not reproducible:
            return [[shard] for shard in sharing.shards(world_size)]
        batches = sharing.fixed_batches()
        return [[batches[at] for at in shard] for shard in _shards(self._evaluator, list(map(sharing.cost, batches)))]

    def _ask(self, model: Model, positions: Sequence[int]) -> dict[int, Any]:
        requests = [self.units[position].request for position in positions]
        outputs = self._evaluator.predict(model, requests) if requests else []
        if len(outputs) != len(requests):
            raise GenexpError(f"`predict` gave {len(outputs)} outputs for {len(requests)} requests")
        return dict(zip(positions, outputs, strict=True))

    def _whole_examples(self, shards: Sequence[Sequence[int]], outputs: dict[int, Any]) -> dict[int, list[Any]]:
        """An example whose units are spread over ranks goes to the first of them."""
        holders = defaultdict(set)
        for rank, shard in enumerate(shards):
            for position in shard:
                holders[self.units[position].example].add(rank)
        if spread := {index for index, each in holders.items() if len(each) > 1}:
            shares = ranks.all_gather({at: each for at, each in outputs.items() if self.units[at].example in spread})
            outputs = outputs | {position: each for share in shares for position, each in share.items()}
        mine, own_rank = defaultdict(list), ranks.rank()
        for position in sorted(outputs):
            if min(holders[index := self.units[position].example]) == own_rank:
                mine[index].append(outputs[position])
        return mine


class Saved:
    """Predictions that lie in the data. They stand in for the whole step, so no back end is asked."""

    def __init__(self, evaluator: Predicts, examples: Sequence[Example]) -> None:
        self._evaluator = evaluator
        self._predictions = [evaluator.saved_prediction(example) for example in examples]

    def predict(self, backend: Backend | None, observer: Observer) -> Predictions:
        own = _shards(self._evaluator, [1] * len(self._predictions))[ranks.rank()]
        return Predictions({index: self._predictions[index] for index in own}, "saved predictions")


def _shards(evaluator: Predicts, costs: Sequence[float]) -> Sequence[Sequence[int]]:
    shards = evaluator.shard(costs, ranks.world_size())
    check_partition(shards, len(costs), ranks.world_size())
    return shards
