"""Tasks whose predictions come from a run's samples, and whose rows come from the evaluator's own data.

No tokenizer is at hand, so whatever the run learned from one is taken from the samples too.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from genexp.core.errors import GenexpError, describe
from genexp.core.requests import Answer, Generation, Likelihood
from genexp.data.example import Example
from genexp.data.fingerprints import fingerprint
from genexp.evaluation import task_setup
from genexp.evaluation.base import Evaluator, GenerationEvaluator
from genexp.evaluation.capabilities import BringsExamples, ScoresSavedPredictions, UsualColumns, WritesOwnLog, has
from genexp.evaluation.columns import data_spec
from genexp.evaluation.predict import SavedPredictions
from genexp.evaluation.sample import Sample
from genexp.evaluation.saved_answers import expected_calls, seems_unfinished
from genexp.evaluation.score import question_text
from genexp.evaluation.task import Task
from genexp.evaluation.unanswered import Unanswered, is_unanswered
from genexp.evaluators.harness import restoring as harness
from genexp.evaluators.harness.evaluator import LmEval
from genexp.evaluators.perplexity import Perplexity

log = logging.getLogger(__name__)


class NotInSamples(GenexpError):
    """The samples don't hold all that the evaluator scores. The message says what is missing."""


def restore_task(name: str, evaluator: Evaluator, samples: Sequence[Sample], had_model: bool) -> Task:
    """Return the task of the rows that these samples answer. `with_answers` then gives it one step's predictions."""
    examples: Sequence[Example]
    if isinstance(evaluator, LmEval):
        examples = harness.documents_of(evaluator, samples)
    else:
        _check_can_be_restored(evaluator)
        rows = task_setup.read_examples(name, evaluator, data_spec(evaluator, with_model=had_model), None)
        examples = _prepared(evaluator, _answered(rows, samples), samples)
    task = Task(name, evaluator, examples, SavedPredictions(evaluator, []))
    task = task_setup.with_clusters(task_setup.with_groups(task, None))
    return replace(task, seen=frozenset(sample.index for sample in samples if sample.seen_in_training))


def with_answers(task: Task, samples: Sequence[Sample]) -> Task:
    pairs = zip(task.examples, samples, strict=True)
    predictions = [_prediction(task.evaluator, example, sample) for example, sample in pairs]
    return replace(task, predictor=SavedPredictions(task.evaluator, predictions))


def check_same_questions(task: Task, saved: Mapping[str, str], samples: Sequence[Sample]) -> None:
    """Refuse rows that ask anything else than those that were answered. References may have been corrected."""
    now = fingerprint(task.examples)
    if now == saved:
        return
    # Only the hash of the whole rows covers images, tools and a pair's second text. Likelihoods are of the references.
    are_questions_all_in_prompts = _is_generated(task.evaluator) and all(
        question_text(example) and not (example.image or example.tools or example.text_pair)
        for example in task.examples
    )
    if now["prompts"] == saved["prompts"] and are_questions_all_in_prompts:
        pairs = zip(task.examples, samples, strict=True)
        count = sum(list(example.references) != sample.references for example, sample in pairs)
        log.warning("eval.%s asks the same questions as before, and %d rows have other references.", task.name, count)
        return
    pairs = zip(task.examples, samples, strict=True)
    differing = [example.origin for example, sample in pairs if question_text(example) not in (None, sample.prompt)]
    first = f", first in {differing[0]}" if differing else ""
    raise GenexpError(f"its data has changed since it was answered{first}. Restore the data that the run had")


def _is_generated(evaluator: Evaluator) -> bool:
    if isinstance(evaluator, LmEval):
        return all(task.OUTPUT_TYPE == "generate_until" for task in evaluator._loaded.tasks.values())
    return isinstance(evaluator, GenerationEvaluator)


def _is_plugins(evaluator: Evaluator, method: str) -> bool:
    """Whether the user's class, and not one of genexp's, defines this method."""
    return not getattr(type(evaluator), method).__module__.startswith("genexp.")


def _takes_generation(evaluator: Evaluator) -> bool:
    return isinstance(evaluator, GenerationEvaluator) and not _is_plugins(evaluator, "saved_prediction")


def _takes_likelihood(evaluator: Evaluator) -> bool:
    methods = ("prepare", "predict", "join", "score", "saved_prediction")
    return isinstance(evaluator, Perplexity) and not any(_is_plugins(evaluator, method) for method in methods)


def _check_can_be_restored(evaluator: Evaluator) -> None:
    name = type(evaluator).__name__
    if has(evaluator, WritesOwnLog):
        raise NotInSamples("its scorers see the task's whole state, which only a run of it has")
    if has(evaluator, BringsExamples):
        raise NotInSamples(f"{name} makes its examples with the model's tokenizer")
    if not (has(evaluator, ScoresSavedPredictions) or _takes_likelihood(evaluator)):
        raise NotInSamples(f"{name} has no method `saved_prediction` to read a prediction back from a sample")


