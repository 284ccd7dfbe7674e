"""Step 2: from one example and its prediction to its row of the samples file. No weights are held meanwhile."""

import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

from genexp.core import heartbeat
from genexp.core.errors import GenexpError
from genexp.data.conversations import Message
from genexp.data.example import Example
from genexp.evaluation.base import Evaluator
from genexp.evaluation.capabilities import ScoresInThreads, has
from genexp.evaluation.sample import Sample
from genexp.evaluation.server_limits import AsksServer, own_turn


def score_all(
    evaluator: Evaluator, pairs: Sequence[tuple[Example, Any]], advance: Callable[[float], None]
) -> Iterator[Sample]:
    """Every rank must call this, also with no pairs, since ranks that share a server may have to take turns."""
    turn = own_turn(evaluator.server) if isinstance(evaluator, AsksServer) else nullcontext()
    threads = evaluator.scoring_threads() if has(evaluator, ScoresInThreads) else 1
    with turn, ThreadPoolExecutor(threads) as pool:
        for sample in (pool.map if threads > 1 else map)(lambda pair: score(evaluator, *pair), pairs):
            advance(1)
            yield sample


def score(evaluator: Evaluator, example: Example, prediction: Any) -> Sample:
    fields = dict(evaluator.score(example, prediction))
    for name, reduction in evaluator.reduce.items():
        if name not in fields:
            raise GenexpError(f"{type(evaluator).__name__} reduces {name!r}, and its `score` gave only {list(fields)}")
        fields[name] = reduction.plain(fields[name])
    heartbeat.beat()
    return Sample({**_question(example), **evaluator.show(example, prediction), **fields})


def question_text(example: Example) -> str | None:
    return "\n\n".join(map(_as_text, example.messages)) if example.messages else example.prompt or example.text


def _question(example: Example) -> dict[str, Any]:
    image: dict[str, Any] = {"image": str(example.image)} if example.image else {}
    image |= {"more_images": list(map(str, example.more_images))} if example.more_images else {}
    saved = example.row.get("prompt") if example.spec.prediction else None  # as in a samples file
    return {
        "index": example.index,
        "prompt": question_text(example) or (saved if isinstance(saved, str) else None),
        **image,
        "prediction": None,
        "references": list(example.references),
    }


def _as_text(message: Message) -> str:
    calls = "".join(f"\n{json.dumps(each['function'], ensure_ascii=False)}" for each in message.get("tool_calls", ()))
    return f"{message['role']}: {message['content']}{calls}"
