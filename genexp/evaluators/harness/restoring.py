"""An lm-eval evaluator's examples and outputs, rebuilt from its task files and its samples with no tokenizer."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from genexp.core.errors import GenexpError
from genexp.core.randomness import random_state_kept
from genexp.core.requests import Answer, Generation, Likelihood
from genexp.data.example import Example
from genexp.evaluation.sample import Sample
from genexp.evaluators.harness.evaluator import Document, LmEval, Outputs, example_of
from genexp.evaluators.harness.loading import build_requests


def documents_of(evaluator: LmEval, samples: Sequence[Sample]) -> list[Example]:
    """Return an example for each sample. Under `chat` it takes the sample's prompt, which a chat template made."""
    no_tokeniser: Any = None
    documents: dict[tuple[str, int], Document] = {}
    with random_state_kept():
        for task in evaluator._loaded.tasks.values():
            build_requests(task, evaluator.num_fewshot, evaluator.limit, chat=None)
            instances_by_document = defaultdict(list)
            for instance in sorted(task.instances, key=lambda instance: instance.idx):
                instances_by_document[instance.doc_id].append(instance)
            for number, instances in instances_by_document.items():
                documents[task.task_name, number] = Document(task, instances, no_tokeniser)
    if documents.keys() != {(sample["task"], sample["doc_id"]) for sample in samples}:
        raise GenexpError("its tasks now have other documents than those that were answered")

    examples = []
    for sample in samples:
        example = example_of(sample.index, evaluator.data, documents[sample["task"], sample["doc_id"]])
        if evaluator.chat and example.questions[0].strip() in (sample.prompt or ""):
            example = replace(example, prompt=sample.prompt)
        examples.append(example)
    return examples


def outputs_in(sample: Sample, example: Example) -> Outputs | None:
    """Return what the model gave for each of the document's instances, or None if the sample doesn't hold it all."""
    instances = example.context.instances
    if instances[0].request_type == "generate_until":
        if len(instances) > 1 or instances[0].repeats > 1 or "truncated" not in sample:
            return None
        answer = Answer(sample.prediction, sample.get("reasoning", ""))
        return {0: [Generation.of([answer], sample["truncated"])]}

    responses = sample["responses"].get("none")  # lm-eval's default filter, which leaves a response as it is
    if responses is None or len(responses) != len(instances) or "truncated" in sample:
        return None
    outputs: Outputs = {}
    for number, response in enumerate(responses):
        loglikelihood, is_greedy = response if isinstance(response, list) else (response, False)
        outputs[number] = [Likelihood(nll=-loglikelihood, tokens=1, correct=int(is_greedy))]
    return outputs
