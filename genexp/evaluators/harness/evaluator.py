"""The evaluator that runs lm-eval's tasks.

Each of a task's documents becomes an example. An "instance" is lm-eval's word for one of a document's requests, such
as the log-likelihood of one choice.
"""

import copy
import functools
import importlib.util
import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from genexp.backends.protocol import Model
from genexp.codecs.messages import MessageCodec
from genexp.core.errors import GenexpError, SettingError, describe
from genexp.core.requests import Generate, Generation
from genexp.core.settings import MayChange, build
from genexp.data.example import Example
from genexp.data.spec import DataSpec
from genexp.evaluation.base import Evaluator
from genexp.evaluation.capabilities import (
    AdaptsToSamples,
    BringsExamples,
    HasOwnSources,
    IdentifiesRows,
    LoadsItsMetrics,
    MetricsKnownLate,
    OwnEstimate,
    OwnRowMeans,
    UsesOutsideResources,
)
from genexp.evaluation.metric import Better, Estimate, Metric, Samples
from genexp.evaluation.presentation import Presentation
from genexp.evaluators.harness import aggregation, right_answers, shown, sources
from genexp.evaluators.harness.loading import Loaded, build_requests, filters_of, load_tasks
from genexp.evaluators.harness.requests import Messenger, Request, Tokeniser
from genexp.metrics.row_mean import RowMean

if TYPE_CHECKING:
    from genexp.codecs.codec import Codec

log = logging.getLogger(__name__)

_LOWER_IS_BETTER = ("perplexity", "bits_per_byte", "brier_score", "/ter")
Outputs = dict[int, list[Any]]
"""For each of a document's instances, what its requests gave."""


class Document(NamedTuple):
    """An example's `context`."""

    task: Any
    instances: list[Any]
    tokeniser: Tokeniser | Messenger


