"""The `rescore` command: a session in which a run's saved answers stand in for the model."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from genexp.app.checkpoint_scorer import has_no_score
from genexp.app.evaluate_command import base_config
from genexp.app.rescore_plan import Rescoring, plan
from genexp.core import files
from genexp.core.errors import GenexpError, SettingError, unknown
from genexp.evaluation.metric import Better
from genexp.evaluation.registry import SERVED_SUFFIX
from genexp.evaluation.result import Result
from genexp.evaluation.sample import Sample
from genexp.evaluation.session import Session
from genexp.evaluation.task import Task, fingerprints_of
from genexp.evaluators.restoring import NotInSamples, check_same_questions, restore_task, with_answers
from genexp.reporting.model_card import write_run_cards
from genexp.reporting.report import write_run_report
from genexp.reporting.summary import summarise
from genexp.runs import checkpoints, provenance, replacement, scoring_code
from genexp.runs.added_scores import AddedScores, all_events, whole_manifest
from genexp.runs.config import RunConfig, WandbSettings
from genexp.runs.folder import RunFolder
from genexp.runs.lineage import exported_step
from genexp.runs.manifest import objective_of
from genexp.runs.records import Event
from genexp.runs.rescored import NewScores, StagedRun
from genexp.runs.results import selection_of
from genexp.tracking import console
from genexp.tracking.recorder import RunRecorder

log = logging.getLogger(__name__)

# These metrics tell of the run's model and tokenizer, so they keep their values.
_KEPT_METRICS = ("seconds", "failed", "too_long", "unknown_tokens", "seen_in_training")
_MOST_CHANGES_SHOWN = 40


def rescore(run: RunFolder, values: dict[str, Any]) -> None:
    """`values` is the run's config with the overrides. If any evaluator fails, the run stays as it was."""
    with _staged(run) as staged:
        saved = base_config(run)
        rescorings = plan(run, saved, values)
        old_events, old_best_step = all_events(run), summarise(run).best_step
        tasks: list[Task] = []
        scores: list[NewScores] = []
        for rescoring in rescorings:
            if outcome := _rescore_or_skip(run, staged, rescoring, had_model=saved.get("mode") != "score"):
                tasks.append(outcome[0])
                scores += outcome[1]
        if not scores:
            raise GenexpError(f"none of the evaluators of {run.path} can be scored from its samples")
        for name in whole_manifest(run)["evaluators"].keys() - saved["eval"].keys():
            log.warning("eval.%s keeps its scores, since the script gave it as an object and not as a config.", name)

        selection_changes = _stage_objective(staged.folder, tasks, values.get("select"), saved.get("select"))
        staged.set_scores(scores, selection_changes)
        provenance.note_origin(staged.folder, provenance.present_origin(run, tasks), "rescore")
        if (step := exported_step(run)) is not None and files.saved_files(run / "model"):
            staged.folder.update_manifest(exported_step=step)
        kept_in = staged.publish(scores)
        write_run_cards(run)
    _print_changes(old_events, scores, whole_manifest(run)["evaluators"])
    _print_best_step(run, old_best_step)
    console.say(f"What was replaced is in {kept_in}\nReport: {write_run_report(run)}")


def keep_scores(run: RunFolder) -> None:
    """Record that the scores hold for the code as it is now, so that a resume and `evaluate` accept it."""
    with _staged(run) as staged:
        origin = provenance.present_origin(run)
        for record in (AddedScores.of(staged.folder), staged.folder):
            if record.exists():
                saved = record.manifest().get("scoring_code", {})
                code = {name: scoring_code.rehashed(hashes, run) for name, hashes in saved.items()}
                record.update_manifest(scoring_code=code)
                for hashes in code.values():
                    origin["code"] |= {name: checksum for name, checksum in hashes.items() if checksum}
        origin["git"] = provenance.git_state(scoring_code.working_folder(run), origin["code"])
        provenance.note_origin(staged.folder, origin, "rescore --keep-scores")
        staged.publish()
    console.say(f"{run.path} keeps its scores, and now takes them for those of the present code.")


