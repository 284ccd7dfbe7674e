"""The parent process's part of the `evaluate` command: checking the request, and opening and closing its record."""

from pathlib import Path
from typing import Any, NamedTuple

from genexp.app.server_command import parse_command
from genexp.app.serving import Serving, for_server, without_client_settings
from genexp.core import secrets
from genexp.core.errors import GenexpError, SettingError
from genexp.evaluation.base import Evaluator
from genexp.reporting.report import write_run_report
from genexp.runs import checkpoints, failures, resume, scoring_code
from genexp.runs.added_scores import AddedScores
from genexp.runs.config import RunConfig, parse_config
from genexp.runs.folder import RunFolder
from genexp.runs.manifest import new_wandb_id
from genexp.tracking import console

_EVALUATION_OVERRIDES: dict[str, Any] = {"mode": "eval", "select": None, "early_stopping": {}, "resume": None}


class Request(NamedTuple):
    """The options of the `evaluate` command."""

    steps: list[str]
    """Each a number, `all`, `best` or `last`."""
    watch: bool
    serve: list[str] | None = None
    """The arguments of the command that starts a server."""


def parse_request(steps: str, watch: bool, serve: str | None = None) -> Request:
    names = [name.strip() for name in steps.split(",")]
    if not all(name.isdecimal() or name in ("all", "best", "last") for name in names):
        raise SettingError("--steps", f"expected all, best, last or steps such as 100,200, got {steps!r}")
    return Request(names, watch, None if serve is None else parse_command(serve))


def base_config(run: RunFolder) -> dict[str, Any]:
    """Return the run's saved config, with the evaluators that earlier `evaluate` commands added."""
    values = resume.saved_config(run)
    return values | {"eval": values.get("eval", {}) | AddedScores.of(run).configs()}


def config_to_evaluate(run: RunFolder, request: Request) -> dict[str, Any]:
    """Return the config that the command's overrides apply to.

    An evaluator that was added with `--serve` may be far too slow without it. So it is there only with `--serve`, and
    under the name that the user gave it.
    """
    values, served = base_config(run), AddedScores.of(run).served()
    evaluators = {name: settings for name, settings in values["eval"].items() if name not in served}
    for name, origin in served.items():
        if request.serve and name in values["eval"] and not evaluators.get(origin["evaluator"]):
            evaluators[origin["evaluator"]] = values["eval"][name]
    return values | {"eval": evaluators}


def as_evaluation(run: RunFolder, values: dict[str, Any], request: Request) -> tuple[dict[str, Any], Serving | None]:
    """Return the config values that the ranks evaluate with, and under `--serve` what else they need.

    A run's scores must stay comparable, so this refuses any change that a resume would refuse, apart from adding or
    leaving out evaluators.
    """
    base = resume.with_moved_parent(run, base_config(run), values.get("model", {}).get("name", ""))
    was_trained = base.get("mode", "train") == "train"
    has_or_awaits_checkpoints = was_trained and (request.watch or checkpoints.complete_checkpoints(run.path))
    if not has_or_awaits_checkpoints:
        raise GenexpError(f"{run.path} has no checkpoint. A run saves them with trainer.save_steps.")
    if "best" in request.steps and not run.manifest()["select"]:
        raise SettingError("--steps", "the run has no best step, since it had no `select`")

    values, serving = values | _EVALUATION_OVERRIDES, None
    record = AddedScores.of(run)
    if request.serve:
        values, client = without_client_settings(values, base)
        _check_no_score_changes(base, values)
        names = evaluators_to_run(run, parse_config(values))
        if names:
            values, serving = for_server(values, names, record, request.serve, client)
    else:
        for name in record.served():
            if values["eval"].get(name):
                raise SettingError(f"eval.{name}", "holds a server's scores. Add --serve, or choose another name")
    _check_no_score_changes(base, values)
    evaluators = evaluators_to_run(run, parse_config(values))
    if not evaluators:
        raise SettingError("eval", "every evaluator has `every: end`, which keeps it for the selected weights")
    scoring_code.check_files(run, evaluators)
    return values, serving


def _check_no_score_changes(base: dict[str, Any], values: dict[str, Any]) -> None:
    config = parse_config(values)
    # The config to compare with is the run's, but with today's set of evaluators, each as the run had it if it did.
    # So only a change to an existing evaluator shows as a difference. One that is null has been turned off.
    as_the_run_had_them = {name: base["eval"][name] for name in config.evaluators if base["eval"].get(name)}
    config_before = parse_config(base | _EVALUATION_OVERRIDES | {"eval": values["eval"] | as_the_run_had_them})
    if changes := resume.changes(config_before, config):
        key, change = next(iter(changes.items()))
        advice = "Add an evaluator under another name." if key.startswith("eval.") else "It has to stay the run's."
        raise GenexpError(f"evaluate can't change {change}. {advice}")


def evaluators_to_run(run: RunFolder, config: RunConfig) -> dict[str, Evaluator]:
    """Return the config's evaluators, except the run's own with `every: end`, which the run scores itself."""
    in_run = run.config().get("eval", {})
    return {
        name: evaluator
        for name, evaluator in config.evaluators.items()
        if not (evaluator.every == "end" and in_run.get(name))
    }


def begin(record: AddedScores) -> None:
    run = record.run
    if not record.exists():
        manifest = run.manifest()
        record.write_manifest(name=f"{manifest['name']} (evaluate)", sweep=manifest["sweep"], wandb_id=new_wandb_id())
    failures.forget(record)


def added_evaluators(record: AddedScores, values: dict[str, Any]) -> dict[str, Any]:
    """Return the configs of the evaluators that the run lacks, fit to save: absolute paths and no secrets."""
    in_run = record.run.config().get("eval", {})
    added = {name: settings for name, settings in values["eval"].items() if settings and not in_run.get(name)}
    return dict(secrets.redact(resume.relocated({"eval": added}, Path.cwd()))["eval"])


def finish(record: AddedScores) -> None:
    console.say(f"Report: {write_run_report(record.run)}")