def _answered(examples: Sequence[Example], samples: Sequence[Sample]) -> list[Example]:
    """Return the examples that have a sample. Under `too_long: skip`, the run left out those that didn't fit."""
    kept = list(examples)
    if len(examples) > len(samples) and examples[0].spec.too_long == "skip":
        kept = []
        for example in examples:
            if len(kept) < len(samples) and _is_sample_of(samples[len(kept)], example):
                kept.append(replace(example, index=len(kept)))
    if len(kept) != len(samples):
        raise GenexpError(f"its data has changed: it has {len(examples):,} rows, and {len(samples):,} were answered")
    return kept


def _is_sample_of(sample: Sample, example: Example) -> bool:
    references_differ = example.references and list(example.references) != sample.references
    return question_text(example) == sample.prompt and not (references_differ and not sample.reference_calls)


def _prepared(evaluator: Evaluator, examples: Sequence[Example], samples: Sequence[Sample]) -> Sequence[Example]:
    pairs = list(zip(examples, samples, strict=True))
    if _takes_likelihood(evaluator):
        return [replace(example, context=sample["bytes"]) for example, sample in pairs]
    if _takes_generation(evaluator):
        return prepare_examples(evaluator, [_with_calls_as_read(example, sample) for example, sample in pairs])
    prepared = prepare_examples(evaluator, [_as_saved(evaluator, example, sample) for example, sample in pairs])
    return [
        replace(ready, spec=source.spec, row=source.row, label=source.label)
        for ready, source in zip(prepared, examples, strict=True)
    ]


def prepare_examples(evaluator: Evaluator, examples: Sequence[Example]) -> Sequence[Example]:
    try:
        return task_setup.prepare_examples(evaluator, examples, None)
    except AttributeError as error:
        raise NotInSamples(f"its `prepare` fails without the model's tokenizer. {describe(error)}") from error


def _with_calls_as_read(example: Example, sample: Sample) -> Example:
    """The run read the calls in a reference's text by the model's own syntax, and the sample has the outcome."""
    if not sample.reference_calls or expected_calls(example):
        return example
    row = {**example.row, "reference_calls": sample.reference_calls}
    return replace(example, references=tuple(sample.references), row=row)


def _as_saved(evaluator: Evaluator, example: Example, sample: Sample) -> Example:
    """Return the example as `mode=score` would read it from the samples file."""
    columns = (evaluator if has(evaluator, UsualColumns) else UsualColumns()).usual_columns(with_model=False)
    column = next(name for name in (*columns.get("prediction", ()), "prediction") if name in sample)
    # A classifier's sample has the label by the model's name for it, as the prediction is.
    label = sample.get("label", example.label) if evaluator.model_kinds == ("classifier",) else example.label
    spec = example.spec if example.spec.prediction == column else replace(example.spec, prediction=column)
    return replace(example, spec=spec, row={**example.row, **sample}, label=label, prediction=sample[column])


def _prediction(evaluator: Evaluator, example: Example, sample: Sample) -> Any:
    if is_unanswered(sample):
        return Unanswered(sample["error"])
    if isinstance(evaluator, LmEval):
        if (outputs := harness.outputs_in(sample, example)) is None:
            raise NotInSamples(f"the samples of {sample['task']} hold its responses only after its filters")
        return outputs
    if _takes_likelihood(evaluator):
        return Likelihood(sample["nll"], sample["tokens"], sample["correct_tokens"])
    if _takes_generation(evaluator):
        _check_shows_whole_text(evaluator, example)
        return _generation(example, sample)
    return evaluator.saved_prediction(_as_saved(evaluator, example, sample))


def _check_shows_whole_text(evaluator: Evaluator, example: Example) -> None:
    """A plugin's `show` may save only a part of the text, and scoring that part would give other scores."""
    if example.index or not _is_plugins(evaluator, "show"):
        return
    text = " Some Text,\n\nin 2 parts. "
    try:
        shown = evaluator.show(example, Generation((text,))).get("prediction")
    except Exception:
        shown = None
    if shown != text:
        raise NotInSamples(
            f"{type(evaluator).__name__}'s `show` doesn't save the whole text, and it has no `saved_prediction`"
        )


def _generation(example: Example, sample: Sample) -> Generation:
    texts = sample.get("predictions", [sample.prediction])
    if not all(isinstance(text, str) for text in texts):
        raise NotInSamples("its samples hold no generated text")
    truncated = sample.get("truncated", 0.0)
    if "answer_parts" in sample:
        answers = [Answer(text, **parts) for text, parts in zip(texts, sample["answer_parts"], strict=True)]
        return Generation.of([answer._replace(tool_calls=tuple(answer.tool_calls)) for answer in answers], truncated)

    # Without that column, a sample has only the first answer's reasoning and calls.
    reasoning, calls = sample.get("reasoning", ""), tuple(sample.predicted_calls)
    if len(texts) > 1 and (example.tools or expected_calls(example) or (reasoning and example.spec.unanswerable)):
        raise NotInSamples("its samples hold the tool calls and the reasoning of only the first answer to each row")
    first = Answer(texts[0], reasoning, calls, bool(sample.get("malformed_call")))
    first = first._replace(unfinished=seems_unfinished(first, truncated))
    return Generation.of([first, *map(Answer, texts[1:])], truncated)
