"""Run folders with several steps, written in this process by the real session and recorder, with no training."""

import torch

from genexp.app import lifecycle
from genexp.backends.local import LocalBackend
from genexp.codecs.kinds import codec_for
from genexp.evaluation.registry import build_evaluators
from genexp.evaluation.selection import Selection
from genexp.evaluation.session import Session
from genexp.evaluation.task import fingerprints_of
from genexp.evaluation.task_setup import make_tasks
from genexp.runs.config import parse_config
from genexp.runs.folder import RunFolder
from genexp.tracking.recorder import RunRecorder
from tests.support.jobs import TINY_JOB
from tests.support.models import tiny_tokenizer


def saved(kind, rows, **settings):
    """The config of an evaluator whose predictions are in its rows."""
    return {"type": kind, "data": {"rows": rows}, "bootstrap": 50, **settings}


def recorded_run(
    folder,
    evaluators_at,
    *,
    models=None,
    logs=None,
    select=None,
    overrides=(),
    sweep=None,
    status="finished",
    **manifest,
):
    """`evaluators_at` has each step's evaluators, `models` its model, and `logs` what the trainer logged there."""
    run, logs = RunFolder(folder), logs or {}
    first = next(iter(evaluators_at.values()))
    values = TINY_JOB | {"mode": "eval" if models else "score", "eval": first, "select": select}
    config = parse_config(values)
    with lifecycle.open_run(lifecycle.Job(values=values, folder=run, overrides=list(overrides), sweep=sweep), config):
        recorder = RunRecorder(config, run, torch.device("cpu"), end_rank=lambda error: None, quiet=True)
        selection = Selection(config.objective)
        tasks = []
        for step in sorted({*evaluators_at, *logs}):
            if step in logs:
                recorder.training_log(step, logs[step])
            if step in evaluators_at:
                backend = LocalBackend(models[step], codec_for(models[step], tiny_tokenizer())) if models else None
                if not (tasks and models):
                    tasks = make_tasks(build_evaluators(evaluators_at[step]), backend.codec if backend else None)
                run.update_manifest(world_size=1, fingerprints=fingerprints_of(tasks))
                recorder.declare(tasks, config.objective)
                Session(tasks, backend, recorder, selection).evaluate(step)
        if status == "finished":
            recorder.finish({"step": step}, selection)
        error = manifest.pop("error", None)
        run.update_manifest(**manifest)
        lifecycle.close_run(run, status, error)
    return run
