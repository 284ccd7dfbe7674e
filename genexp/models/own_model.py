"""`model._target_`: the user's own model class, or a function that builds a model."""

import inspect
from typing import Any

import transformers

from genexp.core.errors import SettingError
from genexp.core.user_code import load_with_arguments
from genexp.models.options import ModelSettings

_SUPPLIED = ("config", "name", "dtype")


class OwnModel:
    """It stands in for one of transformers' auto classes."""

    def __init__(self, settings: ModelSettings) -> None:
        self._name = settings.name
        self._target = load_with_arguments(
            {"_target_": settings._target_, **settings.arguments}, "model", "model", _SUPPLIED
        )
        self._class: Any = self._target.func if hasattr(self._target.func, "from_pretrained") else None

    def from_config(self, config: Any, **options: Any) -> Any:
        if self._class:
            return self._target(config).to(options["dtype"])
        supplied = {"name": self._name, "config": config, "dtype": options["dtype"]}
        model = self._target(
            **{key: supplied[key] for key in inspect.signature(self._target).parameters if key in supplied}
        )
        if not isinstance(model, transformers.PreTrainedModel):
            raise SettingError("model._target_", f"must give a transformers model, not {type(model).__name__}")
        return model.to(options["dtype"])

    def from_pretrained(self, name: str, config: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
        if self._class:
            return self._class.from_pretrained(name, config=config, **options | self._target.keywords)
        return self.from_config(config, **options), {"missing_keys": []}
