"""The columns of an lm-eval sample that are there for the report."""

import numbers
from collections.abc import Mapping
from typing import Any

from genexp.data.example import Example
from genexp.evaluators.harness.right_answers import gold_positions, has_right_choices


def main_score(task: Any, scores: Mapping[str, Any]) -> dict[str, Any]:
    """Return the first score between 0 and 1, by which the report calls a row right or wrong, and its name.

    An error rate is subtracted from 1, so that 1 always means right.
    """
    for key, score in scores.items():
        if isinstance(score, numbers.Real) and 0 <= float(score) <= 1:
            name = key.removesuffix(",none").replace(",", ", ")
            if task.higher_is_better().get(key.rpartition(",")[0]) is False:
                return {"score": 1 - float(score), "score_metric": f"1 - {name}"}
            return {"score": score, "score_metric": name}
    return {"score": None}


def choices(task: Any, doc: Mapping[str, Any], outputs: Mapping[int, list[Any]]) -> dict[str, Any]:
    """Return the likeliest choice as the prediction, and all the choices with their log-likelihoods."""
    texts = [str(choice) for choice in task.doc_to_choice(doc)]
    loglikelihoods = [-outputs[position][0].nll for position in range(len(texts))]
    likeliest = max(range(len(texts)), key=loglikelihoods.__getitem__)
    right = gold_positions(task, doc) if has_right_choices(task) else []
    return {
        "prediction": texts[likeliest],
        "choices": texts,
        "loglikelihoods": loglikelihoods,
        "right_choices": [position for position in right if position is not None],
    }


def question(example: Example) -> dict[str, int]:
    """Return where the document's own question starts in the prompt, after the description and the few-shot rows."""
    start = (example.prompt or "").rfind(example.questions[0].strip()) if example.questions[0].strip() else -1
    return {"question_start": start} if start > 0 else {}
