"""Step 2: from one example and its prediction to its row of the samples file. No weights are held meanwhile."""

from typing import Any

from genexp.core import heartbeat
from genexp.core.errors import GenexpError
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
        prompt = "\n\n".join(f"{message['role']}: {message['content']}" for message in example.messages)
    image = {"image": str(example.image)} if example.image else {}
    return {
        "index": example.index,
        "prompt": prompt,
        **image,
        "prediction": None,
        "references": list(example.references),
    }
