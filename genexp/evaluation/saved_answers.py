"""Reading predictions and references from the data, split into text, reasoning and tool calls as a model's are."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from genexp.codecs.chat.calls import Syntax
from genexp.codecs.chat.marks import Reasoning
from genexp.core.errors import GenexpError
from genexp.core.requests import Answer, Generate, Generation
from genexp.data.example import Example
from genexp.data.row import is_nan
from genexp.data.tools import ARGUMENT_KEYS, read_calls

if TYPE_CHECKING:
    from genexp.codecs.codec import Codec

# Without a model there is no chat template to give the syntax of tool calls, so they are read as JSON objects.
_read_json_calls = Syntax().read


def expected_calls(example: Example) -> list[dict[str, Any]]:
    """Return the reference's tool calls, from the conversation or from a samples file's column."""
    return example.tool_calls or list(example.row.get("reference_calls") or ())


def with_reference_calls(example: Example, codec: "Codec | None" = None) -> Example:
    """Return the example with any tool calls that its reference's text spells out moved to `reference_calls`.

    They are read in the model's syntax if there is a codec, and otherwise as JSON.
    """
    if len(example.references) != 1 or expected_calls(example):
        return example
    read = codec.answers.calls if codec else _read_json_calls
    text, calls, malformed = read(example.references[0], example.tools or ())
    if malformed or not calls:
        return example
    return replace(example, references=(text.rstrip(),), row={**example.row, "reference_calls": calls})


def with_calls(generation: Generation) -> Generation:
    """Return the generation with any tool calls that its texts spell out as JSON moved to the answers' `tool_calls`."""
    return Generation.of(list(map(_with_calls, generation.answers)), generation.truncated)


def _with_calls(answer: Answer) -> Answer:
    text, calls, malformed = _read_json_calls(answer.text, ())
    if answer.tool_calls or not (calls or malformed):
        return answer
    return answer._replace(text=text.rstrip(), tool_calls=tuple(calls), malformed=malformed)


def seems_unfinished(answer: Answer, truncated: float) -> bool:
    """Whether it ended inside its reasoning, as far as a sample's usual columns tell."""
    return bool(answer.reasoning and truncated and not (answer.text or answer.tool_calls or answer.malformed))


def saved_generation(example: Example, generate: Generate) -> Generation:
    """Return the example's saved prediction as if a model had just generated it."""
    # A samples file has more columns beside `prediction`: all the texts sampled, the reasoning and the tool calls.
    sample_columns = example.row if example.spec.prediction == "prediction" else {}
    saved = sample_columns.get("predictions", example.prediction)
    texts = saved if isinstance(saved, list) and not _are_calls(saved) else [saved]
    if len(texts) != generate.num_return_sequences:
        raise GenexpError(
            f"{example.origin}: {len(texts)} predictions, "
            f"and `generate.num_return_sequences` is {generate.num_return_sequences}"
        )
    answers = [_parse_answer(text, example) for text in texts]
    if reasoning := sample_columns.get("reasoning"):
        answers[0] = answers[0]._replace(reasoning=str(reasoning))
    if "predicted_calls" in sample_columns:
        answers[0] = answers[0]._replace(
            tool_calls=tuple(sample_columns["predicted_calls"]), malformed=bool(sample_columns.get("malformed_call"))
        )
    answers = [answer._replace(text=generate.cut_at_stop(answer.text)) for answer in answers]
    unfinished_share = sum(answer.unfinished for answer in answers) / len(answers)
    return Generation.of(answers, float(example.row.get("truncated") or unfinished_share))


def _parse_answer(saved: Any, example: Example) -> Answer:
    """Return one saved text with its reasoning split off. Structured tool calls become lines of JSON."""
    if _are_calls(saved):
        try:
            return Answer("\n".join(json.dumps(call["function"], ensure_ascii=False) for call in read_calls(saved)))
        except (GenexpError, AttributeError):
            return Answer(str(saved), malformed=True)
    saved_text = "" if saved is None or is_nan(saved) else str(saved)
    is_from_samples_file = "truncated" in example.row  # the run that wrote it has already split off the reasoning
    reference_has_reasoning = any(Reasoning().close in reference for reference in example.references)
    if not example.messages and (is_from_samples_file or reference_has_reasoning):
        return Answer(saved_text)
    reasoning, text = Reasoning(known=bool(example.messages)).split(saved_text)
    return Answer(text or "", (reasoning or "").strip(), unfinished=text is None)


def _are_calls(value: Any) -> bool:
    calls = value if isinstance(value, list) else [value]
    return all(map(_is_call, calls))


def _is_call(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    if "function" in value or "arguments" in value:
        return True
    return "name" in value and any(value.get(key) for key in ARGUMENT_KEYS)
