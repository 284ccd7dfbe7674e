"""Building a model from `model._target_`: the user's own model class, or a function that returns a model."""

import inspect
from typing import Any

import transformers

from genexp.core.errors import SettingError
from genexp.core.user_code import load_with_arguments
from genexp.models.options import ModelSettings

# genexp passes these to a function that has parameters of these names.
_SUPPLIED_ARGUMENTS = ("config", "name", "dtype")


class OwnModel:
    """Gives the user's class or function the interface of a transformers auto class, such as AutoModelForCausalLM."""

    def __init__(self, settings: ModelSettings) -> None:
        self._name = settings.name
        self._target = load_with_arguments(
            {"_target_": settings._target_, **settings.arguments}, "model", "model", _SUPPLIED_ARGUMENTS
        )
        # `_target` is a functools.partial that holds `model.arguments`. `_model_class` is None for a function.
        self._model_class: Any = self._target.func if hasattr(self._target.func, "from_pretrained") else None

    @property
    def can_load_weights(self) -> bool:
        """Whether it is told `model.name`. A function that doesn't take `name` has no way to find the weights."""
        return self._model_class is not None or "name" in inspect.signature(self._target).parameters

    def from_config(self, config: Any, **options: Any) -> Any:
        if self._model_class:
            return self._target(config).to(options["dtype"])
        supplied = {"name": self._name, "config": config, "dtype": options["dtype"]}
        parameters = inspect.signature(self._target).parameters
        model = self._target(**{name: supplied[name] for name in parameters if name in supplied})
        if not isinstance(model, transformers.PreTrainedModel):
            raise SettingError("model._target_", f"must give a transformers model, not {type(model).__name__}")
        return model.to(options["dtype"])

    def from_pretrained(self, name: str, config: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
        """Return the model and its loading info. A function is trusted to load the weights itself."""
        if self._model_class:
            return self._model_class.from_pretrained(name, config=config, **(options | self._target.keywords))
        return self.from_config(config, **options), {"missing_keys": []}
