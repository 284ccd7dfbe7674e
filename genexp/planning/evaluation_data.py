"""What an evaluator will ask of the model, and the smallest difference that its rows can show."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from genexp.codecs.codec import Codec
from genexp.core.errors import under_key
from genexp.core.prefixes import in_prefix_order, shared_lengths
from genexp.core.requests import Encoded, Generate
from genexp.evaluation.base import Evaluator, encoded_parts
from genexp.evaluation.capabilities import BringsExamples, OneExamplePerImage, RightOrWrong, has
from genexp.evaluation.columns import data_spec
from genexp.evaluation.predict import Requests
from genexp.evaluation.task import Task
from genexp.evaluation.task_setup import make_tasks
from genexp.metrics.differences import typical_difference
from genexp.planning.sampling import SAMPLE_ROWS, survey

_SECONDS_TO_READ = 2
# lm-eval adds its filter's name after a comma.
_SHARE = re.compile(r"(.*/)?(accuracy|acc|acc_norm|exact_match)(,.*)?")


class Sensitivity(NamedTuple):
    metric: str
    independent_rows: int
    """The rows, or their clusters under `cluster_by`."""
    smallest_detectable: float
    rows_for_one_point: int
    rows_for_two_points: int


@dataclass(frozen=True)
class Work:
    """An evaluator's requests of one kind, in one evaluation and on all ranks."""

    options: Generate | None
    """None for requests that are only read: to be scored, or classified."""
    sequences: int
    """A prompt counts once for each answer that is sampled."""
    tokens: int
    longest: Encoded
    shared_fraction: float
    """The fraction of the tokens that lie in a prefix that another sequence has too."""


@dataclass(frozen=True)
class Workload:
    name: str
    evaluator: Evaluator
    rows: int
    work: list[Work]
    sensitivity: Sensitivity | None
    notes: list[str]


def workload_of(name: str, evaluator: Evaluator, codec: Codec) -> Workload:
    notes = []
    all_rows = None
    if not (has(evaluator, BringsExamples) or has(evaluator, OneExamplePerImage)):
        with under_key(f"eval.{name}"):
            data = survey(data_spec(evaluator, with_model=True), _SECONDS_TO_READ)
        if data.rows > SAMPLE_ROWS:
            all_rows = data.rows
            evaluator = replace(evaluator, data=replace(evaluator.data, limit=SAMPLE_ROWS, shuffle=False))
            count = f"more than {data.rows:,}" if data.is_lower_bound else f"{data.rows:,}"
            notes.append(f"eval.{name} is sized from the first {SAMPLE_ROWS:,} of its {count} rows.")
    (task,) = make_tasks({name: evaluator}, codec)
    rows = all_rows or len(task.examples)
    scale = rows / len(task.examples)
    return Workload(name, evaluator, rows, _work_of(task, scale), _sensitivity(task, scale), notes)


def _work_of(task: Task, scale: float) -> list[Work]:
    sequences_by_options: dict[Generate | None, list[Encoded]] = {}
    for unit in task.predictor.units if isinstance(task.predictor, Requests) else []:
        # A hosted benchmark gives each request its own options.
        options = getattr(unit.request, "options", getattr(task.evaluator, "generate", None))
        options = options if isinstance(options, Generate) else None
        sequences_by_options.setdefault(options, []).extend(encoded_parts(unit.request))
    work = []
    for options, sequences in sequences_by_options.items():
        if not sequences:  # A plugin may ask the model in some other way.
            continue
        ids = [sequence.ids for sequence in sequences]
        tokens = sum(map(len, ids))
        shared_tokens = sum(shared_lengths([ids[index] for index in in_prefix_order(ids)]))
        count = round(scale * len(sequences) * (options.num_return_sequences if options else 1))
        longest = max(sequences, key=lambda sequence: len(sequence.ids))
        work.append(Work(options, count, round(scale * tokens), longest, shared_tokens / max(1, tokens)))
    return work


def _sensitivity(task: Task, scale: float) -> Sensitivity | None:
    """Return None unless the evaluator's main metric is a share of rows."""
    main_metric = next((name for name, metric in task.evaluator.metrics.items() if metric.better), None)
    if main_metric is None or not (has(task.evaluator, RightOrWrong) or _SHARE.fullmatch(main_metric)):
        return None
    independent_rows = round(scale * (len(set(task.clusters)) or len(task.examples)))
    rows = round(scale * len(task.examples))
    difference = typical_difference(independent_rows)
    one_point, two_points = (difference.rows_needed(points / 100, rows) or 0 for points in (1, 2))
    return Sensitivity(main_metric, independent_rows, min(1.0, difference.smallest_detectable), one_point, two_points)
