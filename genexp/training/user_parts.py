"""Loading the user's own Trainer class, callbacks, optimizer and loss from the config's `trainer` section.

This happens before the model's weights are loaded, so that a mistake is reported quickly.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import transformers

from genexp.core.errors import SettingError
from genexp.core.settings import convert
from genexp.core.user_code import load_named, load_with_arguments
from genexp.runs.method_fields import TRL_METHODS, Method, method_of
from genexp.runs.trainer_fields import as_installed, fields_of, genexps_keys, unknown_key

_SET_ELSEWHERE = {"lr": "trainer.learning_rate", "weight_decay": "trainer.weight_decay"}


@dataclass(frozen=True)
class UserParts:
    trainer: type[transformers.Trainer] | None
    arguments: dict[str, Any]
    """Extra keyword arguments for the Trainer's constructor."""
    callbacks: list[transformers.TrainerCallback]
    loss: Callable[..., Any] | None

    @property
    def orders_the_rows(self) -> bool:
        return self.overrides("get_train_dataloader", "_get_train_sampler")

    def overrides(self, *methods: str) -> bool:
        """Return whether the user's Trainer class overrides any of these methods."""
        trainer_class = self.trainer or transformers.Trainer
        stock_class = _trl_ancestor(trainer_class) or transformers.Trainer
        return any(getattr(trainer_class, name) is not getattr(stock_class, name) for name in methods)


def load_user_parts(section: Mapping[str, Any], learning_rate: float) -> UserParts:
    trainer, arguments = _trainer(section)
    if section.get("optimizer"):
        arguments["optimizer_cls_and_kwargs"] = _optimizer(section, learning_rate)
    callbacks = _callbacks(section)
    loss = _loss(section["loss"]) if section.get("loss") else None
    parts = UserParts(trainer, arguments, callbacks, loss)
    if loss and (section.get("label_smoothing_factor") or parts.overrides("compute_loss")):
        raise SettingError("trainer.loss", "would replace label smoothing, or your Trainer's own compute_loss")
    return parts


def _optimizer(section: Mapping[str, Any], learning_rate: float) -> tuple[Any, dict[str, Any]]:
    """Return the optimizer's class and its keyword arguments."""
    optimizer = load_with_arguments(section["optimizer"], "trainer.optimizer", "optimizer", ("params", "lr"))
    for name, proper_key in _SET_ELSEWHERE.items():
        if name in optimizer.keywords:
            raise SettingError(f"trainer.optimizer.{name}", f"set {proper_key} instead")
    if section.get("optim"):
        raise SettingError("trainer.optimizer", "give either this or trainer.optim")
    return optimizer.func, {"lr": learning_rate, **optimizer.keywords}


def _callbacks(section: Mapping[str, Any]) -> list[transformers.TrainerCallback]:
    callbacks = []
    for position, config in enumerate(convert(section.get("callbacks") or [], list, "trainer.callbacks")):
        key = f"trainer.callbacks[{position}]"
        make_callback = load_with_arguments(config, key, "callback")
        callback = make_callback()
        if not isinstance(callback, transformers.TrainerCallback):
            raise SettingError(key, f"must give a TrainerCallback, not {type(callback).__name__}")
        callbacks.append(callback)
    return callbacks


def _trainer(section: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the user's Trainer class, or None, and the keys of the section that go to its constructor."""
    if not section.get("_target_"):
        return None, {}
    cls = load_named(section["_target_"], "trainer._target_", "Trainer class", _is_trainer)
    method = method_of(section)
    _check_fits_method(cls, method)
    other_keys = [*fields_of(method), *genexps_keys(section)]
    arguments = {name: value for name, value in section.items() if as_installed(name) not in other_keys}
    accepted: set[str] = set()
    for ancestor in cls.__mro__[:-1]:  # The last one is `object`.
        if method != "sft" and ancestor is _trl_ancestor(cls):
            break  # TRL's own arguments are objects, such as the model and the rewards, and genexp passes them.
        accepted.update(inspect.signature(ancestor.__init__).parameters)
    for name in arguments:
        if name not in accepted:
            raise unknown_key(name, method, [*accepted, *fields_of(method)])
    return cls, arguments


def _check_fits_method(cls: type, method: Method) -> None:
    """Refuse a Trainer class that needs other data and arguments than `method` gives it."""
    ancestor = _trl_ancestor(cls)
    trl_name = ancestor.__name__ if ancestor else "SFTTrainer"
    if trl_name == f"{method.upper()}Trainer":
        return
    its_method = trl_name.removesuffix("Trainer").lower()
    if its_method in TRL_METHODS:
        problem = f"{cls.__name__} trains by {its_method.upper()}. Set trainer.method={its_method}."
    elif method != "sft":
        problem = f"with trainer.method={method}, it must be a subclass of trl.{method.upper()}Trainer"
    else:
        problem = (
            f"a config can't run TRL's {trl_name}. trainer.method has dpo and grpo, and a script can add "
            "genexp.EvaluatorsMixin to any Trainer."
        )
    raise SettingError("trainer._target_", problem)


def _trl_ancestor(cls: type) -> type | None:
    """Return the trainer of TRL that this class is, or derives from."""
    for ancestor in cls.__mro__:
        if ancestor.__module__.startswith("trl.") and issubclass(ancestor, transformers.Trainer):
            return ancestor
    return None


def _is_trainer(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, transformers.Trainer)


def _loss(config: Any) -> Callable[..., Any]:
    """Return the loss function. A class, such as an `nn.Module`, is instantiated first."""
    loss = load_with_arguments(config, "trainer.loss", "loss", ("outputs", "labels", "num_items_in_batch"))
    return loss() if isinstance(loss.func, type) else loss
