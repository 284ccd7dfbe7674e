"""OmegaConf resolvers for genexp's own config files: a sweep's direction, and defaults that follow other keys."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

from genexp.core.errors import SettingError
from genexp.data.spec import DataSpec
from genexp.evaluation.capabilities import LoadsItsMetrics, has
from genexp.runs.config import RunConfig, parse_config
from genexp.runs.method_fields import TRL_METHODS

_DIRECTIONS = {"higher": "maximize", "lower": "minimize"}


def direction_of(config: RunConfig) -> str:
    """Return `maximize` or `minimize`, as a sweeper should treat the run's objective."""
    if config.objective is None:
        raise SettingError("select", "this sweeper needs an objective, such as select=<evaluator>/<metric>")
    evaluator = config.evaluators[config.objective.instance]
    direction = None
    if has(evaluator, LoadsItsMetrics):
        direction = evaluator.true_direction(config.objective.metric)
    return _DIRECTIONS[direction or config.objective.better]


def _direction_of_root(_root_: DictConfig) -> str:
    section: Any = OmegaConf.to_container(_root_["eval"], resolve=True)
    return direction_of(parse_config({"mode": "eval", "eval": section, "select": _root_["select"]}))


def _path_in_presets(_root_: DictConfig) -> Any:
    """Return the training data's path, which a preset reads unless it is given another."""
    if OmegaConf.select(_root_, "data.mix"):
        raise SettingError(
            "data.mix",
            "a preset reads the training data's test split, and a mix has none. Set the evaluator's data.path",
        )
    return OmegaConf.select(_root_, "data.path")


def _like_training(key: str, _parent_: DictConfig, _root_: DictConfig) -> Any:
    """Return the training data's value of a key while the evaluator reads the same path, and else the default."""
    default = getattr(DataSpec, key)
    if _parent_.get("path") != OmegaConf.select(_root_, "data.path"):
        return default
    if key == "chat" and OmegaConf.select(_root_, "data.messages"):
        return True
    value = OmegaConf.select(_root_, f"data.{key}", default=default)
    if key == "fewshot" and value:
        shots = dict(value) if isinstance(value, DictConfig) else {"n": value}
        if not shots.get("path"):
            # Use the same shots as training. They would otherwise come out of the test split.
            shots = {"split": OmegaConf.select(_root_, "data.split")} | shots
        return OmegaConf.create(shots)
    return value


def _too_long_in_presets(_root_: DictConfig) -> str:
    """Return `skip` if training skips long rows. Otherwise a preset truncates them, even if training refuses them."""
    return "skip" if OmegaConf.select(_root_, "data.too_long") == "skip" else "truncate"


def _default_learning_rate(_root_: DictConfig) -> float:
    """Return TRL's default for its methods, and else Trainer's. At that rate DPO and GRPO soon ruin a model."""
    return 1e-6 if OmegaConf.select(_root_, "trainer.method") in TRL_METHODS else 5e-5


OmegaConf.register_new_resolver("genexp_learning_rate", _default_learning_rate, replace=True)
OmegaConf.register_new_resolver("genexp_preset_too_long", _too_long_in_presets, replace=True)
OmegaConf.register_new_resolver("genexp_like_training", _like_training, replace=True)
OmegaConf.register_new_resolver("genexp_direction", _direction_of_root, replace=True)
OmegaConf.register_new_resolver("genexp_preset_path", _path_in_presets, replace=True)
