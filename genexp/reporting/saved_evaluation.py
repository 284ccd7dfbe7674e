"""One evaluator's results at one step, as a run folder holds them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from genexp.core import files
from genexp.evaluation.base import Evaluator
from genexp.evaluation.capabilities import UsesOutsideResources
from genexp.evaluation.metric import Metric
from genexp.evaluation.registry import build_evaluators, installed_class
from genexp.evaluation.sample import Sample
from genexp.evaluation.statistics import bootstrap
from genexp.evaluation.subsets import GROUP, MACRO, UNSEEN, subsets_of
from genexp.evaluation.summarise import summariser_of
from genexp.evaluation.unanswered import UNANSWERED_ROWS, is_unanswered
from genexp.evaluation.variations import row_means, saved_resamples, variations_of, with_saved_details
from genexp.metrics.variation import Variation
from genexp.reporting.summary import RunSummary
from genexp.runs import score_warnings
from genexp.runs.added_scores import AddedScores
from genexp.runs.records import DeclaredMetric
from genexp.runs.resume import saved_config

_FRESH_RESAMPLES = 500


class ScoreColumn(NamedTuple):
    """The column of a sample that says how good its prediction is."""

    name: str
    higher_is_better: bool


@dataclass(frozen=True)
class SavedEvaluation:
    """What a run folder holds for the evaluator `name` at the step that names its files."""

    summary: RunSummary
    name: str
    step: int
    trust_code: bool = False
    """Whether an evaluator class that the run's config names may be imported, to resample what the run didn't."""

    @property
    def weights_step(self) -> int:
        """The step whose weights were scored. It differs from `step` for an evaluator with `every: end`."""
        for weights_step, file_step in self.summary.scored_steps(self.name).items():
            if file_step == self.step:
                return weights_step
        return self.step

    @property
    def declared(self) -> dict[str, DeclaredMetric]:
        return self.summary.manifest["evaluators"][self.name]

    @property
    def is_grouped(self) -> bool:
        """A metric that is a field's mean is the evaluator's own, even if its name is like a group's."""
        return any(name.startswith(GROUP) and not metric["mean_of"] for name, metric in self.declared.items())

    def metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for event in self.summary.events:
            if event.step == self.step:
                metrics |= event.metrics_of(self.name)
        return metrics

    def samples(self) -> list[Sample]:
        run = self.summary.run
        samples = run.samples(self.name, self.step)
        expected_count = self.summary.final.get(f"eval/{self.name}/n")
        if expected_count and len(samples) != expected_count:
            problem = f"is damaged: it has {len(samples)} of {expected_count} rows"
            raise files.DamagedError(run.samples_path(self.name, self.step), problem)
        return samples

    def warnings(self) -> list[str]:
        metrics = self.metrics()
        if not metrics:
            return []
        warnings = score_warnings.about_overlap(self.name, metrics)
        if "ceiling" not in self.declared:  # A declared `ceiling` is a user's metric of the same name.
            warnings += score_warnings.about_ceiling(self.name, metrics)
        presentation = self.summary.presentations[self.name]
        return warnings + list(score_warnings.about_scores(self.name, metrics, presentation).values())

    @cached_property
    def unanswered(self) -> frozenset[int]:
        """The indexes of the rows that a server failed on."""
        if UNANSWERED_ROWS not in self.metrics():
            return frozenset()
        return frozenset(sample.index for sample in self.samples() if is_unanswered(sample))

    @cached_property
    def variations(self) -> dict[str, Variation]:
        """How each metric varies with the rows. Means come from the samples, and the rest from saved resamples."""
        saved: dict[str, Any] = {}
        with suppress(files.DamagedError):
            saved = files.read_json(self.summary.run.resamples_path(self.name, self.step))
        samples = [sample for sample in self.samples() if not is_unanswered(sample)]
        return self._variations_of(samples, saved) if samples else {}

    def _variations_of(self, samples: list[Sample], saved: dict[str, Any]) -> dict[str, Variation]:
        resampled = saved_resamples(saved)
        metrics = {}
        for name, declared in self.declared.items():
            if declared["mean_of"] or not name.startswith((GROUP, MACRO, UNSEEN)):
                metrics[name] = Metric(declared["better"], declared["mean_of"])
        needs_resamples = any(metric.better and not metric.mean_of for metric in metrics.values())
        if needs_resamples and not saved and (evaluator := self.rebuild_evaluator()):
            resampled = bootstrap(summariser_of(evaluator, samples), samples, _FRESH_RESAMPLES)
        subsets = subsets_of(samples, self.is_grouped)
        variations = variations_of(metrics, subsets, self.metrics(), resampled, row_means(metrics, subsets))
        return with_saved_details(variations, saved)

    def rebuild_evaluator(self) -> Evaluator | None:
        """Build the evaluator from the run's config.

        Return None if it needs more than the samples, such as a judge, or is a user's class without `trust_code`.
        """
        run = self.summary.run
        configs = saved_config(run).get("eval", {}) | AddedScores.of(run).configs()
        config = configs.get(self.name)
        if not config:
            return None
        if config.get("_target_"):
            if not self.trust_code:
                return None
        elif issubclass(installed_class(config.get("type"), self.name), UsesOutsideResources):
            return None
        return build_evaluators({self.name: config})[self.name]


def selected_evaluations(summary: RunSummary) -> dict[str, SavedEvaluation]:
    """Return each evaluator's evaluation at the selected step, or its last if it didn't run there."""
    evaluations = {}
    for name in summary.manifest["evaluators"]:
        if file_steps := summary.scored_steps(name):
            step = summary.best_step
            file_step = file_steps[step] if step is not None and step in file_steps else max(file_steps.values())
            evaluations[name] = SavedEvaluation(summary, name, file_step)
    return evaluations


def score_column(declared: Mapping[str, DeclaredMetric], sample: Sample) -> ScoreColumn | None:
    """Return the column behind the first metric that is a mean and has a direction, or else `score` if there is one."""
    for metric in declared.values():
        if metric["mean_of"] and metric["better"]:
            return ScoreColumn(metric["mean_of"], higher_is_better=metric["better"] == "higher")
    return ScoreColumn("score", higher_is_better=True) if "score" in sample else None
