"""Scoring: from an example and its prediction to its sample, which is one row of the samples file."""

import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

from genexp.backends.concurrency import own_turn
from genexp.core import heartbeat
from genexp.core.errors import GenexpError
from genexp.data.conversations import Message
from genexp.data.example import Example
from genexp.evaluation.base import Evaluator
from genexp.evaluation.capabilities import IdentifiesRows, ScoresInThreads, has
from genexp.evaluation.sample import Sample
from genexp.evaluation.saved_answers import expected_calls
from genexp.evaluation.server_limits import AsksServer
from genexp.evaluation.unanswered import Unanswered


def score_all(
    evaluator: Evaluator, pairs: Sequence[tuple[Example, Any]], advance: Callable[[float], None]
) -> Iterator[Sample]:
    """Yield a sample for each pair of an example and its prediction.

    Every rank must call this, even with no pairs, since ranks that share a server may have to take turns.
    """
    turn = own_turn(evaluator.server) if isinstance(evaluator, AsksServer) else nullcontext()
    threads = evaluator.scoring_threads() if has(evaluator, ScoresInThreads) else 1
    with turn, ThreadPoolExecutor(threads) as pool:
        map_pairs = pool.map if threads > 1 else map
        for sample in map_pairs(lambda pair: score(evaluator, *pair), pairs):
            advance(1)
            yield sample


def score(evaluator: Evaluator, example: Example, prediction: Any) -> Sample:
    if isinstance(prediction, Unanswered):
        return _unanswered_sample(evaluator, example, prediction)
    fields = dict(evaluator.score(example, prediction))
    for name, reduction in evaluator.reduce.items():
        if name not in fields:
            raise GenexpError(f"{type(evaluator).__name__} reduces {name!r}, and its `score` gave only {list(fields)}")
        fields[name] = reduction.plain(fields[name])
    heartbeat.beat()
    return Sample({**_standard_columns(example), **evaluator.show(example, prediction), **fields})


def _unanswered_sample(evaluator: Evaluator, example: Example, unanswered: Unanswered) -> Sample:
    """Return a sample that has the question and the error, and null for every score."""
    columns = _standard_columns(example)
    if calls := expected_calls(example):
        columns["reference_calls"] = calls
    if has(evaluator, IdentifiesRows):
        columns |= evaluator.row_identity(example)
    return Sample({**dict.fromkeys(columns), **dict.fromkeys(evaluator.reduce), **columns, **unanswered.columns()})


def question_text(example: Example) -> str | None:
    """Return what the model was asked, as text for people to read."""
    if example.messages:
        return "\n\n".join(map(_message_text, example.messages))
    return example.prompt or example.text


def _standard_columns(example: Example) -> dict[str, Any]:
    """Return the columns that every sample starts with. The evaluator's `show` fills in the prediction."""
    prompt = question_text(example)
    if not prompt:  # when a samples file is scored again, it has the prompt
        saved_prompt = example.row.get("prompt") if example.spec.prediction else None
        prompt = saved_prompt if isinstance(saved_prompt, str) else None
    columns: dict[str, Any] = {"index": example.index, "prompt": prompt}
    if example.turn:
        columns |= {"conversation": example.turn.conversation, "turn": example.turn.number}
    if example.image:
        columns["image"] = str(example.image)
    if example.more_images:
        columns["more_images"] = list(map(str, example.more_images))
    return columns | {"prediction": None, "references": list(example.references)}


def _message_text(message: Message) -> str:
    lines = [f"{message['role']}: {message['content']}"]
    for call in message.get("tool_calls", ()):
        lines.append(json.dumps(call["function"], ensure_ascii=False))
    return "\n".join(lines)