@contextmanager
def _staged(run: RunFolder) -> Iterator[StagedRun]:
    """Lock out training and `evaluate`, and yield a copy of the run's records."""
    run.manifest()  # This refuses a folder that is no run, before a lock is made in it.
    with ExitStack() as stack:
        stack.enter_context(run.lock())
        if AddedScores.of(run).exists():
            stack.enter_context(AddedScores.of(run).lock())
        yield StagedRun(run, stack.enter_context(replacement.staging(run.path)))


class _StagingRecorder(RunRecorder):
    """It writes each step's samples, tables and resamples. The events are rewritten later, all at once."""

    def __init__(self, rescoring: Rescoring, record: RunFolder) -> None:
        config = RunConfig(
            mode="eval", eval={rescoring.name: rescoring.evaluator}, wandb=WandbSettings(mode="disabled")
        )
        super().__init__(config, record, torch.device("cpu"), end_rank=lambda _: None)

    def record(self, step: int, results: Mapping[str, Result], selected_step: int | None = None) -> None:
        for name, result in results.items():
            self._write_step_files(name, step, result)
            self._warn(step, name, result)


def _rescore_or_skip(
    run: RunFolder, staged: StagedRun, rescoring: Rescoring, had_model: bool
) -> tuple[Task, list[NewScores]] | None:
    """Return None for an evaluator whose samples don't hold enough, if its scores can stand as they are."""
    name = rescoring.name
    try:
        return _rescore_evaluator(run, staged, rescoring, had_model)
    except NotInSamples as reason:
        if rescoring.is_changed or scoring_code.edited_files(run, name):
            raise GenexpError(
                f"eval.{name} has changed, and can't be scored again without the model: {reason}. Nothing was "
                f"changed. Add it under another name with `evaluate`, or leave it out here with eval.{name}=null"
            ) from None
        log.warning("eval.%s keeps its scores: %s.", name, reason)
        return None
    except GenexpError as error:
        raise GenexpError(
            f"eval.{name}: {str(error).rstrip('.')}.\nNothing was changed. To leave it out, add eval.{name}=null"
        ) from None


def _rescore_evaluator(
    run: RunFolder, staged: StagedRun, rescoring: Rescoring, had_model: bool
) -> tuple[Task, list[NewScores]]:
    name, source = rescoring.name, rescoring.answers_from
    old_metrics = {event.step: event.metrics_of(source) for event in all_events(run) if source in event.evaluators}
    if not old_metrics:
        raise NotInSamples("none of its evaluations was completed")

    def samples_at(step: int) -> list[Sample]:
        samples = run.samples(source, step)
        if [sample.get("index") for sample in samples] != list(range(int(old_metrics[step]["n"]))):
            problem = f"is damaged: it doesn't have the {old_metrics[step]['n']:,.0f} rows that were scored, in order"
            raise files.DamagedError(run.samples_path(source, step), problem)
        return samples

    first_samples = samples_at(min(old_metrics))
    task = restore_task(name, rescoring.evaluator, first_samples, had_model)
    old_fingerprint = whole_manifest(run)["fingerprints"][f"eval.{source}.data"]
    check_same_questions(task, old_fingerprint, first_samples)
    for step in old_metrics:  # A step that can't be restored must come to light before any other is staged.
        with_answers(task, samples_at(step))

    # The ceiling takes the model's tokenizer, so it is kept only while what it was measured on stays.
    has_same_ceiling = not rescoring.is_changed and old_fingerprint in fingerprints_of([task]).values()
    kept_names = (*_KEPT_METRICS, "ceiling") if has_same_ceiling else _KEPT_METRICS
    record = staged.record_of(source)
    session = Session([], None, _StagingRecorder(rescoring, record))
    scores = []
    for step, old in old_metrics.items():
        session.tasks = [with_answers(task, samples_at(step))]
        result = session.evaluate(step).results[name]
        is_lost = has_no_score(result.metrics, result.presentation)
        if is_lost and (name != source or not has_no_score(old, result.presentation)):
            raise GenexpError(f"it got no score at step {step}")
        kept = {metric: old[metric] for metric in kept_names if metric in old and metric not in result.declared}
        scores.append(NewScores(name, source, step, result.metrics | kept))

    if rescoring.is_changed:
        staged.set_config(name, rescoring.settings, record)
    manifest = record.manifest()
    if name != source and source in (served := manifest.get("served", {})):
        served[name] = {"evaluator": name.removesuffix(SERVED_SUFFIX), "steps": served[source]["steps"]}
        record.update_manifest(served=served)
    of_others = {key: hashes for key, hashes in manifest["fingerprints"].items() if not key.startswith(f"eval.{name}.")}
    record.update_manifest(
        fingerprints=of_others | fingerprints_of([task]),
        scoring_code=manifest.get("scoring_code", {}) | scoring_code.hashes_of([task], run),
    )
    return task, scores


