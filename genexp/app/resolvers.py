"""The interpolations that genexp's own config files use."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

from genexp.core.errors import SettingError
from genexp.runs.config import RunConfig, parse_config

_DIRECTIONS = {"higher": "maximize", "lower": "minimize"}


def direction_of(config: RunConfig) -> str:
    if config.objective is None:
        raise SettingError("select", "this sweeper needs an objective, such as select=<evaluator>/<metric>")
    return _DIRECTIONS[config.objective.better]


def _direction_of_root(_root_: DictConfig) -> str:
    section: Any = OmegaConf.to_container(_root_["eval"], resolve=True)
    return direction_of(parse_config({"mode": "eval", "eval": section, "select": _root_["select"]}))


def _too_long_in_presets(_root_: DictConfig) -> str:
    """A preset's rows are cut where the training rows are refused, as they always were."""
    return "skip" if OmegaConf.select(_root_, "data.too_long") == "skip" else "truncate"


OmegaConf.register_new_resolver("genexp_preset_too_long", _too_long_in_presets, replace=True)
OmegaConf.register_new_resolver("genexp_direction", _direction_of_root, replace=True)
