"""Does the model call the right tools, with the right arguments?"""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from genexp.core.errors import GenexpError
from genexp.core.requests import Answer, Encoded, Generate, Generation
from genexp.data.example import Example
from genexp.evaluation.base import GenerationEvaluator, Metric
from genexp.evaluation.capabilities import RightOrWrong, UsualColumns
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
        examples = [with_reference_calls(with_reference_calls(each, codec)) for each in examples]  # or as plain JSON
        for example in examples:
            if not expected_calls(example) and _seems_to_call(example):
                raise GenexpError(
                    f"{example.origin}: the answer seems to call a tool, and that can't be read. "
                    "Give it as `tool_calls`, or as JSON objects with a `name` and `arguments`."
                )
        if not any(map(expected_calls, examples)):
            if not any(each.tools for each in examples):
                raise GenexpError("no row has tools, or ends with an assistant's turn that has `tool_calls`")
            log.warning("%s: no answer calls a tool, so a model that never does scores 1.", self.data.source)
        return examples

    def requests(self, example: Example, codec: "Codec") -> Sequence[Encoded]:
        return [replace(each, tools=each.tools or ()) for each in super().requests(example, codec)]

    def saved_prediction(self, example: Example) -> Generation:
        return with_calls(super().saved_prediction(example))

    def score(self, example: Example, prediction: Generation) -> Mapping[str, Any]:
        # A reference that spells its calls as plain JSON teaches the model to.
        answers = (prediction if example.tool_calls else with_calls(prediction)).answers
        each_sample = [_scores(answer, expected_calls(example)) for answer in answers]
        means = (sum(column) / len(column) for column in zip(*each_sample, strict=True))
        return {**dict(zip(_SCORES, means, strict=True)), "truncated": prediction.truncated}

    def is_right(self, example: Example, answer: Answer, reference: str | None) -> bool:
        # Where the reference calls nothing, an empty answer is rightly right. `prepare` warns if that is every row.
        if reference is None and not expected_calls(example):
            return False
        return bool(self.score(example, Generation.of([answer], 0))["call_accuracy"])


def _seems_to_call(example: Example) -> bool:
    name = "|".join(re.escape(each["function"]["name"]) for each in example.tools or ()) or "(?!)"
    ways = (".*<tool_call>", rf"\W*({name})[({{]", rf"""\s*[\[{{].*['"]({name}|arguments)['"]""")
    return any(re.match("|".join(ways), each, re.DOTALL) for each in example.references)


def _scores(answer: Answer, expected: list[dict[str, Any]]) -> tuple[bool, bool, bool]:
    """Where the reference answers in words, it is right to call nothing."""
    parsed = not (answer.malformed or answer.unfinished) and bool(answer.tool_calls or not expected)
    return (
        parsed and same_calls(answer.tool_calls, expected),
        parsed and same_names(answer.tool_calls, expected),
        parsed,
    )
