"""Several runs as stages: their order of descent, and what each changed from the stage before it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from genexp.core.errors import GenexpError
from genexp.evaluation.headlines import headline_metrics, is_of_a_part
from genexp.evaluation.subsets import UNSEEN
from genexp.reporting.compare import RunAtStep, check_comparable, compare_evaluations, open_run_at_step
from genexp.reporting.pairing import ComparedMetric
from genexp.reporting.saved_evaluation import SavedEvaluation
from genexp.reporting.summary import RunSummary, run_names
from genexp.reporting.verdict import was_trained
from genexp.runs import lineage
from genexp.runs.added_scores import AddedScores
from genexp.runs.folder import RunFolder
from genexp.runs.records import Parent

# These keys of an evaluator change no row's score. Its `data` is compared by the rows' fingerprints.
_KEYS_THAT_CHANGE_NO_SCORE = ("data", "every", "batch_size", "bootstrap", "keep_columns", "group_by", "cluster_by")
_VERDICTS = {"B is better": "better", "A is better": "worse"}


class Score(NamedTuple):
    """One metric of one stage. `change` is from the evaluation that `baseline` names, and None if there is none."""

    evaluator: str
    metric: str
    value: float
    ci_low: float | None
    ci_high: float | None
    step: int
    is_headline: bool
    is_of_a_part: bool
    baseline: str | None = None
    change: ComparedMetric | None = None
    is_of_other_rows: bool = False
    """Whether the first stage that has this metric measured it on other rows, so that the two can't be compared."""

    @property
    def name(self) -> str:
        return f"{self.evaluator}/{self.metric}"

    @property
    def verdict(self) -> str:
        return _VERDICTS.get(self.change["verdict"], self.change["verdict"]) if self.change else ""

    @property
    def is_shown(self) -> bool:
        """Groups and subtasks are many, so only those that got worse are shown. The CSV file has them all."""
        return not self.is_of_a_part or self.verdict == "worse"


@dataclass
class Stage:
    name: str
    summary: RunSummary
    step: int | None
    """The step that stands for the run: the one asked for, or the exported one, or the selected one, or the last."""
    ancestors: list[Parent]
    """The parent first, and then as far back as the runs can be found."""
    before: "Stage | None" = None
    """The nearest ancestor among the stages, or else the stage listed before this one."""
    scores: list[Score] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def method(self) -> str:
        config = self.summary.run.config()
        mode = config.get("mode", "train")
        return str(config.get("trainer", {}).get("method", "sft" if mode == "train" else mode))

    @property
    def model_name(self) -> str:
        return str(self.summary.run.config().get("model", {}).get("name", ""))

    @property
    def started_from(self) -> str:
        if not self.ancestors:
            return self.model_name
        parent = self.ancestors[0]
        name = self.before.name if self.before and self.before.is_run(parent) else Path(parent["path"]).name
        return name if parent["step"] is None else f"{name} at step {parent['step']}"

    def is_run(self, record: Parent) -> bool:
        return self.summary.manifest["wandb_id"] == record["id"]

    def descent_from(self, other: "Stage") -> Parent | None:
        """Return the record of the other stage among this one's ancestors, or None if it is none of them."""
        return next((record for record in self.ancestors if other.is_run(record)), None)

    def follows(self, other: "Stage") -> bool:
        """Whether the other stage is an ancestor, a step of the same run, or a score of the model it started from."""
        scores_the_start = not was_trained(other.summary) and other.model_name == self.model_name
        return bool(self.descent_from(other)) or other.summary.run == self.summary.run or scores_the_start

    def evaluation(self, name: str) -> SavedEvaluation | None:
        """Return the evaluation at the stage's step, or the evaluator's last if it didn't run there."""
        file_steps = self.summary.scored_steps(name) if name in self.summary.manifest["evaluators"] else {}
        if not file_steps:
            return None
        step = self.step if self.step is not None and self.step in file_steps else max(file_steps)
        return SavedEvaluation(self.summary, name, file_steps[step])


def stages_of(folders: Sequence[Path]) -> list[Stage]:
    """Return the runs with their scores. A run comes after its ancestors, and otherwise stays where it was given."""
    opened = [open_run_at_step(folder) for folder in folders]
    names = run_names([run.summary.run for run in opened])
    stages = [_stage(run, names[run.summary.run]) for run in opened]
    if len({stage.name for stage in stages}) < len(stages) or len({run.path.resolve() for run in names}) < len(names):
        raise GenexpError("a run is given twice")
    ordered: list[Stage] = []
    for stage in stages:
        _place(stage, stages, ordered, placing=[])
    for stage in ordered:
        _score(stage)
    _mark_other_rows(ordered)
    return ordered


def _mark_other_rows(stages: list[Stage]) -> None:
    first_rows: dict[str, tuple[str | None, float | None]] = {}
    for stage in stages:
        for position, score in enumerate(stage.scores):
            # Each stage's training may take more rows out of `unseen/`.
            seen_key = f"eval/{score.evaluator}/seen_in_training"
            seen = stage.summary.final.get(seen_key) if score.metric.startswith(UNSEEN) else None
            rows = stage.summary.rows_fingerprint(score.evaluator), seen
            stage.scores[position] = score._replace(is_of_other_rows=first_rows.setdefault(score.name, rows) != rows)


def _stage(run: RunAtStep, name: str) -> Stage:
    run.check_step_was_evaluated()
    summary = run.summary
    steps = (run.step, lineage.exported_step(summary.run), summary.best_step, summary.step)
    step = next((step for step in steps if step is not None), None)
    return Stage(name if run.step is None else f"{name}@{step}", summary, step, _ancestors(summary.run))


