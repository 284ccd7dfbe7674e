"""One sample's answer, in the parts that page/views.js shows. docs/own-code.md lists the columns of each view."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from genexp.evaluation.presentation import Presentation
from genexp.evaluation.sample import Sample
from genexp.metrics.choices import choice_probabilities


def shown_answer(row: Sample, presentation: Presentation, score_column: str | None) -> dict[str, Any]:
    """Return the answer's `text`, and those of its other parts that it has."""
    parts: dict[str, Any] = {"error": row.failure(score_column)}
    if several := _several_answers(row, presentation, score_column):
        # A column that each answer has for itself holds only the first one's, which is shown there already.
        own_columns = {*row.by_answer[0], "predictions", "reasoning"}
        shared_columns = {key: value for key, value in row.items() if key not in own_columns}
        parts |= {"several": several, **_remarks(shared_columns, presentation)}
    else:
        parts |= _remarks(row, presentation)
    if presentation.view == "choices":
        parts["classes"] = _classes(row)
        parts["choices"] = _choices(row)
    elif presentation.view == "transcript":
        parts["transcript"] = [_message(message) for message in row.get("transcript") or ()]
    elif presentation.view == "pairwise":
        parts["verdicts"] = [_verdict(verdict) for verdict in row.get("verdicts") or ()]
    parts["truncated"] = bool(row.get("truncated"))
    return {"text": _with_calls(row.prediction, row.predicted_calls)} | _without_blanks(parts)


def said_in(answer: Mapping[str, Any]) -> str:
    """Return all that the model answered, without reasoning or probabilities. Two steps differ if this does."""
    texts = [answer["text"], *(other["text"] for other in answer.get("several", ()))]
    for message in answer.get("transcript", ()):
        if message["role"] == "assistant":
            texts += [message["text"], *message.get("calls", ())]
    return "\0".join(texts)


def score_in(columns: Mapping[str, Any], name: str | None) -> float | None:
    """A row that failed has no score, whatever the column holds, so it never counts as wrong."""
    value = None if isinstance(columns, Sample) and columns.failure(name) else columns.get(name or "")
    if isinstance(value, bool):
        return int(value)
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def call_text(call: Mapping[str, Any]) -> str:
    return f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})"


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "" if value is None else str(value)


def _with_calls(text: Any, calls: Sequence[Mapping[str, Any]]) -> str:
    return "\n".join(filter(None, [as_text(text), *map(call_text, calls)]))


def _without_blanks(parts: Mapping[str, Any]) -> dict[str, Any]:
    return {name: part for name, part in parts.items() if part}


def _remarks(columns: Mapping[str, Any], presentation: Presentation) -> dict[str, Any]:
    """Return what stands around an answer's text: its reasoning, which is folded away, and the other details."""
    details = {key: as_text(columns[key]) for key in presentation.details if columns.get(key)}
    reasoning = details.pop("reasoning", None)
    # A judge that failed gives its error as its reason, and Inspect's simple scorers give the answer again.
    if details.get("reason") in (columns.get("error"), columns.get("prediction")):
        details.pop("reason", None)
    labelled = {presentation.details[key]: text for key, text in details.items()}
    return _without_blanks({"reasoning": reasoning, "details": labelled, "malformed": columns.get("malformed_call")})


def _several_answers(row: Sample, presentation: Presentation, score_column: str | None) -> list[dict[str, Any]]:
    answers = row.by_answer
    if len(answers) < 2:
        return []
    scores = [score_in(columns, score_column) for columns in answers]
    known_scores, mean = [score for score in scores if score is not None], score_in(row, score_column)
    # A subclass may have changed the row's score, and the answers' own then don't explain it.
    if mean is None or not math.isclose(math.fsum(known_scores) / len(answers), mean, abs_tol=1e-9):
        scores = [None] * len(answers)
    shown = []
    for columns, score in zip(answers, scores, strict=True):
        text = _with_calls(columns["prediction"], columns.get("predicted_calls", ()))
        shown.append({"text": text, "score": score, **_remarks(columns, presentation)})
    return shown


def _choices(row: Sample) -> list[list[Any]]:
    """Return [probability, is chosen, is right] for each choice. Their texts are the same at every step."""
    choices = row.choices
    scores = row.get("loglikelihoods") or ()
    if len(scores) != len(choices):
        scores = ()
    probabilities: Sequence[float | None] = choice_probabilities(scores) or [None] * len(choices)
    # Two choices may have the same text.
    same_text = [position for position, choice in enumerate(choices) if choice == row.prediction]
    chosen = max(same_text, key=lambda position: scores[position] if scores else 0, default=None)
    right = row.right_choices
    return [
        [None if probability is None else round(probability, 4), int(position == chosen), int(position in right)]
        for position, probability in enumerate(probabilities)
    ]


def _classes(row: Sample) -> list[list[Any]]:
    """Return [probability, is chosen, is right, name] for each of a classifier's likeliest classes."""
    chosen = row.prediction if isinstance(row.prediction, list) else [row.prediction]
    return [
        [probability, int(name in chosen), int(name in row.references), name]
        for name, probability in (row.get("class_probabilities") or {}).items()
    ]


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    optional = {name: as_text(message.get(name)) for name in ("name", "reasoning", "error")}
    calls = [call_text(call) for call in message.get("tool_calls") or ()]
    return {"role": message["role"], "text": as_text(message.get("content"))} | _without_blanks(
        optional | {"calls": calls}
    )


def _verdict(verdict: Mapping[str, Any]) -> dict[str, Any]:
    return {"first": verdict["first"], "winner": verdict["winner"], "reason": as_text(verdict.get("reason"))}
