"""Deciding whether a sweep's job should stop, by reading what the sweep's other jobs have saved.

The jobs share nothing but the sweep's folder, so this works alike under every launcher and sweeper.
"""

import logging
import math
import statistics
from dataclasses import dataclass

from genexp.core.errors import GenexpError
from genexp.evaluation.selection import Objective
from genexp.metrics import pruning
from genexp.metrics.intervals import Z_95, NoInterval
from genexp.reporting.pairing import paired_difference
from genexp.reporting.ranking import rank
from genexp.reporting.saved_evaluation import SavedEvaluation
from genexp.reporting.summary import RunSummary, summarise
from genexp.runs.folder import RunFolder
from genexp.runs.records import Pruned, Pruning
from genexp.runs.sweep_jobs import started_runs
from genexp.tracking import console

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Scores:
    """The selected metric of one setting, from those of its jobs that have been evaluated at `step`."""

    label: str
    jobs: list[RunSummary]
    objective: Objective
    step: int

    @property
    def by_seed(self) -> list[float]:
        return [_curve(job, self.objective)[self.step] for job in self.jobs]

    @property
    def mean_by_step(self) -> dict[int, float]:
        curves = [_curve(job, self.objective) for job in self.jobs]
        shared_steps = [step for step in curves[0] if all(step in curve for curve in curves)]
        return {step: sum(curve[step] for curve in curves) / len(curves) for step in shared_steps}

    @property
    def mean(self) -> float:
        return self.mean_by_step[self.step]

    @property
    def best_by_seed(self) -> list[float]:
        """Each job's best score at any step, which is what the sweep ranks by."""
        best = max if self.objective.better == "higher" else min
        return [best(_curve(job, self.objective).values()) for job in self.jobs]

    @property
    def evaluations(self) -> list[SavedEvaluation]:
        return [SavedEvaluation(job, self.objective.instance, self.step) for job in self.jobs]

    @property
    def standard_error(self) -> float:
        """Of the first job's score, from its confidence interval if it has one."""
        metrics, name = self.evaluations[0].metrics(), self.objective.metric
        if f"{name}_ci_low" in metrics:
            return (metrics[f"{name}_ci_high"] - metrics[f"{name}_ci_low"]) / (2 * Z_95)
        return metrics.get(f"{name}_stderr", 0.0)


class Pruner:
    """Only rank 0 has one."""

    def __init__(self, run: RunFolder, settings: Pruning, objective: Objective) -> None:
        self._run = RunFolder(run.path.resolve())
        self._sweep = (self._run / settings["sweep_folder"]).resolve()
        self._after = settings["after"]
        self._objective = objective
        self._warnings: set[str] = set()

    def warn_if_never_due(self, last_step: int, evaluations_left: int) -> None:
        if self._after >= last_step:
            self._warn_once(f"is {self._after}, and training ends at step {last_step}, so this job can't be pruned.")
        elif evaluations_left <= 1:
            self._warn_once(
                f"eval.{self._objective.instance} runs next at the last step, so this job can't be pruned. "
                "Set trainer.eval_steps."
            )

    def verdict(self, step: int, last_step: int) -> Pruned | None:
        """Return why the job should stop after its evaluation at `step`, or None if it should go on."""
        if not max(1, self._after) <= step < last_step:
            return None
        job = summarise(self._run)
        curve = _curve(job, self._objective)
        if step not in curve:
            return None
        settings = self._settings_at(step, job)
        own = next(setting for setting in settings if any(member.run == self._run for member in setting.jobs))
        rivals = [setting for setting in settings if setting is not own and _can_win(setting)]
        previous_step = max((earlier for earlier in curve if earlier < step), default=0)
        for rival in rivals:
            level = pruning.significance_level(previous_step, step, last_step, len(rivals))
            if self._is_outpaced(own, rival, last_step) and self._p_value(own, rival, settings) < level:
                metric = self._objective.key.removeprefix("eval/")
                scores = f"{console.number(own.mean)}, and {rival.label} had {console.number(rival.mean)}"
                return {"step": step, "reason": f"{metric} was {scores}."}
        return None

    def _settings_at(self, step: int, job: RunSummary) -> list[_Scores]:
        """Return the settings that have a score at `step`, best first. `job` is this run's summary."""
        settings = []
        for setting in rank([job, *self._comparable_jobs(job)]).settings:
            if jobs := [member for member in setting.jobs if step in _curve(member, self._objective)]:
                settings.append(_Scores(setting.label, jobs, self._objective, step))
        return sorted(settings, key=lambda setting: setting.mean, reverse=self._objective.better == "higher")

    def _comparable_jobs(self, job: RunSummary) -> list[RunSummary]:
        """Return the sweep's other jobs that have scored the same metric on the same rows."""
        evaluator = self._objective.instance
        comparable = []
        for run in started_runs(self._sweep):
            if run == self._run:
                continue
            try:
                other = summarise(run)
            except GenexpError as error:
                self._warn_once(f"{error}. That job is no rival.")
                continue
            if not _curve(other, self._objective):
                continue
            if other.rows_fingerprint(evaluator) == job.rows_fingerprint(evaluator):
                comparable.append(other)
            else:
                self._warn_once(f"eval.{evaluator} has other rows in {run.path}, so that job is no rival.")
        return comparable

    def _is_outpaced(self, own: _Scores, rival: _Scores, last_step: int) -> bool:
        """Whether the setting is behind now, was never good enough to win, and is not catching up."""
        own_means, rival_means = own.mean_by_step, rival.mean_by_step
        gaps = {step: self._lead(rival_means[step], over=own_means[step]) for step in own_means if step in rival_means}
        rivals_best = statistics.fmean(rival.best_by_seed)
        has_lower_bests = all(self._lead(rivals_best, over=best) > 0 for best in own.best_by_seed)
        return gaps[own.step] > 0 and has_lower_bests and not pruning.is_catching_up(gaps, own.step, last_step)

    def _p_value(self, own: _Scores, rival: _Scores, settings: list[_Scores]) -> float:
        """Return how often chance alone would part two equal settings this far, or 1 if that can't be told."""
        if math.isinf(own.mean):  # Such as a perplexity that has overflowed. No noise explains that.
            return 0
        others = [setting.by_seed for setting in settings if setting is not own and setting is not rival]
        try:
            difference = paired_difference(own.evaluations, rival.evaluations, self._objective.metric, others)
        except NoInterval as reason:
            self._warn_once(f"this job can't be tested against {rival.label}, since {reason}.")
            return 1
        if not difference.seed_variance:
            difference = pruning.with_assumed_seed_noise(difference, [own.standard_error, rival.standard_error])
        return difference.p_value

    def _lead(self, score: float, over: float) -> float:
        return score - over if self._objective.better == "higher" else over - score

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warnings:
            self._warnings.add(problem)
            log.warning("prune.after: %s", problem)


def _curve(job: RunSummary, objective: Objective) -> dict[int, float]:
    """Return the job's selected metric by step. A NaN says nothing of how far behind a job is, and is left out."""
    return {
        event.step: event[objective.key] for event in job.events if not math.isnan(event.get(objective.key, math.nan))
    }


def _can_win(setting: _Scores) -> bool:
    return any(job.status not in ("pruned", "failed") for job in setting.jobs)
