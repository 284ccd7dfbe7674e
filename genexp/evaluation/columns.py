"""Completing an evaluator's data spec with its usual columns, and checking that it has the fields that it needs."""

from contextlib import suppress
from dataclasses import replace

from genexp.core.errors import GenexpError, SettingError
from genexp.data.loading import first_row, with_default_columns
from genexp.data.row import matching_columns
from genexp.data.spec import DataSpec
from genexp.evaluation.base import Evaluator
from genexp.evaluation.capabilities import UsualColumns, has

# With saved predictions, nothing is put to a model, so these fields aren't needed.
_MODEL_INPUTS = {"text", "prompt", "image"}
_ADVICE_FOR_PAIRS = (
    ". To score the better answers of preference pairs, set `prompt` and `target: chosen` here, "
    "or `messages: chosen` if that column holds whole conversations."
)


def data_spec(evaluator: Evaluator, with_model: bool) -> DataSpec:
    """Return the evaluator's `data` with its usual columns filled in. Raise if it lacks a field that is needed."""
    source = evaluator if has(evaluator, UsualColumns) else UsualColumns()
    usual_columns = dict(source.usual_columns(with_model))
    if evaluator.data.messages:
        usual_columns.pop("target", None)
    spec = with_default_columns(evaluator.data, usual_columns)

    target_is_optional = not (with_model or evaluator.data.target or needs_references(evaluator))
    if target_is_optional and spec.target and first_row(spec).values.get(spec.target) == []:
        spec = replace(spec, target=None)  # this is the samples file of an evaluator that had no references

    for alternatives in _needed_fields(evaluator, with_model):
        if not any(getattr(spec, name) for name in alternatives):
            advice = _ADVICE_FOR_PAIRS if "target" in alternatives and _holds_pairs(spec) else ""
            raise SettingError("data", f"needs {' or '.join(f'`{name}`' for name in alternatives)}{advice}")
    return spec


def _holds_pairs(spec: DataSpec) -> bool:
    with suppress(GenexpError):  # Data that can't be read has its own error, later.
        return bool(spec.chosen or matching_columns("chosen", first_row(spec).values))
    return False


def needs_references(evaluator: Evaluator) -> bool:
    return any("target" in need for need in evaluator.needs)


def _needed_fields(evaluator: Evaluator, with_model: bool) -> list[list[str]]:
    """Return a list of fields for each need. One field of each list must be set."""
    needs = [need.split("|") for need in evaluator.needs]
    if with_model:
        return needs
    still_needed = [alternatives for alternatives in needs if _MODEL_INPUTS.isdisjoint(alternatives)]
    return [*still_needed, ["prediction"]]
