"""The ceiling: the score of a model that wrote every reference. It needs no model.

Each reference goes the way that a model's answer would go. It is rendered and tokenised as training does, cut at
`max_new_tokens` and the stop strings, parsed, and scored. A reference that doesn't survive this shows a fault in the
config, which would otherwise look like a fault of the model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from genexp.backends.stopping import StopConditions
from genexp.codecs.audit import Findings
from genexp.codecs.codec import Codec
from genexp.codecs.references import taught_for
from genexp.core.errors import GenexpError
from genexp.core.requests import Answer, Encoded, Generate
from genexp.data.example import Example
from genexp.evaluation.base import GenerationEvaluator
from genexp.evaluation.capabilities import RightOrWrong
from genexp.evaluation.saved_answers import expected_calls

# Each of these continues the words "12 rows".
_TEMPLATE = "have a reference that the chat template changes or can't render"
_TOKENIZER = "have a reference that the tokenizer can't write back"
_LENGTH = "have a reference that is cut off at `generate.max_new_tokens`"
_STOP = "have a reference that is cut off at `generate.stop`"
_PARSING = "have a reference that changes when a generation is parsed into reasoning, text and tool calls"
_SCORING = "have a reference that doesn't match itself once it is extracted and normalised"
_EMPTY_IS_RIGHT = "count an empty answer as right, so a model that writes nothing scores on them"

_LONGEST_SHOWN = 60


class Row(NamedTuple):
    source: Example
    """As the data has it, which is what training would teach."""
    prepared: Example
    """As the evaluator scores it."""
    prompt: Encoded | None
    """None where the predictions are saved, so that nothing is tokenised."""


class Ceiling(NamedTuple):
    value: float | None
    """None for an evaluator whose answers are not simply right or wrong."""
    warnings: list[str]


def find_ceiling(name: str, evaluator: GenerationEvaluator, rows: Sequence[Row], codec: Codec | None) -> Ceiling:
    model = _PerfectModel(evaluator.generate, codec)
    if not (isinstance(evaluator, RightOrWrong) and _has_ceiling(evaluator)):
        return Ceiling(None, _references_cut_off(rows, model).warnings(f"eval.{name}"))

    lost, floor = Findings(), Findings()
    for row in rows:
        if loss := _why_row_is_lost(evaluator, row, model):
            lost.add(*loss)
        wants_no_answer = row.prepared.spec.unanswerable and not any(row.prepared.references)
        if not wants_no_answer and evaluator.is_right(row.prepared, Answer(""), reference=None):
            floor.add(_EMPTY_IS_RIGHT, f"{row.source.origin}, whose reference is {_short(row.source.references[0])}")
    value = (len(rows) - lost.rows.total()) / len(rows)
    heading = f"eval.{name}: a model that wrote every reference would score {value:.4g}, its `ceiling`"
    return Ceiling(value, lost.warnings(heading) + floor.warnings(f"eval.{name}"))


def _has_ceiling(evaluator: GenerationEvaluator) -> bool:
    """Not for a plugin that extends a built-in and scores in its own way, or has its own metric of that name."""
    defines_score = next(cls for cls in type(evaluator).__mro__ if "score" in vars(cls))
    return "is_right" in vars(defines_score) and "ceiling" not in evaluator.metrics


class _PerfectModel:
    """It writes a reference just as training would teach it, and is stopped and parsed as a real model is."""

    def __init__(self, options: Generate, codec: Codec | None) -> None:
        self.options, self.codec = options, codec
        self._endings: dict[tuple[Generate, bool], StopConditions] = {}

    def answer(self, row: Row, reference: str, options: Generate | None = None) -> Answer:
        """Return the answer of a model that writes `reference` as it was taught, under `options` or the evaluator's."""
        options = options or self.options
        if self.codec is None or row.prompt is None:
            ideal = _ideal_answer(row, reference)
            return ideal._replace(text=options.cut_at_stop(ideal.text))
        key = (options, row.prompt.chat)
        if key not in self._endings:
            self._endings[key] = StopConditions(self.codec, options, None, row.prompt.chat)
        tokens = taught_for(self.codec, row.source, reference).tokens
        answer, _ = self._endings[key].answer(tokens[: options.max_new_tokens], row.prompt)
        return answer

    def answers_with_fewer_limits(self, row: Row, reference: str) -> Mapping[str, Answer]:
        """Return the answers with no stop strings, and with no length limit either, by the remark for that limit."""
        without_stops = replace(self.options, stop=())
        unlimited = replace(without_stops, max_new_tokens=2**31)
        return {_STOP: self.answer(row, reference, without_stops), _LENGTH: self.answer(row, reference, unlimited)}


def _why_row_is_lost(evaluator: RightOrWrong, row: Row, model: _PerfectModel) -> tuple[str, str] | None:
    """Return None if any of the row's references scores. Otherwise the step that lost the first, and an example."""
    losses = []
    for reference in row.source.references:
        loss = _why_reference_is_lost(evaluator, row, reference, model)
        if loss is None:
            return None
        losses.append(loss)
    return losses[0] if losses else None


def _why_reference_is_lost(
    evaluator: RightOrWrong, row: Row, reference: str, model: _PerfectModel
) -> tuple[str, str] | None:
    def is_right(answer: Answer) -> bool:
        return evaluator.is_right(row.prepared, answer, reference)

    try:
        answer = model.answer(row, reference)
    except GenexpError as error:
        return _TEMPLATE, str(error).rstrip(".")
    if is_right(answer):
        return None

    # The step to blame is the last one without which the reference would have scored.
    example = _what_became_of(row, reference, answer)
    if not is_right(_ideal_answer(row, reference)):
        return _SCORING, example
    for limit, freer_answer in model.answers_with_fewer_limits(row, reference).items():
        if is_right(freer_answer):
            return limit, example
    if model.codec is None:
        return _PARSING, example
    taught = taught_for(model.codec, row.source, reference)
    if reference.strip() not in taught.text:
        return _TEMPLATE, example
    if reference.strip() not in model.codec.tokenizer.decode(taught.tokens):
        return _TOKENIZER, example
    return _PARSING, example


def _references_cut_off(rows: Sequence[Row], model: _PerfectModel) -> Findings:
    findings = Findings()
    for row in rows:
        for reference in row.source.references:
            if loss := _why_reference_is_cut(row, reference, model):
                findings.add(*loss)
                break
    return findings


def _why_reference_is_cut(row: Row, reference: str, model: _PerfectModel) -> tuple[str, str] | None:
    try:
        answer = model.answer(row, reference)
    except GenexpError:  # this evaluator may be right to ask for an answer that the template can't render
        return None
    if answer.text.strip() == reference.strip():
        return None
    for limit, freer_answer in model.answers_with_fewer_limits(row, reference).items():
        if freer_answer.text.strip() != answer.text.strip():
            return limit, _what_became_of(row, reference, answer)
    return None


def _ideal_answer(row: Row, reference: str) -> Answer:
    """Return the reference as an answer that nothing has touched."""
    calls = tuple(expected_calls(row.prepared))
    return Answer(row.prepared.references[0] if calls else reference, tool_calls=calls)


def _what_became_of(row: Row, reference: str, answer: Answer) -> str:
    wanted, given = expected_calls(row.prepared) or reference, list(answer.tool_calls) or answer.text
    return f"{row.source.origin}, where {_short(wanted)} becomes {_short(given)}"


def _short(value: object) -> str:
    text = repr(value)
    half = _LONGEST_SHOWN // 2
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:half]}[...]{text[-half:]}"
