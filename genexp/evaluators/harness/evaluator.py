"""The evaluator that hosts lm-eval's tasks. A document is an example."""

import copy
import functools
import importlib.util
import json
import logging
import numbers
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from genexp.backends.protocol import Model
from genexp.core.errors import GenexpError, SettingError, describe
from genexp.core.requests import Generate, Generation
from genexp.core.settings import MayChange, build
from genexp.data.example import Example
from genexp.data.spec import DataSpec
from genexp.evaluation.base import Estimate, Evaluator, Metric, Samples
from genexp.evaluation.capabilities import (
    AdaptsToSamples,
    BringsExamples,
    LoadsItsMetrics,
    MetricsKnownLate,
    OwnEstimate,
    UsesOutsideResources,
)
from genexp.evaluation.metric import Better
from genexp.evaluation.presentation import Presentation
from genexp.evaluators.harness import aggregation
from genexp.evaluators.harness.loading import Loaded, build_requests, filters_of, load_tasks
from genexp.evaluators.harness.requests import Request, Tokeniser

if TYPE_CHECKING:
    from genexp.codecs.codec import Codec

log = logging.getLogger(__name__)

_LOWER_IS_BETTER = ("perplexity", "bits_per_byte", "brier_score", "/ter")
Outputs = dict[int, list[Any]]
"""For each of a document's instances, what its requests gave."""


class _Document(NamedTuple):
    task: Any
    instances: list[Any]
    tokeniser: Tokeniser


@dataclass(frozen=True, kw_only=True)
class LmEval(
    BringsExamples, MetricsKnownLate, LoadsItsMetrics, AdaptsToSamples, OwnEstimate, UsesOutsideResources, Evaluator
):
    tasks: str | tuple[str, ...]
    num_fewshot: int | None = None
    limit: int | float | None = None
    include_path: MayChange[str | tuple[str, ...]] = ()
    chat: bool = False
    template_args: dict[str, Any] = field(default_factory=dict)
    generate: dict[str, Any] = field(default_factory=dict)
    """In place of the tasks' own settings."""
    unsafe_code: bool = False
    data: DataSpec = field(default_factory=DataSpec)

    model_kinds = ("causal", "vision")
    reduce = {}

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
        return Presentation(group_column="task", headlines=tuple(f"{name}/" for name in self._names))

    def expected_metric(self, name: str) -> Metric:
        return Metric("lower" if name.endswith(_LOWER_IS_BETTER) else "higher")

    def true_direction(self, name: str) -> Better | None:
        """It loads the tasks. `name` may be a subset's metric."""
        return next((each.better for own, each in self._metrics.items() if f"/{name}".endswith(f"/{own}")), None)

    def own_examples(self, codec: "Codec") -> Sequence[Example]:
        from genexp.core.randomness import random_state_kept

        tokeniser, examples = Tokeniser(codec, self.chat, self.template_args, self.generate), list[Example]()
        with random_state_kept():
            for task in self._loaded.tasks.values():
                build_requests(task, self.num_fewshot, self.limit, tokeniser.chat_text if self.chat else None)
                documents = defaultdict(list)
                for instance in sorted(task.instances, key=lambda each: (each.doc_id, each.idx)):
                    documents[instance.doc_id].append(instance)
                _warn_of_missing_gold(task, [instances[0] for instances in documents.values()])
                for instances in documents.values():
                    examples.append(_example(len(examples), self.data, _Document(task, instances, tokeniser)))
        return examples

    def requests(self, example: Example, codec: "Codec") -> Sequence[Request]:
        return list(example.context.tokeniser.requests(example, example.context.instances))

    def cost(self, request: Request) -> float:
        options = request.options
        return super().cost(request) + (options.max_new_tokens * options.num_return_sequences if options else 0)

    def predict(self, model: Model, requests: Sequence[Request]) -> Sequence[tuple[int, Any]]:
        alike: dict[Generate | None, list[int]] = defaultdict(list)
        for position, request in enumerate(requests):
            alike[request.options].append(position)
        outputs: dict[int, Any] = {}
        for options, positions in alike.items():
            encoded = [requests[at].encoded for at in positions]
            found = model.generate(encoded, options) if options else model.loglikelihood([[each] for each in encoded])
            outputs.update(zip(positions, found if options else (each[0] for each in found), strict=True))
        return [(request.instance, outputs[at]) for at, request in enumerate(requests)]

    def join(self, outputs: Sequence[tuple[int, Any]]) -> Outputs:
        joined: Outputs = {}
        for instance, output in outputs:
            joined.setdefault(instance, []).append(output)
        return joined

    def score(self, example: Example, prediction: Outputs) -> Mapping[str, Any]:
        task, instances = example.context.task, list(map(copy.copy, example.context.instances))
        for number, instance in enumerate(instances):
            instance.resps, instance.filtered_resps = _responses(instance, prediction[number]), {}
        scores, extracted = dict[str, Any](), {}
        try:
            for each in filters_of(task):
                each.apply(instances)
                extracted[each.name] = [instance.filtered_resps[each.name] for instance in instances]
                results = task.process_results(instances[0].doc, extracted[each.name])
                scores |= {f"{metric},{each.name}": value for metric, value in results.items()}
        except Exception as error:
            raise GenexpError(f"{example.origin}: the task's scoring raised {describe(error)}") from error
        scores = _plain(scores)
        # The report calls a row right or wrong by its first share, so one of errors is turned round.
        shares = (
            1 - float(each) if task.higher_is_better().get(key.rpartition(",")[0]) is False else each
            for key, each in scores.items()
            if isinstance(each, numbers.Real) and 0 <= float(each) <= 1
        )
        return {
            "task": task.task_name,
            "doc_id": instances[0].doc_id,
            "scores": scores,
            "responses": _plain(extracted),
            "score": next(shares, None),
        }

    def show(self, example: Example, prediction: Outputs) -> Mapping[str, Any]:
        if written := [each[0] for each in prediction.values() if isinstance(each[0], Generation)]:
            reasoning = {"reasoning": written[0].reasoning} if written[0].reasoning else {}
            return {"prediction": written[0].text, **reasoning, "truncated": written[0].truncated}
        task, instances, _ = example.context
        if task.OUTPUT_TYPE != "multiple_choice":
            return {}
        choices = task.doc_to_choice(instances[0].doc)
        return {"prediction": str(choices[min(range(len(choices)), key=lambda at: prediction[at][0].nll)])}

    def for_samples(self, samples: Samples) -> "LmEval":
        """Some tasks name their metrics only as they score, as with pass@1."""
        scored = copy.copy(self)
        vars(scored)["_metrics"] = aggregation.declared_metrics(self._loaded, samples)
        return scored

    def own_estimate(self, samples: Samples) -> Estimate:
        found = aggregation.estimate(self._loaded, samples, self.bootstrap)
        if truncated := [row["truncated"] for row in samples if "truncated" in row]:
            found.values["truncated"] = sum(truncated) / len(truncated)
        return found

    @property
    def _names(self) -> list[str]:
        return [each.strip() for each in (self.tasks.split(",") if isinstance(self.tasks, str) else self.tasks)]

    @property
    def _folders(self) -> Sequence[str]:
        return (self.include_path,) if isinstance(self.include_path, str) else self.include_path

    @functools.cached_property
    def _loaded(self) -> Loaded:
        return load_tasks(self._names, self._folders, self.unsafe_code)

    @functools.cached_property
    def _metrics(self) -> dict[str, Metric]:
        return aggregation.declared_metrics(self._loaded)


