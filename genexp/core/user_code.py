"""Finding the user's own class or function by its name in a config."""

import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from genexp.core.errors import SettingError, describe, unknown

loaded_by_name: dict[str, Any] = {}
"""All that `load_named` has returned in this process, by its target. A run records these objects' files."""


def load_named(target: str, key: str, kind: str, fits: Callable[[Any], bool]) -> Any:
    """Return the object that `target` names: `package.module.Name`, `package.module:Name` or `path/file.py:Name`.

    `fits` says whether an object is of the wanted `kind`. Errors name the config's `key`.
    """
    location, _, name = target.rpartition(":" if ":" in target else ".")
    if not location:
        raise SettingError(key, f"expected file.py:name or a dotted path, got {target!r}")
    try:
        module = _import_file(Path(location)) if location.endswith(".py") else importlib.import_module(location)
    except Exception as error:
        raise SettingError(key, f"can't import {location or target!r}. {describe(error)}") from None
    loaded = getattr(module, name, None)
    if not fits(loaded):
        candidates = [attribute for attribute, value in vars(module).items() if fits(value)]
        raise SettingError(key, unknown(kind, name, candidates))
    loaded_by_name[target] = loaded
    return loaded


def load_with_arguments(config: Any, key: str, kind: str, supplied: Collection[str] = ()) -> functools.partial[Any]:
    """Return the user's callable with its arguments bound.

    `config` is its name, or a mapping of `_target_` and the arguments. `supplied` names those that genexp passes later.
    """
    arguments = dict(config) if isinstance(config, Mapping) else {"_target_": config}
    target = arguments.pop("_target_", None)
    if not isinstance(target, str):
        raise SettingError(key, f"needs a `_target_`: the {kind} as file.py:Name or a dotted path")
    function = load_named(target, f"{key}._target_", kind, callable)
    check_arguments(function, arguments, key, supplied)
    return functools.partial(function, **arguments)


def check_arguments(
    target: Callable[..., Any], arguments: Collection[str], key: str, supplied: Collection[str]
) -> None:
    """Raise if the config gives an argument that `target` doesn't take, or lacks one that it requires."""
    parameters = inspect.signature(target).parameters.values()
    named_kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    named = {parameter.name: parameter for parameter in parameters if parameter.kind in named_kinds}
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        for name in arguments:
            if name not in named:
                raise SettingError(f"{key}.{name}", unknown("argument", name, named.keys() - set(supplied)))
    # genexp passes its first two arguments by position, so the user may call them anything.
    positional_count = min(2, len(supplied))
    for position, (name, parameter) in enumerate(named.items()):
        is_supplied = name in supplied or (position < positional_count and parameter.kind != parameter.KEYWORD_ONLY)
        if parameter.default is parameter.empty and name not in arguments and not is_supplied:
            raise SettingError(f"{key}.{name}", "is required")


def with_whole_path(target: str) -> str:
    """Return a `file.py:Name` target with an absolute path, and any other target as it is."""
    stem, separator, name = target.rpartition(".py:")
    if not separator or not name.isidentifier():
        return target
    path = Path(f"{stem}.py").expanduser().resolve()
    return f"{path}:{name}"


def _import_file(path: Path) -> ModuleType:
    """Import a file under a unique module name, so that a `metrics.py` hides no package and its objects pickle."""
    name = "genexp_plugin_" + re.sub(r"\W", "_", str(path.expanduser().resolve()))
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path.expanduser())
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
