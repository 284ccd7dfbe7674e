"""The evaluator that checks whether the model calls the right tools, with the right arguments."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from genexp.core.errors import GenexpError
from genexp.core.requests import Answer, Encoded, Generate, Generation
from genexp.data.example import Example
from genexp.evaluation.base import GenerationEvaluator
from genexp.evaluation.capabilities import RightOrWrong, UsualColumns
from genexp.evaluation.metric import Metric
from genexp.evaluation.reductions import Sum
from genexp.evaluation.saved_answers import expected_calls, with_calls, with_reference_calls
from genexp.metrics.calls import same_calls, same_names

if TYPE_CHECKING:
    from genexp.codecs.codec import Codec

log = logging.getLogger(__name__)

_SCORES = ("call_accuracy", "name_accuracy", "parsed")


@dataclass(frozen=True, kw_only=True)
class ToolCalls(UsualColumns, RightOrWrong, GenerationEvaluator):
    generate: Generate = field(default_factory=lambda: Generate(max_new_tokens=256))

    needs = ("target|messages",)
    model_kinds = ("causal", "vision")
    reduce = dict.fromkeys((*_SCORES, "truncated"), Sum())
    metrics = {name: Metric(mean_of=name) for name in _SCORES} | {"truncated": Metric(None, mean_of="truncated")}

    def usual_columns(self, with_model: bool) -> Mapping[str, Sequence[str]]:
        needs_a_prompt = with_model and not (self.data.prompt or self.data.text)
        conversation = {"messages": ("messages",)} if needs_a_prompt or not self.data.target else {}
        return {**super().usual_columns(with_model), **conversation}

    def prepare(self, examples: Sequence[Example], codec: "Codec | None") -> Sequence[Example]:
        # A reference's text may spell out its calls in the model's syntax, or else as plain JSON.
        examples = [with_reference_calls(example, codec) for example in examples]
        examples = [with_reference_calls(example) for example in examples]
        for example in examples:
            if not expected_calls(example) and _seems_to_call(example):
                raise GenexpError(
                    f"{example.origin}: the answer seems to call a tool, and that can't be read. "
                    "Give it as `tool_calls`, or as JSON objects with a `name` and `arguments`."
                )
        is_whole_set = self.data.path or self.data.rows is not None  # A script's reward sees one batch at a time.
        if is_whole_set and not any(map(expected_calls, examples)):
            if not any(example.tools for example in examples):
                raise GenexpError("no row has tools, or ends with an assistant's turn that has `tool_calls`")
            log.warning("%s: no answer calls a tool, so a model that never does scores 1.", self.data.source)
        return examples

    def requests(self, example: Example, codec: "Codec") -> Sequence[Encoded]:
        # An answer is searched for calls only if `tools` isn't None, and here every answer must be.
        return [replace(prompt, tools=prompt.tools or ()) for prompt in super().requests(example, codec)]

    def saved_prediction(self, example: Example) -> Generation:
        return with_calls(super().saved_prediction(example))

    def score(self, example: Example, prediction: Generation) -> Mapping[str, Any]:
        if not example.tool_calls:
            # The reference may spell its calls as plain JSON, and a model that was trained on such data does too.
            prediction = with_calls(prediction)
        scores_by_answer = [_scores(answer, expected_calls(example)) for answer in prediction.answers]
        means = (sum(column) / len(column) for column in zip(*scores_by_answer, strict=True))
        return {**dict(zip(_SCORES, means, strict=True)), "truncated": prediction.truncated}

    def is_right(self, example: Example, answer: Answer, reference: str | None) -> bool:
        # An answer that wasn't made from a reference, such as the empty one, deserves full marks where no call is
        # expected. That is no fault in the row, so it isn't reported. `prepare` warns if no row expects a call.
        if reference is None and not expected_calls(example):
            return False
        return bool(self.score(example, Generation.of([answer], 0))["call_accuracy"])


def _seems_to_call(example: Example) -> bool:
    """Whether a reference's text looks like a tool call, in any syntax."""
    tool_names = [re.escape(tool["function"]["name"]) for tool in example.tools or ()]
    any_tool = "|".join(tool_names) or "(?!)"  # with no tools, this matches nothing
    has_tag = ".*<tool_call>"
    starts_like_code = rf"\W*({any_tool})[({{]"
    starts_like_json = rf"""\s*[\[{{].*['"]({any_tool}|arguments)['"]"""
    pattern = f"{has_tag}|{starts_like_code}|{starts_like_json}"
    return any(re.match(pattern, reference, re.DOTALL) for reference in example.references)


def _scores(answer: Answer, expected: list[dict[str, Any]]) -> tuple[bool, bool, bool]:
    """Return the values of `_SCORES` for one answer. Where the reference calls nothing, calling nothing is right."""
    parsed = not (answer.malformed or answer.unfinished) and bool(answer.tool_calls or not expected)
    return (
        parsed and same_calls(answer.tool_calls, expected),
        parsed and same_names(answer.tool_calls, expected),
        parsed,
    )