@dataclass(frozen=True, kw_only=True)
class LmEval(
    BringsExamples,
    IdentifiesRows,
    MetricsKnownLate,
    LoadsItsMetrics,
    AdaptsToSamples,
    OwnEstimate,
    OwnRowMeans,
    HasOwnSources,
    UsesOutsideResources,
    Evaluator,
):
    tasks: str | tuple[str, ...]
    num_fewshot: int | None = None
    limit: int | float | None = None
    include_path: MayChange[str | tuple[str, ...]] = ()
    chat: bool = False
    template_args: dict[str, Any] = field(default_factory=dict)
    generate: dict[str, Any] = field(default_factory=dict)
    """Generation settings that override those of the tasks."""
    unsafe_code: bool = False
    data: DataSpec = field(default_factory=DataSpec)

    model_kinds = ("causal", "vision")
    reduce = {}  # lm-eval aggregates the scores, in `own_estimate`

    def check(self) -> None:
        self.require_at_least(0, "num_fewshot")
        build(Generate, self.generate, "generate")
        if "num_return_sequences" in self.generate:
            raise SettingError("generate.num_return_sequences", "is the task's own `repeats`")
        if self.template_args and not self.chat:
            raise SettingError("template_args", "needs chat: true")
        if not self._names:
            raise SettingError("tasks", "names no task")
        if self.limit is not None and (self.limit <= 0 or (self.limit > 1 and self.limit != int(self.limit))):
            raise SettingError("limit", "must be a number of documents for each task, or a share below 1")
        if self.data != DataSpec():
            raise SettingError("data", "lm-eval's tasks bring their own. For local files, set `include_path`.")
        for folder in self._folders:
            if not Path(folder).expanduser().is_dir():
                raise SettingError("include_path", f"{folder} is not a folder")
        if not importlib.util.find_spec("lm_eval"):
            raise SettingError("type", "needs lm-eval. Install genexp with its `lm-eval` extra.")

    @property
    def metrics(self) -> Mapping[str, Metric]:
        """Empty until the tasks are loaded, which the process that only starts the ranks never does."""
        return self._metrics if "_loaded" in vars(self) else {}

    @property
    def presentation(self) -> Presentation:
        return Presentation(view="choices", group_column="task", headlines=tuple(f"{name}/" for name in self._names))

    def expected_metric(self, name: str) -> Metric:
        return Metric("lower" if name.endswith(_LOWER_IS_BETTER) else "higher")

    def true_direction(self, name: str) -> Better | None:
        """This loads the tasks. `name` may have a subset's prefix, such as `macro/`."""
        for declared_name, metric in self._metrics.items():
            if name == declared_name or name.endswith(f"/{declared_name}"):
                return metric.better
        return None

    def own_examples(self, codec: "Codec") -> Sequence[Example]:
        from genexp.core.randomness import random_state_kept

        examples: list[Example] = []
        with random_state_kept():
            for task in self._loaded.tasks.values():
                tokeniser = self._tokeniser_for(task, codec)
                build_requests(task, self.num_fewshot, self.limit, tokeniser.chat_text if self.chat else None)
                documents = defaultdict(list)
                for instance in sorted(task.instances, key=lambda instance: (instance.doc_id, instance.idx)):
                    documents[instance.doc_id].append(instance)
                _warn_of_missing_gold(task, [instances[0] for instances in documents.values()])
                for instances in documents.values():
                    examples.append(example_of(len(examples), self.data, Document(task, instances, tokeniser)))
        return examples

    def _tokeniser_for(self, task: Any, codec: "Codec | MessageCodec") -> Tokeniser | Messenger:
        if isinstance(codec, MessageCodec):
            if task.OUTPUT_TYPE == "generate_until":
                return Messenger(codec, self.template_args, self.generate)
            try:
                codec = codec.for_likelihoods()
            except GenexpError as error:
                raise GenexpError(f"the task {task.task_name} {error}") from None
        return Tokeniser(codec, self.chat, self.template_args, self.generate)

    def row_identity(self, example: Example) -> Mapping[str, Any]:
        return {"task": example.context.task.task_name, "doc_id": example.context.instances[0].doc_id}

    def requests(self, example: Example, codec: "Codec") -> Sequence[Request]:
        return list(example.context.tokeniser.requests(example, example.context.instances))

    def cost(self, request: Request) -> float:
        options = request.options
        return super().cost(request) + (options.max_new_tokens * options.num_return_sequences if options else 0)

    def predict(self, model: Model, requests: Sequence[Request]) -> Sequence[tuple[int, Any]]:
        """Return (the instance's number, its output) for each request."""
        positions_by_options: dict[Generate | None, list[int]] = defaultdict(list)
        for position, request in enumerate(requests):
            positions_by_options[request.options].append(position)
        outputs: dict[int, Any] = {}
        for options, positions in positions_by_options.items():
            sequences: list[Any] = [requests[position].encoded for position in positions]
            if options:
                outputs.update(zip(positions, model.generate(sequences, options), strict=True))
            else:
                results = model.loglikelihood([[sequence] for sequence in sequences])
                outputs.update(zip(positions, [likelihoods[0] for likelihoods in results], strict=True))
        return [(request.instance, outputs[position]) for position, request in enumerate(requests)]

    def join(self, outputs: Sequence[tuple[int, Any]]) -> Outputs:
        joined: Outputs = {}
        for instance, output in outputs:
            joined.setdefault(instance, []).append(output)
        return joined

    def score(self, example: Example, prediction: Outputs) -> Mapping[str, Any]:
        task = example.context.task
        instances = [copy.copy(instance) for instance in example.context.instances]  # lm-eval's filters write to them
        for number, instance in enumerate(instances):
            instance.resps = _responses(instance, prediction[number])
            instance.filtered_resps = {}
        scores: dict[str, Any] = {}
        extracted = {}
        try:
            for task_filter in filters_of(task):
                task_filter.apply(instances)
                extracted[task_filter.name] = [instance.filtered_resps[task_filter.name] for instance in instances]
                results = task.process_results(instances[0].doc, extracted[task_filter.name])
                scores |= {f"{metric},{task_filter.name}": value for metric, value in results.items()}
        except Exception as error:
            raise GenexpError(f"{example.origin}: the task's scoring raised {describe(error)}") from error
        scores = _plain(scores)
        fields = {
            **self.row_identity(example),
            "scores": scores,
            "responses": _plain(extracted),
            **shown.main_score(task, scores),
        }
        if right_answers.gets_metric(task):
            nlls = [prediction[number][0].nll for number in range(len(instances))]
            fields |= right_answers.sample_fields(task, instances[0].doc, nlls)
        return fields

    def show(self, example: Example, prediction: Outputs) -> Mapping[str, Any]:
        generations = [outputs[0] for outputs in prediction.values() if isinstance(outputs[0], Generation)]
        if generations:
            first = generations[0]
            reasoning = {"reasoning": first.reasoning} if first.reasoning else {}
            return {"prediction": first.text, **reasoning, "truncated": first.truncated, **shown.question(example)}
        task, instances, _ = example.context
        if task.OUTPUT_TYPE != "multiple_choice":
            return {}
        return shown.choices(task, instances[0].doc, prediction) | shown.question(example)

    def for_samples(self, samples: Samples) -> "LmEval":
        """Some tasks name their metrics only as they score, as with pass@1."""
        scored = copy.copy(self)
        vars(scored)["_metrics"] = self._declared(samples)  # replaces the cached property
        return scored

    def own_estimate(self, samples: Samples) -> Estimate:
        estimate = aggregation.estimate(self._loaded, samples, self.bootstrap)
        added = right_answers.estimate(self._loaded, samples, self.bootstrap)
        estimate.values.update(added.values)
        estimate.resampled.update(added.resampled)
        truncated = [sample["truncated"] for sample in samples if "truncated" in sample]
        if truncated:
            estimate.values["truncated"] = sum(truncated) / len(truncated)
        return estimate

    def own_row_means(self, samples: Samples) -> Mapping[str, tuple[RowMean | None, int]]:
        # Bits per byte is a ratio of two sums, and so no mean of rows.
        ratios = {name: (None, count) for name, count in right_answers.draw_counts(self._loaded, samples).items()}
        return aggregation.row_means(self._loaded, samples) | ratios

    def task_files(self) -> list[Path]:
        return sources.task_files(self._loaded, self._folders)

    def task_datasets(self) -> list[tuple[str, str | None]]:
        return sources.task_datasets(self._loaded)

    @property
    def _names(self) -> list[str]:
        names = self.tasks.split(",") if isinstance(self.tasks, str) else self.tasks
        return [name.strip() for name in names]

    @property
    def _folders(self) -> Sequence[str]:
        return (self.include_path,) if isinstance(self.include_path, str) else self.include_path

    @functools.cached_property
    def _loaded(self) -> Loaded:
        return load_tasks(self._names, self._folders, self.unsafe_code)

    @functools.cached_property
    def _metrics(self) -> dict[str, Metric]:
        return self._declared(samples=())

    def _declared(self, samples: Samples) -> dict[str, Metric]:
        """lm-eval's metrics come first, as the main results."""
        return aggregation.declared_metrics(self._loaded, samples) | right_answers.declared_metrics(self._loaded)


