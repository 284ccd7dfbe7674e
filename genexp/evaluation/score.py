"""Step 2: from one example and its prediction to its row of the samples file. No weights are held meanwhile."""

import json
from typing import Any

from genexp.core import heartbeat
from genexp.core.errors import GenexpError
from genexp.data.conversations import Message
from genexp.data.example import Example
from genexp.evaluation.base import Sample, Scores


def score(evaluator: Scores, example: Example, prediction: Any) -> Sample:
    fields = dict(evaluator.score(example, prediction))
    for name, reduction in evaluator.reduce.items():
        if name not in fields:
            raise GenexpError(f"{type(evaluator).__name__} reduces {name!r}, and its `score` gave only {list(fields)}")
        fields[name] = reduction.plain(fields[name])
    heartbeat.beat()
    return {**_question(example), **evaluator.show(example, prediction), **fields}


def _question(example: Example) -> Sample:
    prompt = example.prompt or example.text
    if example.messages:
        prompt = "\n\n".join(map(_as_text, example.messages))
    image: Sample = {"image": str(example.image)} if example.image else {}
    image |= {"more_images": list(map(str, example.more_images))} if example.more_images else {}
    return {
        "index": example.index,
        "prompt": prompt,
        **image,
        "prediction": None,
        "references": list(example.references),
    }


def _as_text(message: Message) -> str:
    calls = "".join(f"\n{json.dumps(each['function'], ensure_ascii=False)}" for each in message.get("tool_calls", ()))
    return f"{message['role']}: {message['content']}{calls}"
