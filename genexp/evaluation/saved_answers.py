"""Answers that the data holds, as predictions or references, taken apart as a model's are."""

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

# With no template to ask, calls are read as JSON objects.
_JSON = Syntax().read


def expected_calls(example: Example) -> list[dict[str, Any]]:
    """From the conversation, or from a samples file."""
    return example.tool_calls or list(example.row.get("reference_calls") or ())


def with_reference_calls(example: Example, codec: "Codec | None" = None) -> Example:
    """Many datasets write the calls into the answer's text. With a codec, they are read as its answers are."""
    if len(example.references) != 1 or expected_calls(example):
        return example
    read = codec.answers.calls if codec else _JSON
    text, calls, malformed = read(example.references[0], example.tools or ())
    if malformed or not calls:
        return example
    return replace(example, references=(text.rstrip(),), row={**example.row, "reference_calls": calls})


def with_calls(generation: Generation) -> Generation:
    return Generation.of(list(map(_with_calls, generation.answers)), generation.truncated)


def _with_calls(answer: Answer) -> Answer:
    text, calls, malformed = _JSON(answer.text, ())
    found = (calls or malformed) and not answer.tool_calls
    return answer._replace(text=text.rstrip(), tool_calls=tuple(calls), malformed=malformed) if found else answer


def saved_generation(example: Example, generate: Generate) -> Generation:
    saved = example.prediction
    own_row = example.row if example.spec.prediction == "prediction" else {}
    saved = own_row.get("predictions", saved)  # a samples file keeps all of a prompt's samples beside the first
    texts = saved if isinstance(saved, list) and not _are_calls(saved) else [saved]
    if len(texts) != generate.num_return_sequences:
        raise GenexpError(
            f"{example.origin}: {len(texts)} predictions, "
            f"and `generate.num_return_sequences` is {generate.num_return_sequences}"
        )
    answers = [_answer(each, example) for each in texts]
    if reasoning := own_row.get("reasoning"):
        answers[0] = answers[0]._replace(reasoning=str(reasoning))
    if "predicted_calls" in own_row:
        calls, malformed = tuple(own_row["predicted_calls"]), bool(own_row.get("malformed_call"))
        answers[0] = answers[0]._replace(tool_calls=calls, malformed=malformed)
    answers = [each._replace(text=generate.cut_at_stop(each.text)) for each in answers]
    unfinished = sum(each.unfinished for each in answers) / len(answers)
    return Generation.of(answers, float(example.row.get("truncated") or unfinished))


def _answer(saved: Any, example: Example) -> Answer:
    if _are_calls(saved):
        try:
            return Answer("\n".join(json.dumps(each["function"], ensure_ascii=False) for each in read_calls(saved)))
        except (GenexpError, AttributeError):
            return Answer(str(saved), malformed=True)
    answer = Answer("" if saved is None or is_nan(saved) else str(saved))
    # A run's own samples are parsed already, and a reference with tags wants them in the answer too.
    is_raw = "truncated" not in example.row and not any(Reasoning().close in each for each in example.references)
    if example.messages or is_raw:
        reasoning, text = Reasoning(known=bool(example.messages)).split(answer.text)
        answer = Answer(text or "", (reasoning or "").strip(), unfinished=text is None)
    return answer


def _are_calls(value: Any) -> bool:
    calls = value if isinstance(value, list) else [value]
    return all(map(_is_call, calls))


def _is_call(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    return "function" in value or "arguments" in value or ("name" in value and any(map(value.get, ARGUMENT_KEYS)))
