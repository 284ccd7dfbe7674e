"""What a rank does: read the data, load the model, then train or evaluate, and write the results."""

import logging
import math
import platform
import sys
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import transformers

from genexp.app.model_setup import blueprint_of, load_backend
from genexp.app.watchdog import Watchdog
from genexp.core import files, ranks
from genexp.core.errors import SettingError, under_key
from genexp.core.version import __version__
from genexp.data.overlap import seen_in
from genexp.evaluation.engine import logged_metrics, run_task
from genexp.evaluation.task import Task, make_tasks
from genexp.models.blueprint import Blueprint
from genexp.models.export import export_model
from genexp.models.gathering import is_sharded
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
        blueprint = blueprint_of(config.model, self._folder) if config.mode == "eval" else None
        tasks = self._tasks(blueprint)
        self._start(recovery.Restart(), tasks)
        backend = load_backend(config, blueprint, self._device) if blueprint else None
        with torch.autocast(self._device.type, self._half, enabled=self._half is not None):
            results = {task.name: run_task(task, backend, self._recorder) for task in tasks}
        self._selection.update(0, logged_metrics(results))
        self._recorder.evaluation(0, results)
        return {"step": 0, "sharded": backend is not None and is_sharded(backend.model)}

    def _train(self) -> dict[str, Any]:
        from genexp.training.arguments import training_arguments, watch
        from genexp.training.dataset import prepare_dataset
        from genexp.training.purpose import for_training
        from genexp.training.sequences import labels_in

        with redirect_stdout(sys.stderr):  # importing Trainer prints a line when WANDB_MODE is offline
            from genexp.training.conductor import RunContext
            from genexp.training.trainer import trainer_class
            from genexp.training.user_parts import load_user_parts

        config, folder = self._config, self._folder
        restart = ranks.from_first(recovery.find_restart(folder) if ranks.rank() == 0 else recovery.Restart())
        checkpoint = restart.checkpoint
        arguments = training_arguments(config, folder, self._device, checkpoint)
        user = load_user_parts(config.trainer, arguments.learning_rate)
        if config.data.mix and user.orders_the_rows:
            raise SettingError("trainer._target_", "orders the rows itself, and would ignore the weights of data.mix")
        with under_key("data"):
            labels = ranks.from_first(labels_in(config) if ranks.rank() == 0 else None)
        blueprint = blueprint_of(config.model, folder, checkpoint, labels)
        tasks = self._tasks(blueprint)
        data = prepare_dataset(config.data, blueprint.codec)
        tasks = [task.having_seen(ranks.from_first(_seen(task, data.key_files))) for task in tasks]
        self._fingerprints["data"] = data.fingerprint
        self._start(restart, tasks)
        watch(arguments, self._selection.objective)
        self._recorder.training_data(data.counts)
        if config.resume:
            console.say(
                f"Resuming from step {checkpoint.step}." if checkpoint else "No checkpoint: starting at step 0."
            )
        blueprint = for_training(blueprint, data, tasks, self._selection.objective)
        backend = load_backend(config, blueprint, self._device, training=True)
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
        trainer = trainer_class(user)(model, arguments, data, context, checkpoint, user)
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

    def _tasks(self, blueprint: Blueprint | None) -> list[Task]:
        tasks = make_tasks(self._config.evaluators, blueprint.codec if blueprint else None)
        self._fingerprints |= {f"eval.{task.name}.data": task.fingerprint for task in tasks}
        return tasks

    def _start(self, restart: recovery.Restart, tasks: list[Task]) -> None:
        """Nothing that an earlier attempt wrote is touched until every check has passed."""
        self._selection.objective = self._config.objective_among({task.name: task.declared for task in tasks})
        if ranks.rank() == 0:
            folder = self._folder
            if ownership.holds_work(folder):
                resume.check_same_data(folder.manifest().get("fingerprints", {}), self._fingerprints, folder)
                recovery.rewind(folder, restart)
            folder.write_config(self._saved_values)
            folder.update_manifest(fingerprints=self._fingerprints, world_size=ranks.world_size())
            self._recorder.start(self._saved_values)
        self._recorder.declare(tasks, self._selection.objective)
        ranks.barrier()

    def _finish(self, outcome: dict[str, Any]) -> None:
        folder, selection, objective = self._folder, self._selection, self._selection.objective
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


def _seen(task: Task, key_files: list[Path]) -> frozenset[int]:
    return seen_in(key_files, task.examples) if ranks.rank() == 0 else frozenset()
