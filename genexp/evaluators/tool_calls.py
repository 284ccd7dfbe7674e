"""The evaluator that checks whether the model calls the right tools, with the right arguments."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from genexp import compat
from genexp.core.errors import GenexpError, SettingError
from genexp.core.requests import Answer, Encoded, Generate, Generation
from genexp.data.conversations import split_reasoning
from genexp.data.example import Example
from genexp.data.loading import iter_examples
from genexp.data.spec import DataSpec
from genexp.data.turns import is_scored, read_turns, turn_in_sample
from genexp.evaluation.base import GenerationEvaluator
from genexp.evaluation.capabilities import ReadsExamples, RightOrWrong, UsualColumns
from genexp.evaluation.metric import Metric
from genexp.evaluation.presentation import Presentation
from genexp.evaluation.reductions import Sum
from genexp.evaluation.saved_answers import expected_calls, with_calls, with_reference_calls
from genexp.metrics.calls import same_calls, same_names

if TYPE_CHECKING:
    from genexp.codecs.codec import Codec

log = logging.getLogger(__name__)

_SCORES = ("call_accuracy", "name_accuracy", "parsed")


@dataclass(frozen=True, kw_only=True)
class ToolCalls(UsualColumns, ReadsExamples, RightOrWrong, GenerationEvaluator):
    generate: Generate = field(default_factory=lambda: Generate(max_new_tokens=256))
    turns: Literal["last", "all"] = "last"
    """Which of the assistant's turns are scored. Each is given the conversation's own history."""

    needs = ("target|messages",)
    model_kinds = ("causal", "vision")
    reduce = dict.fromkeys((*_SCORES, "truncated"), Sum())
    metrics = {name: Metric(mean_of=name) for name in _SCORES} | {"truncated": Metric(None, mean_of="truncated")}

    @property
    def presentation(self) -> Presentation:
        if not self.scores_every_turn:
            return Presentation()
        return Presentation(details={"turn": "the assistant's turn", **Presentation().details})

    @property
    def scores_every_turn(self) -> bool:
        return self.turns == "all" and not compat.has_own_field(self, "turns")

    def usual_columns(self, with_model: bool) -> Mapping[str, Sequence[str]]:
        needs_a_prompt = with_model and not (self.data.prompt or self.data.text)
        conversation = {"messages": ("messages",)} if needs_a_prompt or not self.data.target else {}
        return {**super().usual_columns(with_model), **conversation}

    def read_examples(self, name: str, spec: DataSpec) -> Sequence[Example]:
        examples = read_turns(spec) if self.scores_every_turn else iter_examples(spec, for_scoring=True)
        # The rows of a samples file are single turns already, and still related.
        examples = [replace(example, turn=example.turn or turn_in_sample(example)) for example in examples]
        if self.scores_every_turn and not any(example.turn for example in examples):
            raise SettingError("turns", "`all` is for conversations. Name their column with `data.messages`")
        _warn_of_unscored_calls(name, examples, self.scores_every_turn)
        return examples

    def prepare(self, examples: Sequence[Example], codec: "Codec | None") -> Sequence[Example]:
        # A reference's text may spell out its calls in the model's syntax, or else as plain JSON.
        examples = [with_reference_calls(example, codec) for example in examples]
        examples = [with_reference_calls(example) for example in examples]
        for example in examples:
            if not expected_calls(example) and _seems_to_call(example.references, example):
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
        fields: dict[str, Any] = dict(zip(_SCORES, means, strict=True))
        if len(scores_by_answer) > 1:
            fields["by_answer"] = [dict(zip(_SCORES, scores, strict=True)) for scores in scores_by_answer]
        return fields | {"truncated": prediction.truncated}

    def is_right(self, example: Example, answer: Answer, reference: str | None) -> bool:
        # An answer that wasn't made from a reference, such as the empty one, deserves full marks where no call is
        # expected. That is no fault in the row, so it isn't reported. `prepare` warns if no row expects a call.
        if reference is None and not expected_calls(example):
            return False
        return bool(self.score(example, Generation.of([answer], 0))["call_accuracy"])


def _warn_of_unscored_calls(name: str, examples: Sequence[Example], scores_every_turn: bool) -> None:
    """A model that never calls a tool would get full marks on conversations that call earlier and end in words."""
    origins_by_row: dict[int, str] = {}
    for example in examples:
        history = example.messages or ()
        for position, message in enumerate(history):
            # By default, only the turns that `turns: all` would score are worth a warning. With it, only the others.
            if message["role"] != "assistant" or is_scored(history, position) == scores_every_turn:
                continue
            if "tool_calls" in message or _seems_to_call([split_reasoning(message["content"])[1]], example):
                origins_by_row.setdefault(example.turn.conversation if example.turn else example.index, example.origin)
    if not origins_by_row:
        return
    if scores_every_turn:
        problem = "call a tool in a turn that is only context, by `weight: 0` or before a `target`, and is not scored"
        advice = "To score such a turn, give it `weight: 1`."
    else:
        problem = "call a tool before their last turn, and only that turn is scored"
        advice = "To score every turn, set `turns: all`."
    first = next(iter(origins_by_row.values()))
    log.warning("eval.%s: %d rows %s; the first is %s. %s", name, len(origins_by_row), problem, first, advice)


def _seems_to_call(texts: Sequence[str], example: Example) -> bool:
    """Whether any of the texts looks like a call of the example's tools, in any syntax."""
    tool_names = [re.escape(tool["function"]["name"]) for tool in example.tools or ()]
    any_tool = "|".join(tool_names) or "(?!)"  # with no tools, this matches nothing
    has_tag = ".*<tool_call>"
    starts_like_code = rf"\W*({any_tool})[({{]"
    starts_like_json = rf"""\s*[\[{{].*['"]({any_tool}|arguments)['"]"""
    pattern = f"{has_tag}|{starts_like_code}|{starts_like_json}"
    return any(re.match(pattern, text, re.DOTALL) for text in texts)


def _scores(answer: Answer, expected: list[dict[str, Any]]) -> tuple[bool, bool, bool]:
    """Return the values of `_SCORES` for one answer. Where the reference calls nothing, calling nothing is right."""
    parsed = not (answer.malformed or answer.unfinished) and bool(answer.tool_calls or not expected)
    return (
        parsed and same_calls(answer.tool_calls, expected),
        parsed and same_names(answer.tool_calls, expected),
        parsed,
    )