def _has_gold(task: Any, doc: Mapping[str, Any]) -> bool:
    """Whether a multiple-choice document's right answer is among its choices."""
    return None not in right_answers.gold_positions(task, doc)


def _warn_of_missing_gold(task: Any, instances: Sequence[Any]) -> None:
    if not right_answers.has_right_choices(task):
        return
    if missing := [instance.doc_id for instance in instances if not _has_gold(task, instance.doc)]:
        log.warning(
            "%s: in %d documents, such as document %d, the gold answer is not among the choices. As in lm-eval, "
            "no model gets it right. Positions count from 0.",
            task.task_name,
            len(missing),
            missing[0],
        )


def example_of(index: int, spec: DataSpec, document: Document) -> Example:
    task = document.task
    first = document.instances[0]
    target = task.doc_to_target(first.doc)
    question = str(task.doc_to_text(first.doc))
    if task.OUTPUT_TYPE == "loglikelihood_rolling":
        question = first.args[0]
        target = []
    elif getattr(task, "multiple_input", False):
        # In such a task the choices are contexts, and `doc_to_text` gives the position of the right one.
        question = task.doc_to_choice(first.doc)[int(question)] if _has_gold(task, first.doc) else first.args[0]
    elif task.OUTPUT_TYPE == "multiple_choice" and isinstance(target, int):
        target = task.doc_to_choice(first.doc)[target] if _has_gold(task, first.doc) else []
    # The check for overlap looks for `questions` in the training data. That may hold the question without the task's
    # template, so the column that it came from is listed too.
    texts = [value for value in first.doc.values() if isinstance(value, str)]
    source_texts = [text for text in texts if text.strip() in question or question in text]
    return Example(
        index=index,
        origin=f"{task.task_name}, document {first.doc_id}",
        spec=spec,
        row={"task": task.task_name, **first.doc},
        prompt=first.args[0],
        references=tuple(map(str, target if isinstance(target, list) else [target])),
        questions=(question, max(source_texts, key=len, default="")),
        context=document,
    )


def _responses(instance: Any, outputs: list[Any]) -> list[Any]:
    """Return an instance's outputs as lm-eval's own model class would give them: one response per repeat."""
    if instance.request_type == "generate_until":
        # Sampling gives a text for each repeat. Greedy decoding gives one, which is repeated.
        return list(outputs[0].texts) * (instance.repeats // len(outputs[0].texts))
    loglikelihood = -sum(output.nll for output in outputs)
    if instance.request_type == "loglikelihood_rolling":
        return [loglikelihood] * instance.repeats
    is_greedy = outputs[0].correct == outputs[0].tokens
    return [(loglikelihood, is_greedy)] * instance.repeats


def _plain(value: Any) -> Any:
    """Return the value as it would be read back from a samples file."""
    return json.loads(json.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item)))
