"""What a rank does: read the data, load the model, then train or evaluate, and write the results."""

import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, cast

import torch
import transformers

from genexp.app import parent_model
from genexp.app.kept_replies import claim_replies
from genexp.app.model_setup import blueprint_of, load_backend
from genexp.app.watchdog import Watchdog
from genexp.backends.custom import CustomBackend
from genexp.backends.server import ServerBackend
from genexp.backends.server_settings import ServerSettings
from genexp.codecs.messages import MessageCodec
from genexp.core import ranks
from genexp.core.errors import SettingError, under_key
from genexp.core.user_code import load_with_arguments
from genexp.evaluation.result import logged_metrics
from genexp.evaluation.selection import Selection
from genexp.evaluation.session import Session
from genexp.evaluation.task import Task, fingerprints_of
from genexp.evaluation.task_setup import make_tasks
from genexp.models.blueprint import Blueprint
from genexp.models.export import export_model
from genexp.models.gathering import is_sharded
from genexp.reporting.model_card import write_run_cards
from genexp.runs import lineage, ownership, provenance, recovery, resume, scoring_code
from genexp.runs.config import LOCAL_BACKEND, RunConfig
from genexp.runs.folder import RunFolder
from genexp.runs.records import Fingerprint, Outcome
from genexp.runs.results import selection_of
from genexp.runs.served import has_failed_rows
from genexp.tracking import console
from genexp.tracking.recorder import RunRecorder
from genexp.training import overlap_check

