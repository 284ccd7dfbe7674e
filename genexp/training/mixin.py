"""A mixin that runs genexp's evaluators in any Hugging Face Trainer, for scripts that don't use Hydra."""

import functools
import os
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import transformers
from accelerate.utils import fsdp2_prepare_model

from genexp.backends.local import LocalBackend
from genexp.codecs.kinds import codec_for
from genexp.core.errors import GenexpError, SettingError, unknown
from genexp.core.requests import EvalWeights
from genexp.core.settings import convert
from genexp.core.wrappers import replaced
from genexp.evaluation.api import Evaluators
from genexp.evaluation.registry import build_evaluators
from genexp.evaluation.result import Result, logged_metrics
from genexp.evaluation.session import Session
from genexp.evaluation.task_setup import make_tasks
from genexp.training.cpu_fsdp import RequireSharding, enable_fsdp_on_cpu
from genexp.training.rollouts import ShardedRollouts
from genexp.training.schedule import Schedule
from genexp.training.script_run import ScriptRun


class EvaluatorsMixin(ShardedRollouts):
    """Put this before a Trainer class: `class MyTrainer(EvaluatorsMixin, Seq2SeqTrainer)`.

    Metrics are logged in Trainer's style, as `eval_<instance>/<metric>`, which wandb and TensorBoard show as
    `eval/<instance>/<metric>`. `metric_for_best_model="<instance>/<metric>"` takes its direction from the evaluator.
    """

    control: transformers.TrainerControl

    def __init__(
        self,
        *args: Any,
        evaluators: Evaluators,
        eval_weights: EvalWeights = "auto",
        reproducible: bool = False,
        run_folder: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if evaluators and self.processing_class is None:
            raise GenexpError("evaluators need the tokenizer. Pass it as `processing_class`.")
        if evaluators and self.is_deepspeed_enabled:
            raise GenexpError("evaluators don't run under DeepSpeed. Use FSDP2 or DDP.")
        weights = convert(eval_weights, EvalWeights, "eval_weights")
        self._rollout_weights = weights
        codec = codec_for(self.model, self.processing_class) if evaluators else None
        self._tasks = make_tasks(build_evaluators(evaluators), codec)
        self._backend = (
            LocalBackend(self.model, codec, weights, self.args.seed, reproducible=reproducible) if codec else None
        )
        self._schedule = Schedule(self._tasks)
        self._pending_metrics: dict[str, float] = {}
        """Evaluators' metrics that wait to be added to those of Trainer's own evaluation loop."""
        self.add_callback(RequireSharding())
        self.add_callback(self._schedule)
        self._take_direction_from_evaluator()
        self._session = Session(self._tasks, self._backend)
        self._script_run = ScriptRun(Path(run_folder), self, self._session, codec, evaluators) if run_folder else None
        if self._script_run:
            self.add_callback(self._script_run)

    def _validate_args(self) -> None:
        """Trainer insists on an evaluation dataset, and evaluators bring their own."""
        with replaced(self, eval_dataset=() if self.eval_dataset is None else self.eval_dataset):
            super()._validate_args()

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        enable_fsdp_on_cpu(self)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        resuming = bool(args[0] if args else kwargs.get("resume_from_checkpoint"))
        with self._run_folder_opened(resuming):
            output = super().train(*args, **kwargs)
            if results := self._run_evaluators(self._schedule.at_the_end()):  # on the weights that training left
                self.log(logged_metrics(results, prefix="eval_"))
        return output

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        """During training, run the evaluators that are due; otherwise all. An `eval_dataset` is evaluated as usual."""
        trainers_evaluation = functools.partial(super().evaluate, eval_dataset, *args, **kwargs)
        if eval_dataset is not None:
            return trainers_evaluation()
        names = self._schedule.take_due() if self.is_in_train else None
        prefix = kwargs.get("metric_key_prefix", "eval")
        metrics = logged_metrics(self._run_evaluators(names), prefix=f"{prefix}_")
        if self.eval_dataset is not None and (self._schedule.trainer_asked or not self.is_in_train):
            self._pending_metrics = metrics
            return trainers_evaluation()
        self.control.should_evaluate = False
        if metrics:
            with replaced(self.model, training=False):  # TRL would mix its training figures into this log.
                self.log(metrics)
            self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Callbacks such as early stopping get Trainer's metrics and the evaluators' in one event."""
        output = super().evaluation_loop(*args, **kwargs)
        output.metrics.update(self._pending_metrics)
        self._pending_metrics = {}
        return output

    def _determine_best_metric(self, metrics: Mapping[str, float], trial: Any) -> bool:
        watched = f"eval_{(self.args.metric_for_best_model or '').removeprefix('eval_')}"
        is_evaluator_metric = "/" in watched
        if watched not in metrics and (is_evaluator_metric or not self._schedule.trainer_asked):
            return False  # The watched metric wasn't due at this step, and Trainer would raise for its absence.
        return bool(super()._determine_best_metric(metrics, trial))

    def _run_evaluators(self, names: Collection[str] | None) -> dict[str, Result]:
        """Run the named evaluators, or all."""
        if self.is_fsdp_enabled and self.accelerator.is_fsdp2:
            # Trainer shards the model only in train(). A second call does nothing.
            fsdp2_prepare_model(self.accelerator, self.model)
        if self._backend:
            self._backend.model = self.model  # Trainer may have replaced it
        with self._run_folder_opened(), self.accelerator.autocast():
            return self._session.evaluate(self.state.global_step, names).results

    def _run_folder_opened(self, resuming: bool = False) -> AbstractContextManager[None]:
        return self._script_run.opened(resuming) if self._script_run else nullcontext()

    def _take_direction_from_evaluator(self) -> None:
        """Set `greater_is_better` if `metric_for_best_model` names an evaluator's metric."""
        watched = (self.args.metric_for_best_model or "").removeprefix("eval_")
        if "/" not in watched or not self._tasks:
            return
        directions = {}
        for task in self._tasks:
            for name, metric in task.declared.items():
                if metric.better and task.evaluator.every != "end":
                    directions[f"{task.name}/{name}"] = metric.better
        if watched not in directions:
            raise SettingError("metric_for_best_model", unknown("metric", watched, directions))
        self.args.greater_is_better = directions[watched] == "higher"


class Trainer(EvaluatorsMixin, transformers.Trainer):
    """`transformers.Trainer`, taking `evaluators`."""
