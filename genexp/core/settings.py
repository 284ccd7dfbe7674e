"""Frozen dataclasses whose fields pydantic checks, with errors that name the key."""

import dataclasses
import functools
import os
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import pydantic

from genexp.core.errors import SettingError, unknown

T = TypeVar("T")

MayChange = Annotated[T, "may change on a resume"]
"""Marks a field that changes neither what a run learns nor what its scores mean. Every key below it is marked too."""
MayChangeInEvaluation = Annotated[T, "may change on a resume, in an evaluator"]
"""Marks a key of the data that may change for an evaluator, whose rendered rows are compared instead."""

_PLAIN_NAMES = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    type(None): "null",
    tuple: "a list",
    list: "a list",
    dict: "a mapping",
}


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


def may_change(section: object, name: str, in_evaluator: bool) -> bool:
    """Whether this field of a dataclass is marked as one that may change on a resume."""
    cls: type = type(section)
    hint = _field_hints(cls, with_marks=True).get(name)
    marks = set(getattr(hint, "__metadata__", ()))
    allowed = (MayChange, MayChangeInEvaluation) if in_evaluator else (MayChange,)
    return any(marks.issuperset(mark.__metadata__) for mark in allowed)


def build(cls: type[T], values: Mapping[str, Any], key: str = "") -> T:
    """Build a dataclass from a mapping, refusing unknown and missing keys."""
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}  # type: ignore[arg-type]
    try:
        if unknown_keys := values.keys() - fields.keys():
            name = next(iter(unknown_keys))
            raise SettingError(str(name), unknown("key", name, fields))
        for name, field in fields.items():
            has_default = field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
            if name not in values and not has_default:
                raise SettingError(name, "is required")
        return cls(**values)
    except SettingError as error:
        raise error.under(key) from None


def convert(value: Any, hint: Any, key: str) -> Any:
    """Return `value` as the type `hint`, or raise a `SettingError` that names `key`."""
    options = typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else (hint,)
    try:
        (converted,) = _adapter(hint).validate_python((_coerced(value, options, key),), strict=True)
        return converted
    except pydantic.ValidationError:
        words: list[Any] = []
        for option in options:
            if typing.get_origin(option) is Literal:
                words += typing.get_args(option)
        if words and isinstance(value, str):
            raise SettingError(key, unknown("value", value, words)) from None
        raise SettingError(key, f"expected {' or '.join(map(_type_in_words, options))}, got {value!r}") from None


def _coerced(value: Any, options: tuple[Any, ...], key: str) -> Any:
    """Return a mapping, a sequence or a path as the first of the types in `options` that suits it.

    pydantic's lax mode does such conversions too, but it would also take `true` for 1, and 1 for `true`.
    """
    for option in options:
        kind = typing.get_origin(option) or option
        if isinstance(value, Mapping) and (kind is dict or dataclasses.is_dataclass(kind)):
            return dict(value) if kind is dict else build(option, value, key)
        if kind in (tuple, list) and isinstance(value, typing.Sequence) and not isinstance(value, str):
            arguments = typing.get_args(option)
            has_one_item_type = len(arguments) == 1 or arguments[1:] == (...,)
            item_type = arguments[0] if has_one_item_type else Any
            return kind(convert(item, item_type, f"{key}[{position}]") for position, item in enumerate(value))
    return os.fspath(value) if isinstance(value, os.PathLike) and str in options else value


@functools.cache
def _adapter(hint: Any) -> pydantic.TypeAdapter[Any]:
    """Return a validator for a tuple of one such value. pydantic refuses a `config` for some bare types."""
    return pydantic.TypeAdapter(tuple[_shallow(hint)], config={"arbitrary_types_allowed": True})  # type: ignore[misc,arg-type]


def _shallow(hint: Any) -> Any:
    """Return the hint reduced to its outer class, since `_coerced` has already checked nested sections and items."""
    kind = typing.get_origin(hint) or hint
    if kind in (types.UnionType, typing.Union):
        return typing.Union[tuple(map(_shallow, typing.get_args(hint)))]  # noqa: UP007
    if kind is Literal or kind in (Any, int, float, str, bool, type(None)):
        return hint
    return pydantic.InstanceOf[kind] if isinstance(kind, type) else Any  # type: ignore[misc,valid-type]


@functools.cache
def _field_hints(cls: type, with_marks: bool = False) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=with_marks)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}


def _type_in_words(hint: Any) -> str:
    kind = typing.get_origin(hint) or hint
    if kind is Literal:
        return " or ".join(map(repr, typing.get_args(hint)))
    if dataclasses.is_dataclass(kind):
        return "a mapping"
    return _PLAIN_NAMES.get(kind, getattr(kind, "__name__", str(kind)))
