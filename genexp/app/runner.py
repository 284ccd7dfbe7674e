"""What a rank does: read the data, load the model, then train or evaluate, and write the results."""

import logging
import math
import platform
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch
import transformers

from genexp.app.watchdog import Watchdog
from genexp.backends.local import LocalBackend
from genexp.core import files, ranks
from genexp.core.errors import under_key
from genexp.core.version import __version__
from genexp.evaluation.engine import logged_metrics, run_task
from genexp.evaluation.task import Task, make_tasks
from genexp.models.blueprint import Blueprint, open_model
from genexp.models.building import load_model
from genexp.models.checkpoint import Checkpoint
from genexp.models.export import export_model
from genexp.models.gathering import is_sharded
from genexp.models.options import ModelSettings
from genexp.runs import ownership, recovery, resume
from genexp.runs.config import RunConfig
from genexp.runs.folder import RunFolder
from genexp.runs.selection import Selection
from genexp.tracking import console
from genexp.tracking.recorder import Recorder
from genexp.training import precision

log = logging.getLogger(__name__)

_LIBRARIES = ("torch", "transformers", "accelerate")


class Runner:
    def __init__(
        self,
        config: RunConfig,
        saved_values: dict[str, Any],
        folder: RunFolder,
        device: torch.device,
        watchdog: Watchdog,
    ) -> None:
        self._config, self._saved_values, self._folder = config, saved_values, folder
        self._device, self._watchdog = device, watchdog
        self._recorder = Recorder(config, folder, device, watchdog.fail)
        watchdog.before_exit.append(self._recorder.abort)
        self._half = precision.half_precision(config, device)
        self._selection = Selection(config.objective, config.early_stopping)
        self._fingerprints: dict[str, Any] = {}

    def run(self) -> None:
        transformers.utils.logging.disable_progress_bar()
        results = self._train() if self._config.mode == "train" else self._evaluate_only()
        ranks.barrier()
        if ranks.rank() == 0:
            self._finish(results)

    def _evaluate_only(self) -> dict[str, Any]:
        config = self._config
        blueprint = self._dated(open_model(config.model)) if config.mode == "eval" else None
        tasks = self._tasks(blueprint)
        self._start(recovery.Restart())
        backend = self._load(blueprint) if blueprint else None
        with torch.autocast(self._device.type, self._half, enabled=self._half is not None):
            results = {task.name: run_task(task, backend, self._recorder) for task in tasks}
        self._selection.update(0, logged_metrics(results))
        self._recorder.evaluation(0, results)
        return {"step": 0, "sharded": backend is not None and is_sharded(backend.model)}

    def _train(self) -> dict[str, Any]:
        from genexp.training.arguments import training_arguments
        from genexp.training.dataset import prepare_dataset
        from genexp.training.sequences import labels_in

        with redirect_stdout(sys.stderr):  # importing Trainer prints a line when WANDB_MODE is offline
            from genexp.training.conductor import RunContext
            from genexp.training.trainer import RunTrainer

        config, folder = self._config, self._folder
        restart = ranks.from_first(recovery.find_restart(folder) if ranks.rank() == 0 else recovery.Restart())
        checkpoint = restart.checkpoint
        arguments = training_arguments(config, folder, self._device, checkpoint)
        with under_key("data"):
            labels = ranks.from_first(labels_in(config) if ranks.rank() == 0 else None)
        blueprint = self._dated(open_model(_as_resumed(config.model, checkpoint), labels))
        if checkpoint and "added_tokens" not in checkpoint.info["model"]:  # genexp 0.1 never grew the embeddings
            blueprint = replace(blueprint, settings=replace(blueprint.settings, added_tokens=()))
        tasks = self._tasks(blueprint)
        with under_key("data"):
            data = prepare_dataset(config.data, blueprint.codec)
        self._fingerprints["data"] = data.fingerprint
        self._start(restart)
        self._recorder.training_data(data.counts)
        if config.resume:
            console.say(
                f"Resuming from step {checkpoint.step}." if checkpoint else "No checkpoint: starting at step 0."
            )
        backend = self._load(blueprint, training=True)
        model = backend.model
        context = RunContext(
            folder=folder,
            blueprint=blueprint,
            tasks=tasks,
            backend=backend,
            selection=self._selection,
            recorder=self._recorder,
            stop_requested=lambda: self._watchdog.stop_requested,
        )
        trainer = RunTrainer(model, arguments, data.rows, context, checkpoint)
        self._watchdog.catch_stop_signals()
        trainer.run()

        step, best_step = trainer.state.global_step, self._selection.best_step
        if best_step is not None and best_step != step:
            trainer.conductor.load_best(best_step)
        if best_step == 0:
            log.warning("Training never improved %s, so the export holds the initial weights.", config.select)
        if ranks.rank() == 0:
            folder.update_manifest(exported=True)
        export_model(model, blueprint, folder / "model", merged=folder / "merged")
        if final := trainer.conductor.run_final_evaluators():
            self._recorder.evaluation(step, final, selected_step=step if best_step is None else best_step)
        return {"step": step, "sharded": is_sharded(model), "stopped_early": self._selection.exhausted, **data.counts}

    def _dated(self, blueprint: Blueprint) -> Blueprint:
        date = blueprint.settings.chat_date or self._folder.manifest().get("date")
        return replace(blueprint, settings=replace(blueprint.settings, chat_date=date))

    def _tasks(self, blueprint: Blueprint | None) -> list[Task]:
        tasks = make_tasks(self._config.evaluators, blueprint.codec if blueprint else None)
        self._fingerprints |= {f"eval.{task.name}.data": task.fingerprint for task in tasks}
        return tasks

    def _start(self, restart: recovery.Restart) -> None:
        """Nothing that an earlier attempt wrote is touched until every check has passed."""
        if ranks.rank() == 0:
            folder = self._folder
            if ownership.holds_work(folder):
                resume.check_same_data(folder.manifest().get("fingerprints", {}), self._fingerprints, folder)
                recovery.rewind(folder, restart)
            folder.write_config(self._saved_values)
            folder.update_manifest(fingerprints=self._fingerprints, world_size=ranks.world_size())
            self._recorder.start(self._saved_values)
        ranks.barrier()

    def _load(self, blueprint: Blueprint, training: bool = False) -> LocalBackend:
        config = self._config
        how = config.fsdp.strategy if config.fsdp.enabled else "unsharded"
        console.say(f"Loading {config.model.name} on {ranks.world_size()} x {self._device.type}, {how}.")
        precision.advise(config, self._device)
        transformers.set_seed(config.seed)  # new heads and adapters start equal on every rank
        model = load_model(blueprint, self._device, config.fsdp, self._half, training=training)
        return LocalBackend(
            model, blueprint.codec, config.fsdp.eval_weights, config.seed, self._half, config.reproducible
        )

    def _finish(self, outcome: dict[str, Any]) -> None:
        folder, selection, objective = self._folder, self._selection, self._config.objective
        best = None
        if objective:
            step = outcome["step"] if selection.best_step is None else selection.best_step
            value = math.nan if selection.best_value is None else selection.best_value
            best = {"metric": objective.key, "value": value, "step": step, "metrics": folder.latest_metrics(step)}
        results = {
            "format_version": files.FORMAT_VERSION,
            **outcome,
            "world_size": ranks.world_size(),
            "metrics": folder.latest_metrics(),
            "best": best,
            "versions": {"genexp": __version__, "python": platform.python_version()}
            | {name: version(name) for name in _LIBRARIES},
            "fingerprints": self._fingerprints,
        }
        files.write_json(folder / "results.json", results)
        self._recorder.finish(results)


def _as_resumed(settings: ModelSettings, checkpoint: Checkpoint | None) -> ModelSettings:
    """A head's rows stay in the order in which they were saved."""
    saved = checkpoint.info["model"]["labels"] if checkpoint else None
    return replace(settings, labels=saved) if saved else settings
