"""The part of `mode=preview` that accounts for every file and column: read as what, or not read."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from genexp.data.inventory import column_uses, file_uses, prediction_column_uses
from genexp.data.named_columns import columns_named_by
from genexp.data.spec import DataSpec
from genexp.evaluation.capabilities import BringsExamples, NamesColumns, ReadsWholeRow, has
from genexp.evaluation.groups import cluster_field, group_field
from genexp.evaluation.task import Task
from genexp.tracking import console

_FILES_SHOWN = 5
_NOT_READ = "not read"
# What `mode=score` takes from a run's samples without being told. docs/data.md lists these too.
_SAMPLES_COLUMNS = ("prompt", "predictions", "reasoning", "truncated", "predicted_calls", "malformed_call", "decisions")


def show_sources(spec: DataSpec, also_named: Mapping[str, Iterable[str]], defaults: Iterable[str] = ()) -> None:
    paths_by_note = defaultdict(list)
    for use in file_uses(spec):
        paths_by_note[f"Read as {use.note}" if use.is_read else f"Not read ({use.note})"].append(use.path)
    for note, paths in paths_by_note.items():
        more = f" and {len(paths) - _FILES_SHOWN:,} more" if len(paths) > _FILES_SHOWN else ""
        console.say(f"{note}: {', '.join(paths[:_FILES_SHOWN])}{more}")
    uses = column_uses(spec, also_named, defaults)
    lines = [[use.name, ", ".join(use.read_as) or _NOT_READ, use.filled_rows] for use in uses]
    console.table(["column", "read as", "rows with a value"], lines)
    if of_predictions := prediction_column_uses(spec, _SAMPLES_COLUMNS):
        lines = [[name, read_as or _NOT_READ] for name, read_as in of_predictions.items()]
        console.table(["column of the predictions", "read as"], lines)


def show_sources_of_task(task: Task) -> None:
    evaluator = task.evaluator
    if has(evaluator, BringsExamples):
        return
    spec = task.examples[0].spec  # This one has the usual columns filled in.
    also_named: dict[str, Iterable[str]] = {"keep_columns": evaluator.keep_columns, "the samples' id": ("id",)}
    if group_by := group_field(evaluator):
        also_named["group_by"] = columns_named_by(group_by)
    if cluster_by := cluster_field(evaluator):
        also_named["cluster_by"] = columns_named_by(cluster_by)
    if has(evaluator, NamesColumns):
        also_named |= evaluator.named_columns()
    show_sources(spec, also_named, ["reference_calls", *(_SAMPLES_COLUMNS if spec.prediction else ())])
    if has(evaluator, ReadsWholeRow) or not type(evaluator).__module__.startswith("genexp."):
        console.say("Your own code gets the whole row, so it may read any column.")
