"""The evaluator that runs an Inspect task. Each epoch of each of its samples becomes an example."""

import copy
import functools
import importlib.util
import logging
import os
import sys
import uuid
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from genexp.backends.protocol import Model
from genexp.codecs.messages import MessageCodec
from genexp.core import secrets
from genexp.core.errors import GenexpError, SettingError, unknown
from genexp.core.requests import Generate
from genexp.core.settings import MayChange, build
from genexp.data.example import Example
from genexp.data.spec import DataSpec
from genexp.evaluation.base import Evaluator
from genexp.evaluation.capabilities import (
    AdaptsToSamples,
    BringsExamples,
    HandlesFailedRequests,
    HasOwnSources,
    MetricsKnownLate,
    OwnEstimate,
    OwnRowMeans,
    UsesOutsideResources,
    WritesOwnLog,
)
from genexp.evaluation.metric import Estimate, Metric, Samples
from genexp.evaluation.presentation import Presentation
from genexp.evaluation.subsets import clusters_of
from genexp.evaluation.unanswered import Unanswered
from genexp.evaluators.agents import process, protocol
from genexp.evaluators.agents.episodes import Episodes, own_progress
from genexp.evaluators.agents.protocol import Description, Episode, Measured, MetricKind, Outcome
from genexp.evaluators.agents.turns import Answerer, context_length_of, options_of
from genexp.metrics.row_mean import RowMean

if TYPE_CHECKING:
    from genexp.codecs.codec import Codec

log = logging.getLogger(__name__)

_SHARES = ("failed", "limited", "truncated")


class Request(NamedTuple):
    example: Example
    codec: Any
    prompt: Any
    """The sample's input alone, which stands for the episode when work is split over the ranks or sized."""
    options: Generate


