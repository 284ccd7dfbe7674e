"""The typed schema of a run's config. docs/configuration.md describes every key."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from genexp.backends.server_settings import ServerSettings
from genexp.core.errors import SettingError, unknown
from genexp.core.settings import MayChange, Settings, build
from genexp.data.spec import NOT_IN_A_PAIR, DataSpec
from genexp.evaluation.base import Evaluator, presentation_of
from genexp.evaluation.capabilities import MetricsKnownLate, has
from genexp.evaluation.metric import Metric
from genexp.evaluation.registry import build_evaluators
from genexp.evaluation.selection import EarlyStopping, Objective
from genexp.models.options import FsdpSettings, ModelSettings
from genexp.rewards.settings import Reward, build_rewards
from genexp.runs.method_fields import Method, method_of
from genexp.runs.served import SERVER_KEYS, server_of
from genexp.runs.trainer_fields import check_trainer

LOCAL_BACKEND = "local"


@dataclass(frozen=True, kw_only=True)
class LaunchSettings(Settings):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    nproc: int | Literal["auto"] = "auto"
    threads: int | None = None
    timeout: float = 1800

    def check(self) -> None:
        self.require_at_least(1, "nproc", "threads", "timeout")


@dataclass(frozen=True, kw_only=True)
class WandbSettings(Settings):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: str = "genexp"
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    tags: tuple[str, ...] = ()
    samples: int = 16

    def check(self) -> None:
        self.require_at_least(0, "samples")


@dataclass(frozen=True, kw_only=True)
class PlanSettings(Settings):
    """The machine that `mode=plan` sizes the job for."""

    gpus: int | None = None
    """By default `launch.nproc`, or 1 if that is `auto`."""
    memory_gb: float = 80
    output: str | None = None

    def check(self) -> None:
        self.require_at_least(1, "gpus")
        if not 0 < self.memory_gb < float("inf"):
            raise SettingError("memory_gb", f"must be a number above 0, not {self.memory_gb}")


@dataclass(frozen=True, kw_only=True)
class PruneSettings(Settings):
    after: int | None = None
    """In a sweep, the step from which a job that is clearly behind stops."""

    def check(self) -> None:
        self.require_at_least(0, "after")


@dataclass(frozen=True, kw_only=True)
class RunConfig(Settings):
    mode: Literal["train", "eval", "score", "preview", "plan"] = "train"
    seed: int = 42
    precision: Literal["fp32", "bf16", "fp16", "auto"] | None = None
    reproducible: bool = False
    resume: MayChange[str | None] = None
    overwrite: MayChange[bool] = False
    select: str | None = None
    early_stopping: MayChange[EarlyStopping] = field(default_factory=EarlyStopping)
    prune: MayChange[PruneSettings] = field(default_factory=PruneSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    backend: str | dict[str, Any] = LOCAL_BACKEND
    fsdp: MayChange[FsdpSettings] = field(default_factory=FsdpSettings)
    launch: MayChange[LaunchSettings] = field(default_factory=LaunchSettings)
    plan: MayChange[PlanSettings] = field(default_factory=PlanSettings)
    trainer: dict[str, Any] = field(default_factory=dict)
    data: DataSpec = field(default_factory=DataSpec)
    vars: MayChange[dict[str, Any]] = field(default_factory=dict)
    eval: dict[str, Any] = field(default_factory=dict)
    wandb: MayChange[WandbSettings] = field(default_factory=WandbSettings)

    def check(self) -> None:
        self.require_at_least(0, "seed")
        check_trainer(self.trainer)
        if self.server:
            self._check_served()
        self._check_precision()
        self._check_pairs()
        self.rewards  # noqa: B018  (building them checks them)
        self._check_method()
        if not self.evaluators and self.mode in ("eval", "score"):
            raise SettingError("eval", f"mode={self.mode} needs at least one evaluator")
        if self.backend != LOCAL_BACKEND and (self.mode != "eval" or self.fsdp.enabled):
            raise SettingError("backend", "a back end of your own is for mode=eval, with fsdp=none")
        if self.mode == "train" and not self.has_training_data:
            raise SettingError("data.path", "training needs data. Set it, or start from +experiment=smoke")
        if self.objective is None and self.early_stopping.patience:
            raise SettingError("early_stopping.patience", "needs `select`, the metric to watch")
        if self.data.mix and self.trainer.get("train_sampling_strategy") not in (None, "random", "sequential"):
            raise SettingError("trainer.train_sampling_strategy", "would ignore the weights of data.mix")
        if self.resume and self.overwrite:
            raise SettingError("overwrite", "choose either resume or overwrite")
        if self.fsdp.enabled and self.trainer.get("torch_compile"):
            raise SettingError("trainer.torch_compile", "is not supported together with FSDP")

    def _check_pairs(self) -> None:
        method = self.method
        for part in self.data.parts:
            if part.spec.chosen and method != "dpo":
                raise SettingError(
                    f"{part.key}.chosen",
                    f"is for trainer.method=dpo, and {method} would ignore it. Or give the better answer as `target`",
                )
            if method == "dpo" and (unread := [name for name in NOT_IN_A_PAIR if getattr(part.spec, name)]):
                raise SettingError(
                    f"{part.key}.{unread[0]}", "trainer.method=dpo trains on `chosen` and `rejected`. Set this to null"
                )

    def _check_served(self) -> None:
        if self.mode != "eval":
            raise SettingError("mode", f"is {self.mode}, and a model at model.base_url can only have mode=eval")
        about_local_weights = {
            "backend": self.backend != LOCAL_BACKEND,
            "fsdp": self.fsdp != FsdpSettings(),
            "precision": self.precision,
            "reproducible": self.reproducible,
            "trainer.bf16": self.trainer.get("bf16"),
            "trainer.fp16": self.trainer.get("fp16"),
        }
        for key, is_set in about_local_weights.items():
            if is_set:
                advice = "Set fsdp=none" if key == "fsdp" else "Leave it out"
                raise SettingError(key, f"has no effect on the server at model.base_url. {advice}")

    @functools.cached_property
    def server(self) -> ServerSettings | None:
        """None unless the model is behind a server."""
        return server_of(self.model)

    def _check_precision(self) -> None:
        """Trainer's own bf16 and fp16 flags may be set too, but only to what `precision` implies."""
        implied_flags = {"bf16": self.precision in ("bf16", "auto"), "fp16": self.precision == "fp16"}
        for name, implied in implied_flags.items():
            if self.precision and self.trainer.get(name) not in (None, implied):
                raise SettingError(
                    "precision", f"is {self.precision}, and trainer.{name} is {self.trainer[name]}. Unset one."
                )
        if self.precision == "fp32" and self.model.dtype != "float32":
            raise SettingError("precision", f"fp32 needs float32 weights, and model.dtype is {self.model.dtype}")

    def _check_method(self) -> None:
        """Refuse what DPO and GRPO can't do."""
        if self.method == "sft":
            return
        name = f"trainer.method={self.method}"
        if self.mode == "plan":
            raise SettingError("mode", f"plan can't size {name}, whose step is TRL's. It sizes sft only.")
        if self.model.kind in ("seq2seq", "classifier"):
            raise SettingError("model.kind", f"{name} trains a decoder-only model, and not a {self.model.kind}")
        lora = self.model.adapter
        if lora and "lm_head" in lora.target_modules:
            raise SettingError("model.lora.target_modules", f"{name} can't train an adapter on lm_head")
        if lora and self.trainer.get("sync_ref_model"):
            raise SettingError("trainer.sync_ref_model", "TRL doesn't support it together with model.lora")
        for field_name in ("use_transformers_continuous_batching", "use_transformers_paged"):
            if self.fsdp.enabled and self.trainer.get(field_name):
                raise SettingError(f"trainer.{field_name}", "is not supported together with FSDP")

    @functools.cached_property
    def method(self) -> Method:
        return method_of(self.trainer)

    @property
    def has_training_data(self) -> bool:
        return self.data.path is not None or self.data.rows is not None or bool(self.data.mix)

    @functools.cached_property
    def evaluators(self) -> dict[str, Evaluator]:
        return build_evaluators(self.eval)

    @functools.cached_property
    def rewards(self) -> list[Reward]:
        return build_rewards(self.trainer["reward"]) if self.method == "grpo" else []

    @functools.cached_property
    def objective(self) -> Objective | None:
        """The metric that `select` names, checked without the data. `objective_among` checks it again with the data."""
        if self.select is None:
            return None
        declared = {name: dict(evaluator.metrics) for name, evaluator in self.evaluators.items()}
        starts_with_evaluator = self.select.partition("/")[0] in self.evaluators
        key = self.select if starts_with_evaluator else self.select.removeprefix("eval/")
        instance, _, name = key.partition("/")
        if instance in self.evaluators:
            metric = _expected_metric(self.evaluators[instance], name)
            if metric and metric.better:
                declared[instance] = {name: metric}
        return self.objective_among(declared)

    def objective_among(self, declared: Mapping[str, Mapping[str, Metric]]) -> Objective | None:
        """Return what `select` names, given each evaluator's metrics."""
        if self.select is None:
            return None
        valid = {}
        for instance, metrics in declared.items():
            no_score_when = presentation_of(self.evaluators[instance]).no_score_when
            for name, metric in (self._still_unnamed(instance) | dict(metrics)).items():
                if metric.better:
                    valid[f"{instance}/{name}"] = Objective(instance, name, metric.better, no_score_when)
        objective = valid.get(self.select.removeprefix("eval/"), valid.get(self.select))
        if objective is None:
            problem = unknown("metric", self.select, valid)
            if "unseen/" in self.select:
                problem += " There are `unseen` metrics only if some rows, but not all, are training rows."
            raise SettingError("select", problem)
        if self.mode == "train" and self.evaluators[objective.instance].every == "end":
            raise SettingError(
                "select", f"eval.{objective.instance} runs only at the end, so it can't pick a checkpoint"
            )
        return objective

    def _still_unnamed(self, instance: str) -> dict[str, Metric]:
        """Return the selected metric if only scoring can show that this evaluator has it. That is checked then."""
        evaluator = self.evaluators[instance]
        owner, _, name = (self.select or "").removeprefix("eval/").partition("/")
        # Not `has`, which is also true of a released plugin that has no `may_reveal`.
        if owner == instance and isinstance(evaluator, MetricsKnownLate) and evaluator.may_reveal(name):
            metric = evaluator.expected_metric(name)
            return {name: metric} if metric else {}
        return {}


