"""`evaluate --serve`, on its one rank: export each checkpoint, start a server, score it, and stop the server."""

import hashlib
import json
import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from genexp.app.checkpoint_export import export_if_whole, export_initial_weights
from genexp.app.checkpoint_queue import StepToScore
from genexp.app.checkpoint_scorer import AddedScoresRecorder, CheckpointScorer
from genexp.app.model_setup import blueprint_of
from genexp.app.server_command import api_key_in, without_secrets
from genexp.app.server_process import ServerProcess, server_process
from genexp.app.serving import Serving
from genexp.app.watchdog import Watchdog
from genexp.backends.server import ServerBackend
from genexp.backends.server.connection import trial_fields
from genexp.backends.server_settings import ServerSettings
from genexp.core import secrets
from genexp.core.errors import GenexpError
from genexp.evaluation.result import Result
from genexp.evaluation.session import Session
from genexp.evaluation.task import Task
from genexp.evaluation.task_setup import make_tasks
from genexp.evaluation.unanswered import is_unanswered
from genexp.models.checkpoint import digest_of_info
from genexp.runs.added_scores import AddedScores, fully_scored
from genexp.runs.config import RunConfig
from genexp.tracking import console

log = logging.getLogger(__name__)


class ServedScorer(CheckpointScorer):
    def __init__(
        self,
        config: RunConfig,
        saved_values: dict[str, Any],
        record: AddedScores,
        device: torch.device,
        watchdog: Watchdog,
        serving: Serving,
    ) -> None:
        self._serving, self._record = serving, record
        self._served_recorder = _ServedScoresRecorder(config, saved_values, record, device, watchdog, serving)
        super().__init__(config, saved_values, record, device, watchdog, self._served_recorder)

    def _score(self, to_score: StepToScore) -> None:
        step, checkpoint, names = to_score
        self._recorder.begin_step(checkpoint)
        with server_process(self._record) as server:
            self._served_recorder.server = server
            model = server.folder / f"step-{step}"
            console.say(f"Exporting step {step}.")
            if checkpoint and checkpoint.step == step:
                if not export_if_whole(checkpoint, self._config, model):
                    return
                weights = digest_of_info(checkpoint.info)
            else:
                export_initial_weights(blueprint_of(self._config.model, self._run, checkpoint), self._config, model)
                weights = None
            console.say(f"Starting {self._served_recorder.command}")
            server.start(self._serving["command"], self._serving["environment"], model, self._config.launch.timeout)
            try:
                backend = self._served_recorder.backend = self._connect(server, model, self._cache_id(step, weights))
            except GenexpError as error:
                raise server.error(f"the server doesn't answer: {error}") from None
            if not self._recorder.tasks:
                self._begin(self._tasks_for(backend, server), blueprint_of(self._config.model, self._run, checkpoint))
            Session(self._recorder.tasks, backend, self._recorder).evaluate(step, names)
            if fully_scored(self._run).issuperset((name, step) for name in names if name in self._evaluators):
                backend.forget_replies()  # They are kept only so that an unfinished step needn't ask again.

    def _connect(self, server: ServerProcess, model: Path, cache_id: str) -> ServerBackend:
        api_key = api_key_in(self._serving["command"]) or self._serving["environment"].get("VLLM_API_KEY")
        options = {"api_key": api_key, **self._serving["client"]}

        def backend_for(name: str) -> ServerBackend:
            settings = ServerSettings(base_url=server.base_url, name=name, tokenizer=str(model), **options)
            return ServerBackend(settings, seed=self._config.seed, cache_id=cache_id)

        # A server knows the model by its path, unless the command gives it a name. vLLM then lists the path as `root`.
        backend = backend_for(str(model))
        listed = backend.client.models()
        names = [entry["id"] for entry in listed if entry.get("root") == str(model) or len(listed) == 1]
        return backend_for(names[0]) if names and str(model) not in names else backend

    def _cache_id(self, step: int, weights_digest: str | None) -> str:
        """Name the weights and the command. The URL and the model's name may be the same at every step."""
        identity = [self._run.manifest()["wandb_id"], step, weights_digest, self._served_recorder.command]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()

    def _tasks_for(self, backend: ServerBackend, server: ServerProcess) -> list[Task]:
        """Return the tasks that this server can answer. The run's other evaluators are left out, with a warning."""
        tasks = []
        problems = {}
        for name, evaluator in self._evaluators.items():
            try:
                tasks += make_tasks({name: evaluator}, backend.codec)
            except GenexpError as error:
                server.check_running(wait=1)
                # The message is put in the user's own terms, who named neither this evaluator nor a URL.
                problem = str(error).replace(f"eval.{name}", f"eval.{self._serving['evaluators'][name]}")
                problems[name] = problem.replace(" at model.base_url", "")
        is_fatal = not tasks or any(name in self._serving["added"] for name in problems)
        if is_fatal:
            raise server.error("\n".join(problems.values()))
        for name, problem in problems.items():
            log.warning("This evaluator is left out, and needs an `evaluate` without --serve: %s", problem)
            del self._evaluators[name]  # The queue has this dict too, and then no longer waits for its scores.
        return tasks


class _ServedScoresRecorder(AddedScoresRecorder):
    """It notes which server gave each score, and records nothing from one that has died."""

    def __init__(
        self,
        config: RunConfig,
        saved_values: dict[str, Any],
        record: AddedScores,
        device: torch.device,
        watchdog: Watchdog,
        serving: Serving,
    ) -> None:
        super().__init__(config, saved_values, record, device, watchdog)
        self._serving = serving
        self.server: ServerProcess | None = None
        self.backend: ServerBackend | None = None

    @cached_property
    def command(self) -> str:
        return without_secrets(self._serving["command"])

    def failed(self, error: Exception) -> None:
        try:
            if self.server:
                self.server.check_running(wait=1)
        except GenexpError as death:
            error = death
        super().failed(error)

    def record(self, step: int, results: Mapping[str, Result], selected_step: int | None = None) -> None:
        errors = [sample["error"] for result in results.values() for sample in result.samples if is_unanswered(sample)]
        if self.server:
            self.server.check_running(wait=1 if errors else 0)
            if errors and self.backend and not _still_answers(self.backend):
                raise self.server.error(f"the server stopped answering at step {step}: {errors[0]}")
        super().record(step, results, selected_step)

    def _save_configs(self, step: int, tasks: list[Task]) -> None:
        served = self._record.served()
        setup = {"command": self.command, "request": secrets.redact(self._serving["client"].get("request", {}))}
        for task in tasks:
            entry = served.setdefault(task.name, {"evaluator": self._serving["evaluators"][task.name], "steps": {}})
            if entry["steps"] and setup not in entry["steps"].values():
                log.warning(
                    "eval.%s has scores from another server command or `model.request`, so its curve now mixes "
                    "them. %s has each step's.",
                    task.name,
                    self._record / self._record.manifest_name,
                )
            entry["steps"][str(step)] = setup
        # This goes first, so that a config is never on record without its mark.
        self._record.update_manifest(served=served)
        super()._save_configs(step, tasks)


def _still_answers(backend: ServerBackend) -> bool:
    """A trial tells a server that hangs or has lost its engine from one that failed on some rows."""
    connection = backend.connection
    return any(connection.accepts(route, connection.body(route, trial_fields(route))) for route in connection.trials)
