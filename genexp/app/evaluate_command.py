"""`evaluate`, in the process that starts the ranks: what may be asked, and the record's lock."""

from pathlib import Path
from typing import Any, NamedTuple

from genexp.core import secrets
from genexp.core.errors import GenexpError, SettingError
from genexp.evaluation.base import Evaluator
from genexp.reporting.report import write_run_report
from genexp.runs import checkpoints, failures, resume
from genexp.runs.added_scores import AddedScores
from genexp.runs.config import RunConfig, parse_config
from genexp.runs.folder import RunFolder
from genexp.runs.manifest import new_wandb_id
from genexp.tracking import console

_AS_EVALUATION: dict[str, Any] = {"mode": "eval", "select": None, "early_stopping": {}, "resume": None}


class Request(NamedTuple):
    steps: list[str]
    """Each a number, `all`, `best` or `last`."""
    watch: bool


def parse_request(steps: str, watch: bool) -> Request:
    names = [each.strip() for each in steps.split(",")]
    if not all(each.isdecimal() or each in ("all", "best", "last") for each in names):
        raise SettingError("--steps", f"expected all, best, last or steps such as 100,200, got {steps!r}")
    return Request(names, watch)


def base_config(run: RunFolder) -> dict[str, Any]:
    """The run's, with the evaluators that were added since."""
    values = resume.saved_config(run)
    return values | {"eval": values.get("eval", {}) | AddedScores.of(run).configs()}


def as_evaluation(run: RunFolder, values: dict[str, Any], request: Request) -> dict[str, Any]:
    """Scores in one record must be comparable, so only evaluators and the machinery may differ from the run."""
    base = base_config(run)
    if base.get("mode", "train") != "train" or not (request.watch or checkpoints.complete_checkpoints(run.path)):
        raise GenexpError(f"{run.path} has no checkpoint. A run saves them with trainer.save_steps.")
    if "best" in request.steps and not run.manifest()["select"]:
        raise SettingError("--steps", "the run has no best step, since it had no `select`")
    values = values | _AS_EVALUATION
    config = parse_config(values)
    kept = {name: each for name, each in base["eval"].items() if name in config.evaluators and each}
    for key, change in resume.changes(
        parse_config(base | _AS_EVALUATION | {"eval": values["eval"] | kept}), config
    ).items():
        advice = "Add an evaluator under another name." if key.startswith("eval.") else "It has to stay the run's."
        raise GenexpError(f"evaluate can't change {change}. {advice}")
    if not evaluators_to_run(run, config):
        raise SettingError("eval", "every evaluator has `every: end`, which keeps it for the selected weights")
    return values


def evaluators_to_run(run: RunFolder, config: RunConfig) -> dict[str, Evaluator]:
    """The run itself scores those of its own that have `every: end`."""
    own = run.config().get("eval", {})
    return {name: each for name, each in config.evaluators.items() if each.every != "end" or not own.get(name)}


def begin(record: AddedScores) -> None:
    run = record.run
    if not record.exists():
        manifest = run.manifest()
        record.write_manifest(name=f"{manifest['name']} (evaluate)", sweep=manifest["sweep"], wandb_id=new_wandb_id())
    failures.forget(record)


def added_evaluators(record: AddedScores, values: dict[str, Any]) -> dict[str, Any]:
    own = record.run.config().get("eval", {})
    added = {name: each for name, each in values["eval"].items() if each and not own.get(name)}
    return dict(secrets.redact(resume.relocated({"eval": added}, Path.cwd()))["eval"])


def finish(record: AddedScores) -> None:
    console.say(f"Report: {write_run_report(record.run)}")