@dataclass(frozen=True, kw_only=True)
class Inspect(
    BringsExamples,
    HandlesFailedRequests,
    MetricsKnownLate,
    AdaptsToSamples,
    OwnEstimate,
    OwnRowMeans,
    HasOwnSources,
    WritesOwnLog,
    UsesOutsideResources,
    Evaluator,
):
    task: str
    task_args: dict[str, Any] = field(default_factory=dict)
    limit: int | None = None
    epochs: int | None = None
    generate: dict[str, Any] = field(default_factory=dict)
    """Generation settings that override those of the task."""
    template_args: dict[str, Any] = field(default_factory=dict)
    model_roles: dict[str, Any] = field(default_factory=dict)
    lower_is_better: tuple[str, ...] = ()
    timeout: MayChange[float] = 300.0
    unsafe_code: bool = False
    data: DataSpec = field(default_factory=DataSpec)

    model_kinds = ("causal", "vision")
    reduce = {}  # Inspect aggregates the scores, in `own_estimate`

    def check(self) -> None:
        self.require_at_least(1, "limit", "epochs", "timeout")
        build(Generate, {"do_sample": self.generate.get("num_beams", 1) == 1} | self.generate, "generate")
        if "num_return_sequences" in self.generate:
            raise SettingError("generate.num_return_sequences", "set `epochs` to answer each sample several times")
        if self.data != DataSpec():
            raise SettingError("data", "an Inspect task brings its own. Pass a file to it with `task_args`.")
        for role, model in self.model_roles.items():
            if not isinstance(model.get("model") if isinstance(model, Mapping) else model, str):
                raise SettingError(f"model_roles.{role}", "must be a model's name, or a mapping that has a `model`")
        file = self.task.partition("@")[0]
        if not file.strip():
            raise SettingError("task", "names no task. Write it as file.py@name")
        if ".py:" in file:
            raise SettingError("task", f"Inspect writes this as {file.replace('.py:', '.py@')}")
        if file.endswith(".py") and not Path(file).expanduser().is_file():
            raise SettingError("task", f"there is no file {file}")
        if not importlib.util.find_spec("inspect_ai"):
            raise SettingError("type", "needs Inspect. Install genexp with its `inspect` extra.")

    @property
    def metrics(self) -> Mapping[str, Metric]:
        """Empty until the task is loaded, which the process that only starts the ranks never does."""
        if "_description" not in vars(self):
            return {}
        declared = {name: self._metric(name, kind) for name, kind in self._kinds.items()}
        return declared | {name: Metric(None) for name in _SHARES}

    @property
    def presentation(self) -> Presentation:
        alerts = {"failed": "of the samples failed, and are left out of the scores. Their `error` column says why."}
        return Presentation(view="transcript", details={"reason": "verdict"}, alerts=alerts, no_score_when=("failed",))

    def expected_metric(self, name: str) -> Metric | None:
        if "/" not in name and name not in _SHARES:
            raise SettingError("select", f"an Inspect task's metrics are named <scorer>/<metric>, as in match/{name}")
        return None if name in _SHARES else self._metric(name, "other")

    def may_reveal(self, name: str) -> bool:
        patterns = self._description.metrics if "_description" in vars(self) else {}
        return any(fnmatchcase(name, pattern) for pattern, kind in patterns.items() if kind != "spread")

    def own_examples(self, codec: "Codec") -> Sequence[Example]:
        description = self._description
        for name in self.lower_is_better:
            if name not in self._kinds and not self.may_reveal(name):
                raise SettingError("lower_is_better", unknown("metric", name, description.metrics))
        if description.epochs > 1 and not self._options(codec).do_sample:
            log.warning(
                "%s has %d epochs, but decoding is greedy unless its solver sets a temperature, so they will all get "
                "the same answers. To sample, set generate.do_sample: true.",
                self.task,
                description.epochs,
            )
        examples: list[Example] = []
        for question in description.questions:
            asked = [message["content"] for message in question.messages if message["role"] == "user"]
            for epoch in range(1, description.epochs + 1):
                episode = Episode(question.id, epoch)
                example = Example(
                    index=len(examples),
                    origin=f"{description.name}, {episode}",
                    spec=self.data,
                    row=question.metadata | {"id": question.id},
                    messages=tuple(question.messages),
                    template_args=self.template_args,
                    references=tuple(question.targets),
                    choices=tuple(question.choices),
                    questions=tuple(asked[-1:]) * 2,
                    context=episode,
                )
                examples.append(example)
        return examples

    def requests(self, example: Example, codec: "Codec") -> Sequence[Request]:
        options = self._options(codec)
        prompt: Any = codec.prompt(example)
        if isinstance(codec, MessageCodec):
            codec.check(prompt, options)
        return [Request(example, codec, prompt, options)]

    def cost(self, request: Request) -> float:
        return super().cost(request) + request.options.max_new_tokens

    def predict(self, model: Model, requests: Sequence[Request]) -> Sequence[Outcome]:
        examples = {request.example.context: request.example for request in requests}
        codec, description = requests[0].codec, self._description
        answer = Answerer(model, codec, examples, self.generate)
        context_length = context_length_of(codec)
        run = protocol.RunEpisodes(self._source, list(examples), self.timeout, description.checksum, context_length)
        # Only a model in this process has a KV cache to keep. A server has its own.
        keeping_kv_cache = getattr(model, "keeping_kv_cache", nullcontext)
        with own_progress(model) as advance, keeping_kv_cache():
            episodes = Episodes(answer, advance, description.concurrency, getattr(model, "reproducible", False))
            outcomes = episodes.run(run)
        for outcome in outcomes:
            if error := answer.unanswered.get(outcome.episode):
                outcome.columns.update(Unanswered(error).columns(), prediction=None, score=None, scores={})
        return outcomes

    def score(self, example: Example, prediction: Outcome) -> Mapping[str, Any]:
        # An episode that took the worker down with it has only an `error`.
        columns: dict[str, Any] = {"prediction": None, "transcript": [], "scores": {}, "score": None, "metadata": {}}
        columns |= {"limited": 0, "truncated": 0, **prediction.episode._asdict(), **prediction.columns}
        columns["failed"] = int("error" in columns)
        if "error" in columns:
            columns["error"] = secrets.scrub(columns["error"])
        # A sample's epochs are one draw. With `cluster_by`, they are in their sample's cluster already.
        if self._description.epochs > 1 and not self.cluster_by:
            columns["in_cluster"] = example.index - prediction.episode.epoch + 1
        return columns

    def log_record(self, prediction: Outcome) -> bytes | None:
        return prediction.record

    def write_log(self, records: Sequence[Any], path: Path) -> None:
        process.ask(protocol.WriteLog(self._source, list(filter(None, records)), path.absolute()))

    def for_samples(self, samples: Samples) -> "Inspect":
        """Some metrics are named only as they are computed. The copy also keeps what it has measured."""
        self._check_ranks_agree(samples)
        if failed := [sample for sample in samples if "error" in sample]:
            first = Episode(failed[0]["id"], failed[0]["epoch"])
            log.warning("%s: %d samples failed. The first is %s: %s", self.task, len(failed), first, failed[0]["error"])
        scored = copy.copy(self)
        vars(scored)["_measured_by_rows"] = {}
        vars(scored)["_kinds"] = self._kinds | {name: item.kind for name, item in scored._measure(samples).items()}
        return scored

    def own_estimate(self, samples: Samples) -> Estimate:
        estimate = Estimate(dict.fromkeys(self._kinds, np.nan), {})
        for name, measured in self._measure(samples).items():
            estimate.values[name] = measured.value
            if measured.resampled:
                estimate.resampled[name] = np.array(measured.resampled)
        for name in _SHARES:
            estimate.values[name] = sum(sample[name] for sample in samples) / len(samples)
        return estimate

    def own_row_means(self, samples: Samples) -> Mapping[str, tuple[RowMean | None, int]]:
        cluster_by_id: dict[Any, int] = {}
        for sample, cluster in zip(samples, clusters_of(samples), strict=True):
            cluster_by_id.setdefault(sample["id"], cluster)
        clusters = list(cluster_by_id.values())
        means = {}
        for name, measured in self._measure(samples).items():
            mean = RowMean.of(measured.by_sample, clusters) if measured.by_sample else None
            means[name] = (mean, len(set(clusters)))
        return means

    def task_files(self) -> list[Path]:
        return [Path(self._description.file)] if self._description.file else []

    def task_datasets(self) -> list[tuple[str, str | None]]:
        return []  # Inspect doesn't say which revision it read. The fingerprint of the samples covers them.

    def _options(self, codec: "Codec") -> Generate:
        """Return how a turn is decoded, unless its solver has settings of its own."""
        return options_of(self._description.decoding, self.generate, context_length_of(codec))

    def _metric(self, name: str, kind: MetricKind) -> Metric:
        if kind == "spread":
            return Metric(None)
        return Metric("lower" if name in self.lower_is_better else "higher")

    def _measure(self, samples: Samples) -> dict[str, Measured]:
        known = vars(self).get("_measured_by_rows", {})
        indexes = tuple(sample["index"] for sample in samples)
        if indexes not in known:
            rows = []
            for sample, cluster in zip(samples, clusters_of(samples), strict=True):
                rows.append(
                    {name: sample[name] for name in ("id", "epoch", "scores", "metadata")} | {"cluster": cluster}
                )
            known[indexes] = process.ask(protocol.Summarise(self._source, rows, self.bootstrap))
        return known[indexes]

    def _check_ranks_agree(self, samples: Samples) -> None:
        """Each rank loads the task by itself, and so might have other samples than this one."""
        expected = []
        for question in self._description.questions:
            expected += [(question.id, question.targets)] * self._description.epochs
        for sample in samples:
            if expected[sample["index"] : sample["index"] + 1] != [(sample["id"], sample["references"])]:
                raise GenexpError(f"{self.task} has other samples on each rank. Give what makes its dataset a seed.")

    @functools.cached_property
    def _source(self) -> protocol.Source:
        settings = (self.task, self.task_args, self.limit, self.epochs, self.model_roles, self.unsafe_code)
        return protocol.Source(uuid.uuid4().hex, *settings, os.getcwd(), list(sys.path))

    @functools.cached_property
    def _description(self) -> Description:
        return process.ask(protocol.Describe(self._source))

    @functools.cached_property
    def _kinds(self) -> dict[str, MetricKind]:
        return {name: kind for name, kind in self._description.metrics.items() if "*" not in name}