def _stage_objective(staged: RunFolder, tasks: list[Task], select: Any, old_select: Any) -> bool:
    """Check that the selected metric is still there, and note its direction. Return whether the best step may move."""
    objective = objective_of(staged)
    if select == old_select and (objective is None or objective.instance not in {task.name for task in tasks}):
        return False
    key = str(objective.key if objective and select == old_select else select).removeprefix("eval/")
    manifest, config = staged.manifest(), staged.config()
    directions: dict[str, Better] = {}
    for name, metrics in manifest["evaluators"].items():
        if (config.get("eval", {}).get(name) or {}).get("every") != "end" or config.get("mode", "train") != "train":
            directions |= {f"{name}/{metric}": entry["better"] for metric, entry in metrics.items() if entry["better"]}
    if key not in directions:
        raise SettingError("select", f"{unknown('metric', key, directions)} Nothing was changed.")
    staged.update_manifest(select={"metric": f"eval/{key}", "better": directions[key]})
    if select != old_select:
        staged.write_config(config | {"select": select})
    return True


def _print_changes(old_events: list[Event], scores: list[NewScores], declared: Mapping[str, Mapping[str, Any]]) -> None:
    old_values = {(event.step, key): value for event in old_events for key, value in event.items()}
    rows: list[list[Any]] = []
    for score in scores:
        for metric in declared[score.evaluator]:
            before, after = old_values.get((score.step, f"eval/{score.evaluator}/{metric}")), score.metrics.get(metric)
            if after is not None and not _is_same(before, after):
                rows.append([f"{score.evaluator}/{metric}", score.step, before, after])
    console.say(f"Scored {len(scores)} evaluations again. {len(rows) or 'No'} scores are new or changed.")
    if rows:
        rows.sort(key=lambda row: row[0].count("/"))  # The scores of single groups come last.
        console.table(["metric", "step", "before", "after"], rows[:_MOST_CHANGES_SHOWN])


def _is_same(before: float | None, after: float) -> bool:
    if before is None:
        return False
    return math.isclose(before, after, abs_tol=1e-12) or (math.isnan(before) and math.isnan(after))


def _print_best_step(run: RunFolder, old_best_step: int | None) -> None:
    best_step = selection_of(run).best_step
    if best_step is None or run.config().get("mode") in ("eval", "score"):
        return
    if best_step == old_best_step:
        console.say(f"The best step is still {best_step}.")
        return
    moved = "is" if old_best_step is None else f"has moved from {old_best_step} to"
    console.say(f"The best step {moved} {best_step}.")
    if run.config().get("mode", "train") != "train" or best_step == run.manifest().get("exported_step"):
        return
    if "exported_step" in run.manifest():
        console.say(f"{run / 'model'} still holds step {run.manifest()['exported_step']}.")
    if best_step in [checkpoint.step for checkpoint in checkpoints.complete_checkpoints(run.path)]:
        path = console.for_shell(checkpoints.checkpoint_path(run.path, best_step))
        console.say(f"To export step {best_step}: python -m genexp export {path} FOLDER")
    else:
        console.say(f"Step {best_step} has no checkpoint, so a resume selects among the steps that have one.")
