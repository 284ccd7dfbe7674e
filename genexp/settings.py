"""Frozen dataclasses that check their fields' types and name the key that is wrong."""

import dataclasses
import functools
import os
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from genexp.errors import SettingError, unknown

T = TypeVar("T")

_PLAIN_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false", type(None): "null"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Fields are converted to their annotated types, so a nested section may be given as a dict."""

    def __post_init__(self) -> None:
        cls: type = type(self)
        for name, hint in _field_hints(cls).items():
            object.__setattr__(self, name, convert(getattr(self, name), hint, name))
        self.check()

    def check(self) -> None:
        """Raise `SettingError` for values that have the right type and still make no sense."""

    def require_at_least(self, least: float, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if isinstance(value, int | float) and value < least:
                raise SettingError(name, f"must be {least} or more, not {value}")


def build(cls: type[T], values: Mapping[str, Any], key: str = "") -> T:
    """Build a dataclass from a mapping, refusing unknown and missing keys."""
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}  # type: ignore[arg-type]
    try:
        for name in values:
            if name not in fields:
                raise SettingError(str(name), unknown("key", name, fields))
        for name, field in fields.items():
            if name not in values and field.default is field.default_factory is dataclasses.MISSING:
                raise SettingError(name, "is required")
        return cls(**values)
    except SettingError as error:
        raise error.under(key) from None


def convert(value: Any, hint: Any, key: str) -> Any:
    options = typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else (hint,)
    if isinstance(value, os.PathLike) and str in options:
        value = os.fspath(value)
    for option in options:
        if _fits(value, option):
            return _convert(value, option, key)
    words = [word for option in options if typing.get_origin(option) is Literal for word in typing.get_args(option)]
    if words and isinstance(value, str):
        raise SettingError(key, unknown("value", value, words))
    raise SettingError(key, f"expected {' or '.join(map(_name, options))}, got {value!r}")


@functools.cache
def _field_hints(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}


def _fits(value: Any, hint: Any) -> bool:
    kind = typing.get_origin(hint) or hint
    if kind is Literal:
        return value in typing.get_args(hint)
    if kind in (int, float):
        return isinstance(value, int | kind) and not isinstance(value, bool)
    if kind in (tuple, list):
        return isinstance(value, Sequence) and not isinstance(value, str)
    if kind is dict:
        return isinstance(value, Mapping)
    if dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        return True
    return kind is Any or not isinstance(kind, type) or isinstance(value, kind)


def _convert(value: Any, hint: Any, key: str) -> Any:
    kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is float:
        return float(value)
    if kind in (tuple, list):
        item = arguments[0] if len(arguments) == 1 or arguments[1:] == (...,) else Any
        return kind(convert(each, item, f"{key}[{position}]") for position, each in enumerate(value))
    if kind is dict:
        return dict(value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        return build(kind, value, key)
    return value


def _name(hint: Any) -> str:
    kind = typing.get_origin(hint) or hint
    if kind is Literal:
        return " or ".join(map(repr, typing.get_args(hint)))
    if kind in (tuple, list):
        return "a list"
    if kind is dict or dataclasses.is_dataclass(kind):
        return "a mapping"
    return _PLAIN_NAMES.get(kind, getattr(kind, "__name__", str(kind)))
