"""A task: an evaluator with its data read, checked and tokenised. That is all done once per run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from genexp.data.example import Example
from genexp.data.fingerprints import fingerprint
from genexp.data.row import Row, cell, is_blank, matching_columns
from genexp.evaluation.base import Evaluator
from genexp.evaluation.capabilities import HasOtherInputs, has
from genexp.evaluation.metric import Metric
from genexp.evaluation.predict import Predictor
from genexp.evaluation.subsets import with_subsets


@dataclass(frozen=True)
class Task:
    name: str
    evaluator: Evaluator
    examples: Sequence[Example]
    predictor: Predictor
    counts: dict[str, float] = field(default_factory=lambda: {"too_long": 0})
    """The metrics that are known before anything is predicted, such as `too_long` and `ceiling`."""
    groups: Sequence[str] = ()
    """Each example's group, under `group_by`."""
    group_columns: Sequence[str] = ()
    """The columns that `group_by` and `cluster_by` read."""
    clusters: Sequence[int] = ()
    """For each example under `cluster_by` or `turns: all`, the index of its cluster's first example."""
    within_groups: Sequence[Example] = ()
    """Each example as prepared with its group alone, for an evaluator that scores against the corpus."""
    seen: frozenset[int] = frozenset()
    """The indexes of the examples that occur in the training data."""

    @property
    def declared(self) -> dict[str, Metric]:
        """The evaluator's metrics, with those of each group and of the unseen rows."""
        return with_subsets(self.evaluator.metrics, set(self.groups), 0 < len(self.seen) < len(self.examples))

    def having_seen(self, seen: frozenset[int]) -> "Task":
        """Return a copy that knows which of its examples occur in the training data."""
        return replace(self, seen=seen, counts=self.counts | {"seen_in_training": len(seen)})

    def source_columns(self, index: int) -> dict[str, Any]:
        """Return the columns of an example's sample that come from the data, and not from the evaluator."""
        example = self.examples[index]
        row = Row(example.row, example.origin)
        row_id = id_of(example.row)
        columns = {} if row_id is None else {"id": row_id}
        for name in (*self.evaluator.keep_columns, *self.group_columns):
            columns[name] = cell(row, name)
        if self.groups:
            group = self.groups[index]
            if columns.get("group", group) != group:
                columns["source_group"] = columns["group"]
            columns["group"] = group
        if self.clusters:
            columns["in_cluster"] = self.clusters[index]
        if index in self.seen:
            columns["seen_in_training"] = True
        return columns


def fingerprints_of(tasks: Iterable[Task]) -> dict[str, dict[str, str]]:
    """Return hashes of each task's data, and of any other input, under its config key."""
    fingerprints = {}
    for task in tasks:
        fingerprints[f"eval.{task.name}.data"] = fingerprint(task.examples)
        if has(task.evaluator, HasOtherInputs):
            for key, hashes in task.evaluator.input_hashes(task.examples).items():
                fingerprints[f"eval.{task.name}.{key}"] = dict(hashes)
    return fingerprints


def id_of(row: Mapping[str, Any]) -> Any:
    """Return the row's id, or None if it has none. The column's name is matched as any other's is."""
    columns = matching_columns("id", row)
    value = row[columns[0]] if columns else None
    if is_blank(value) or isinstance(value, list | tuple | Mapping):
        return None
    if isinstance(value, float) and value.is_integer():  # pandas writes 7 as 7.0 in a column with a missing value
        return int(value)
    return value if isinstance(value, str | int | float) else str(value)