def _has_gold(task: Any, doc: Mapping[str, Any]) -> bool:
    """Whether a multiple-choice document's right answer is among its choices."""
    choices = task.doc_to_choice(doc)
    gold = task.doc_to_text(doc) if getattr(task, "multiple_input", False) else task.doc_to_target(doc)
    return all(
        0 <= answer < len(choices) if isinstance(answer, int) else answer in choices
        for answer in (gold if isinstance(gold, list) else [gold])
    )


def _warn_of_missing_gold(task: Any, instances: Sequence[Any]) -> None:
    # A task that scores by a function of its own may keep anything in its target.
    if task.OUTPUT_TYPE != "multiple_choice" or task.get_config("process_results"):
        return
    if missing := [instance.doc_id for instance in instances if not _has_gold(task, instance.doc)]:
        log.warning(
            "%s: in %d documents, such as document %d, the gold answer is not among the choices. As in lm-eval, "
            "no model gets it right. Positions count from 0.",
            task.task_name,
            len(missing),
            missing[0],
        )


def _example(index: int, spec: DataSpec, document: _Document) -> Example:
    task, first = document.task, document.instances[0]
    target, asked = task.doc_to_target(first.doc), str(task.doc_to_text(first.doc))
    if task.OUTPUT_TYPE == "loglikelihood_rolling":
        asked, target = first.args[0], []
    elif getattr(task, "multiple_input", False):  # the choices are contexts, and the text is the right one's number
        asked = task.doc_to_choice(first.doc)[int(asked)] if _has_gold(task, first.doc) else first.args[0]
    elif task.OUTPUT_TYPE == "multiple_choice" and isinstance(target, int):
        target = task.doc_to_choice(first.doc)[target] if _has_gold(task, first.doc) else []
    cells = (each for each in first.doc.values() if isinstance(each, str) and (each.strip() in asked or asked in each))
    return Example(
        index=index,
        origin=f"{task.task_name}, document {first.doc_id}",
        spec=spec,
        row={"task": task.task_name, **first.doc},
        prompt=first.args[0],
        references=tuple(map(str, target if isinstance(target, list) else [target])),
        questions=(asked, max(cells, key=len, default="")),
        context=document,
    )


def _responses(instance: Any, outputs: list[Any]) -> list[Any]:
    if instance.request_type == "generate_until":
        return list(outputs[0].texts) * (instance.repeats // len(outputs[0].texts))
    likelihood = -sum(each.nll for each in outputs)
    is_rolling = instance.request_type == "loglikelihood_rolling"
    return [likelihood if is_rolling else (likelihood, outputs[0].correct == outputs[0].tokens)] * instance.repeats


def _plain(value: Any) -> Any:
    """As a samples file gives it back."""
    return json.loads(json.dumps(value, default=lambda each: each.tolist() if hasattr(each, "tolist") else str(each)))
