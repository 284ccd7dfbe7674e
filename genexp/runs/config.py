"""The typed schema of a run's config. docs/configuration.md describes every key."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from genexp.core.errors import SettingError, unknown
from genexp.core.settings import Settings, build
from genexp.data.spec import DataSpec
from genexp.evaluation.base import Evaluator
from genexp.evaluation.registry import build_evaluators
from genexp.models.options import FsdpSettings, ModelSettings
from genexp.runs.trainer_fields import check_trainer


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
class EarlyStopping(Settings):
    patience: int | None = None
    min_delta: float = 0.0

    def check(self) -> None:
        self.require_at_least(1, "patience")
        self.require_at_least(0, "min_delta")


@dataclass(frozen=True)
class Objective:
    """The metric that `select` names."""

    instance: str
    metric: str
    better: Literal["higher", "lower"]

    @property
    def key(self) -> str:
        return f"eval/{self.instance}/{self.metric}"


@dataclass(frozen=True, kw_only=True)
class RunConfig(Settings):
    mode: Literal["train", "eval", "score", "preview"] = "train"
    seed: int = 42
    precision: Literal["fp32", "bf16", "fp16", "auto"] | None = None
    reproducible: bool = False
    resume: str | None = None
    overwrite: bool = False
    select: str | None = None
    early_stopping: EarlyStopping = field(default_factory=EarlyStopping)
    model: ModelSettings = field(default_factory=ModelSettings)
    fsdp: FsdpSettings = field(default_factory=FsdpSettings)
    launch: LaunchSettings = field(default_factory=LaunchSettings)
    trainer: dict[str, Any] = field(default_factory=dict)
    data: DataSpec = field(default_factory=DataSpec)
    eval: dict[str, Any] = field(default_factory=dict)
    wandb: WandbSettings = field(default_factory=WandbSettings)

    def check(self) -> None:
        self.require_at_least(0, "seed")
        check_trainer(self.trainer)
        for name in ("bf16", "fp16"):
            wanted = self.precision == name or (self.precision, name) == ("auto", "bf16")
            if self.precision and self.trainer.get(name) not in (None, wanted):
                raise SettingError(
                    "precision", f"is {self.precision}, and trainer.{name} is {self.trainer[name]}. Unset one."
                )
        if self.precision == "fp32" and self.model.dtype != "float32":
            raise SettingError("precision", f"fp32 needs float32 weights, and model.dtype is {self.model.dtype}")
        if not self.evaluators and self.mode in ("eval", "score"):
            raise SettingError("eval", f"mode={self.mode} needs at least one evaluator")
        if self.mode == "train" and not self.has_training_data:
            raise SettingError("data.path", "training needs data. Set it, or start from +experiment=smoke")
        if self.objective is None and self.early_stopping.patience:
            raise SettingError("early_stopping.patience", "needs `select`, the metric to watch")
        if self.resume and self.overwrite:
            raise SettingError("overwrite", "choose either resume or overwrite")
        if self.fsdp.enabled and self.trainer.get("torch_compile"):
            raise SettingError("trainer.torch_compile", "is not supported together with FSDP")

    @property
    def has_training_data(self) -> bool:
        return self.data.path is not None or self.data.rows is not None

    @functools.cached_property
    def evaluators(self) -> dict[str, Evaluator]:
        return build_evaluators(self.eval)

    @functools.cached_property
    def objective(self) -> Objective | None:
        if self.select is None:
            return None
        valid = {
            f"{instance}/{name}": Objective(instance, name, metric.better)
            for instance, evaluator in self.evaluators.items()
            for name, metric in evaluator.metrics.items()
            if metric.better
        }
        objective = valid.get(self.select.removeprefix("eval/"), valid.get(self.select))
        if objective is None:
            raise SettingError("select", unknown("metric", self.select, valid))
        if self.mode == "train" and self.evaluators[objective.instance].every == "end":
            raise SettingError(
                "select", f"eval.{objective.instance} runs only at the end, so it can't pick a checkpoint"
            )
        return objective


def parse_config(values: Mapping[str, Any]) -> RunConfig:
    return build(RunConfig, values)