def _ancestors(run: RunFolder) -> list[Parent]:
    ancestors: list[Parent] = []
    child: RunFolder | None = run
    while child and (record := lineage.parent_of(child)) and record not in ancestors:
        ancestors.append(record)
        child = child.find_parent(record)
    return ancestors


def _place(stage: Stage, stages: list[Stage], ordered: list[Stage], placing: list[str]) -> None:
    """Append the stage to `ordered`, after its ancestors. `placing` names its descendants that wait for it."""
    if stage.name in placing or any(stage is placed for placed in ordered):
        return
    if ancestor := _nearest_ancestor(stage, stages):
        _place(ancestor, stages, ordered, [*placing, stage.name])
    stage.before = ancestor or (ordered[-1] if ordered else None)
    ordered.append(stage)


def _nearest_ancestor(stage: Stage, stages: list[Stage]) -> Stage | None:
    """Of an ancestor that is listed with several steps, return the step that was started from, or else the last."""
    for record in stage.ancestors:
        if listed := [other for other in stages if other.is_run(record)]:
            return next((other for other in listed if other.step == record["step"]), listed[-1])
    return None


def _score(stage: Stage) -> None:
    summary, before = stage.summary, stage.before
    if summary.status != "finished":
        stage.notes.append(f"It has not finished ({summary.status}), so its scores may not be its last.")
    elif stage.step == 0 and was_trained(summary) and summary.step:
        stage.notes.append("Its step 0 stands for it, so its model is the one that it started from.")
    for name in summary.manifest["evaluators"]:
        if evaluation := stage.evaluation(name):
            if evaluation.weights_step != stage.step:
                stage.notes.append(
                    f"eval.{name} has no score at step {stage.step}. It is of step {evaluation.weights_step}."
                )
            stage.scores += _scores(evaluation, *_baseline(stage, name))
    if before is None:
        return
    measured = {score.evaluator for score in stage.scores}
    advice = " `evaluate` adds it." if summary.run.config().get("mode", "train") == "train" else ""
    for name in dict.fromkeys(score.evaluator for score in before.scores if score.evaluator not in measured):
        stage.notes.append(f"It lacks eval.{name} of {before.name}, so any harm there is unknown.{advice}")
    if was_trained(summary) and not stage.follows(before):
        stage.notes.append(
            f"It did not start from {before.name}, so a change from that is a difference between two models, "
            "and not what its training did."
        )


def _baseline(stage: Stage, name: str) -> tuple[SavedEvaluation | None, str | None]:
    """Return the evaluation to compare the stage's with, and its label. Note why, if it isn't the stage before's.

    A child's step 0 is its parent's model. So where the parent wasn't scored in the same way, step 0 stands in.
    """
    own_steps = stage.summary.scored_steps(name)
    has_start = 0 in own_steps and (len(own_steps) > 1 or bool(stage.summary.step))
    start = (SavedEvaluation(stage.summary, name, own_steps[0]), "its step 0") if has_start else (None, None)
    before = stage.before
    if before is None:
        return start
    theirs = before.evaluation(name)
    descent = stage.descent_from(before)
    can_be_paired = False
    if theirs is None:
        problem = f"{before.name} lacks eval.{name}"
    else:
        try:
            check_comparable(name, before.summary, stage.summary)
        except GenexpError:
            problem = f"eval.{name} has other rows or metrics in {before.name}"
        else:
            can_be_paired = True
            if _how_scored(before.summary, name) != _how_scored(stage.summary, name):
                problem = f"eval.{name} has other prompts, settings or code in {before.name}"
            elif descent and descent["step"] not in (None, theirs.weights_step):
                problem = f"eval.{name} of {before.name} is of step {theirs.weights_step}, not {descent['step']}"
            else:
                return theirs, before.name
    if has_start and (descent or not can_be_paired):
        stage.notes.append(f"{problem}, so the change is from this run's step 0.")
        return start
    if can_be_paired:
        stage.notes.append(f"{problem}, which may account for some of the change.")
        return theirs, before.name
    stage.notes.append(f"{problem}, so no change can be given.")
    return None, None


def _how_scored(summary: RunSummary, name: str) -> tuple[Any, ...]:
    configs = summary.run.config().get("eval", {}) | AddedScores.of(summary.run).configs()
    settings = {key: value for key, value in (configs.get(name) or {}).items() if key not in _KEYS_THAT_CHANGE_NO_SCORE}
    prompts = summary.manifest["fingerprints"][f"eval.{name}.data"].get("prompts")
    return settings, prompts, set(summary.manifest["scoring_code"].get(name, {}).values())


def _scores(evaluation: SavedEvaluation, baseline: SavedEvaluation | None, label: str | None) -> list[Score]:
    values, presentation = evaluation.metrics(), evaluation.summary.presentations[evaluation.name]
    names = [name for name, metric in evaluation.declared.items() if metric["better"] and name in values]
    headlines = headline_metrics(names, presentation)
    select = evaluation.summary.manifest["select"]
    changes = compare_evaluations([baseline], [evaluation])["metrics"] if baseline else {}
    return [
        Score(
            evaluation.name,
            name,
            values[name],
            values.get(f"{name}_ci_low"),
            values.get(f"{name}_ci_high"),
            evaluation.weights_step,
            is_headline=name in headlines or bool(select and select["metric"] == f"eval/{evaluation.name}/{name}"),
            is_of_a_part=name not in headlines and is_of_a_part(name, presentation),
            baseline=label if name in changes else None,
            change=changes.get(name),
        )
        for name in names
    ]