def _expected_metric(evaluator: Evaluator, name: str) -> Metric | None:
    """Return the metric that the evaluator should report under this name, or None.

    A subset's metric, such as `macro/accuracy` or `by/maths/accuracy`, is looked up as plain `accuracy`.
    """
    if name not in evaluator.metrics:
        # A group's name may hold a slash, and so may the end of a metric's, as in `passes/pass@5`.
        name = re.sub(r"^(macro/|unseen/|by/.+/(?=[^/]+/pass@\d+$)|by/.+/)", "", name)
    return evaluator.expected_metric(name) if has(evaluator, MetricsKnownLate) else evaluator.metrics.get(name)


def parse_config(values: Mapping[str, Any]) -> RunConfig:
    model = values.get("model")
    if isinstance(model, Mapping) and model.get("_target_"):
        # In Hydra's style, the arguments of a `_target_` stand beside it. The schema holds them under `arguments`.
        setting_names = {setting.name for setting in fields(ModelSettings)} - set(SERVER_KEYS)
        settings = {name: value for name, value in model.items() if name in setting_names}
        arguments = {name: value for name, value in model.items() if name not in setting_names}
        settings["arguments"] = model.get("arguments", {}) | arguments
        values = {**values, "model": settings}
    return build(RunConfig, values)