log = logging.getLogger(__name__)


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
        self._recorder = RunRecorder(config, folder, device, watchdog.fail)
        watchdog.before_exit.append(self._recorder.close)
        self._selection = Selection(config.objective, config.early_stopping)

    def run(self) -> None:
        transformers.utils.logging.disable_progress_bar()
        outcome = self._train() if self._config.mode == "train" else self._evaluate_only()
        ranks.barrier()
        if ranks.rank() == 0:
            write_run_cards(self._folder)
            self._recorder.finish(outcome, self._selection)

    def _evaluate_only(self) -> Outcome:
        """Evaluate once. The data is read before the weights, so that a mistake in it is reported early."""
        config = self._config
        if config.server:
            return self._evaluate_served(config.server)
        sharded = False
        session = Session([], None, self._recorder, self._selection)
        if config.mode == "score":
            session.tasks = self._start(make_tasks(config.evaluators, codec=None))
        elif config.backend != LOCAL_BACKEND:
            load_with_arguments(config.backend, "backend", "class")  # so that its file is in the run's provenance
            session.tasks = self._start(make_tasks(config.evaluators, MessageCodec()))
            session.backend = CustomBackend(config.backend)
        else:
            blueprint = blueprint_of(config.model, self._folder)
            tasks = self._with_lineage(make_tasks(config.evaluators, blueprint.codec), blueprint)
            session.tasks = self._start(tasks, blueprint)
            session.backend = local = load_backend(config, blueprint, self._device)
            sharded = is_sharded(local.model)
        session.evaluate(step=0)
        return {"step": 0, "sharded": sharded}

    def _evaluate_served(self, server: ServerSettings) -> Outcome:
        """The server's replies are kept until every row has one, so that a second attempt pays only for the rest."""
        config = self._config
        backend = ServerBackend(server, config.seed, server.cache_id)
        tasks = self._start(make_tasks(config.evaluators, backend.codec))
        if not server.cache_id:
            backend.cache_id = ranks.from_first(
                claim_replies(backend, config, self._folder) if ranks.rank() == 0 else None
            )
        results = Session(tasks, backend, self._recorder, self._selection).evaluate(step=0).results
        if has_failed_rows(config.evaluators, logged_metrics(results)):
            console.say(
                f"To ask for the failed rows again: python -m genexp resume={console.for_shell(self._folder.path)}"
            )
        elif ranks.rank() == 0 and not server.cache_id:
            backend.forget_replies()
        return {"step": 0, "sharded": False}

    def _train(self) -> Outcome:
        from genexp.training.arguments import training_arguments, watch
        from genexp.training.purpose import for_training
        from genexp.training.sequences import labels_in

        with redirect_stdout(sys.stderr):  # importing Trainer prints a line when WANDB_MODE is offline
            from genexp.training.methods import build_trainer, read_training_data
            from genexp.training.run_callback import RunContext
            from genexp.training.user_parts import load_user_parts

        config, folder = self._config, self._folder
        restart = ranks.from_first(recovery.find_restart(folder) if ranks.rank() == 0 else recovery.Restart())
        checkpoint = restart.checkpoint
        arguments = training_arguments(config, folder, self._device, checkpoint)
        user_parts = load_user_parts(config.trainer, arguments.learning_rate)
        if config.data.mix and user_parts.orders_the_rows:
            raise SettingError("trainer._target_", "orders the rows itself, and would ignore the weights of data.mix")
        with under_key("data"):
            labels = ranks.from_first(labels_in(config) if ranks.rank() == 0 else None)
        # Merging a parent's adapter reads all its weights, so it waits until the data has been checked. A classifier
        # can't wait, since it may need another head than the adapter has.
        merges_later = lineage.merges_parents_adapter(config.model) and not (checkpoint or labels)
        blueprint = blueprint_of(config.model, folder, checkpoint, labels, merge_parent=not merges_later)
        tasks = make_tasks(config.evaluators, blueprint.codec)
        data = read_training_data(config, blueprint.codec, arguments)
        if merges_later:
            blueprint = blueprint_of(config.model, folder)
        tasks = self._with_lineage(tasks, blueprint, data.key_files)
        self._start(tasks, blueprint, restart, data.fingerprint)
        watch(arguments, self._selection.objective)
        self._recorder.training_data(data.counts)
        if config.resume:
            console.say(
                f"Resuming from step {checkpoint.step}." if checkpoint else "No checkpoint: starting at step 0."
            )
        blueprint = for_training(blueprint, data, tasks, self._selection.objective, config.method)
        backend = load_backend(config, blueprint, self._device, training=True)
        model = backend.model
        context = RunContext(
            folder=folder,
            blueprint=blueprint,
            session=Session(tasks, backend, self._recorder, self._selection),
            recorder=self._recorder,
            stop_requested=lambda: self._watchdog.stop_requested,
        )
        trainer = build_trainer(config, model, arguments, data, context, checkpoint, user_parts)
        self._watchdog.catch_stop_signals()
        trainer.run()

        # Export the selected weights, and give them to the evaluators that have `every: end`.
        step, best_step = trainer.state.global_step, self._selection.best_step
        if best_step is not None and best_step != step:
            trainer.run_callback.load_best(best_step)
        if best_step == 0:
            log.warning("Training never improved %s, so the export holds the initial weights.", config.select)
        selected_step = step if best_step is None else best_step
        if ranks.rank() == 0:
            folder.update_manifest(exported=True)
        export_model(model, blueprint, folder / "model", merged=folder / "merged")
        if ranks.rank() == 0:
            folder.update_manifest(exported_step=selected_step, exported_model=parent_model.record(model, blueprint))
            write_run_cards(folder)  # They are written again at the end, with the scores that follow.
            if (best_on_record := selection_of(folder).best_step) != best_step:
                message = "Since `rescore`, step %s is the best, but it has no checkpoint. The export holds step %d."
                log.warning(message, best_on_record, selected_step)
        trainer.run_callback.run_final_evaluators(selected_step)
        outcome = {"step": step, "sharded": is_sharded(model), "stopped_early": self._selection.is_out_of_patience}
        return cast(Outcome, outcome | data.counts)

    def _with_lineage(self, tasks: list[Task], blueprint: Blueprint, key_files: Sequence[Path] = ()) -> list[Task]:
        """Record a new run's parent. Return the tasks, knowing which rows this run or an ancestor trains on."""
        folder = self._folder
        if ranks.rank() == 0 and not ownership.holds_work(folder):
            folder.update_manifest(parent=lineage.parent_record(folder, self._config.model.name))
            overlap_check.save_training_keys(folder, key_files, blueprint.codec)
        return overlap_check.knowing_seen_rows(folder, tasks, key_files)

    def _start(
        self,
        tasks: list[Task],
        blueprint: Blueprint | None = None,
        restart: recovery.Restart | None = None,
        training_data: Fingerprint | None = None,
    ) -> list[Task]:
        """Begin the record, and return the tasks. An earlier attempt's files are touched only if every check passes."""
        self._selection.objective = self._config.objective_among({task.name: task.declared for task in tasks})
        if ranks.rank() == 0:
            folder = self._folder
            fingerprints = fingerprints_of(tasks) | ({"data": training_data} if training_data else {})
            code = scoring_code.hashes_of(tasks, folder)
            is_resumed = ownership.holds_work(folder)
            if is_resumed:
                restart = restart or recovery.Restart()
                scoring_code.check_loaded(folder, code, scoring_code.scored_by(folder, restart.step))
                resume.check_same_data(folder.manifest().get("fingerprints", {}), fingerprints, folder)
                recovery.rewind(folder, restart)
            folder.write_config(self._saved_values)
            folder.update_manifest(fingerprints=fingerprints, world_size=ranks.world_size(), scoring_code=code)
            models = [(blueprint.settings.name, blueprint.settings.revision)] if blueprint else []
            sources = [part.spec for part in self._config.data.parts] if training_data else []
            origin = provenance.present_origin(folder, tasks, models, sources)
            provenance.note_origin(folder, origin, "resume" if is_resumed else None)
            self._recorder.start(self._saved_values)
        self._recorder.declare(tasks, self._selection.objective)
        ranks.barrier()
        return tasks
