"""The user's own Trainer class, callbacks, optimizer and loss. They are loaded, and so checked, before any weights."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import transformers

from genexp.core.errors import SettingError, unknown
from genexp.core.settings import convert
from genexp.core.user_code import load_named, load_with_arguments
from genexp.runs.trainer_fields import USER_CODE_KEYS, as_installed, trainer_fields

_SET_ELSEWHERE = {"lr": "trainer.learning_rate", "weight_decay": "trainer.weight_decay"}


@dataclass(frozen=True)
class UserParts:
    trainer: type[transformers.Trainer] | None
    arguments: dict[str, Any]
    """For the Trainer's constructor."""
    callbacks: list[transformers.TrainerCallback]
    loss: Callable[..., Any] | None

    @property
    def orders_the_rows(self) -> bool:
        return self.overrides("get_train_dataloader", "_get_train_sampler")

    def overrides(self, *methods: str) -> bool:
        own = self.trainer or transformers.Trainer
        return any(getattr(own, name) is not getattr(transformers.Trainer, name) for name in methods)


def load_user_parts(section: Mapping[str, Any], learning_rate: float) -> UserParts:
    trainer, arguments = _trainer(section)
    if section.get("optimizer"):
        optimizer = load_with_arguments(section["optimizer"], "trainer.optimizer", "optimizer", ("params", "lr"))
        for name in _SET_ELSEWHERE.keys() & optimizer.keywords.keys():
            raise SettingError(f"trainer.optimizer.{name}", f"set {_SET_ELSEWHERE[name]} instead")
        if section.get("optim"):
            raise SettingError("trainer.optimizer", "give either this or trainer.optim")
        arguments["optimizer_cls_and_kwargs"] = optimizer.func, {"lr": learning_rate, **optimizer.keywords}
    callbacks = []
    for position, given in enumerate(convert(section.get("callbacks") or [], list, "trainer.callbacks")):
        callbacks.append(load_with_arguments(given, key := f"trainer.callbacks[{position}]", "callback")())
        if not isinstance(callbacks[-1], transformers.TrainerCallback):
            raise SettingError(key, f"must give a TrainerCallback, not {type(callbacks[-1]).__name__}")
    parts = UserParts(trainer, arguments, callbacks, _loss(section["loss"]) if section.get("loss") else None)
    if parts.loss and (section.get("label_smoothing_factor") or parts.overrides("compute_loss")):
        raise SettingError("trainer.loss", "would replace label smoothing, or your Trainer's own compute_loss")
    return parts


def _trainer(section: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    if not section.get("_target_"):
        return None, {}
    cls = load_named(section["_target_"], "trainer._target_", "Trainer class", _is_trainer)
    arguments = {
        name: value for name, value in section.items() if as_installed(name) not in (*trainer_fields(), *USER_CODE_KEYS)
    }
    accepted = {name for each in cls.__mro__[:-1] for name in inspect.signature(each.__init__).parameters}
    for name in arguments.keys() - accepted:
        raise SettingError(f"trainer.{name}", unknown("key", name, [*accepted, *trainer_fields()]))
    return cls, arguments


def _is_trainer(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, transformers.Trainer)


def _loss(given: Any) -> Callable[..., Any]:
    loss = load_with_arguments(given, "trainer.loss", "loss", ("outputs", "labels", "num_items_in_batch"))
    return loss() if isinstance(loss.func, type) else loss
