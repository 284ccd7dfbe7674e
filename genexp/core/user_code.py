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


def load_named(target: str, key: str, kind: str, fits: Callable[[Any], bool]) -> Any:
    """`package.module.Name`, `package.module:Name` or `path/to/file.py:Name`."""
    location, _, name = target.rpartition(":" if ":" in target else ".")
    if not location:
        raise SettingError(key, f"expected file.py:name or a dotted path, got {target!r}")
    try:
        module = _import_file(Path(location)) if location.endswith(".py") else importlib.import_module(location)
    except Exception as error:
        raise SettingError(key, f"can't import {location or target!r}. {describe(error)}") from None
    if not fits(found := getattr(module, name, None)):
        raise SettingError(key, unknown(kind, name, [each for each, value in vars(module).items() if fits(value)]))
    return found


def load_with_arguments(given: Any, key: str, kind: str, supplied: Collection[str] = ()) -> functools.partial[Any]:
    """From a name, or from a mapping with `_target_` and arguments beside it. genexp itself passes the `supplied`."""
    arguments = dict(given) if isinstance(given, Mapping) else {"_target_": given}
    if not isinstance(target := arguments.pop("_target_", None), str):
        raise SettingError(key, f"needs a `_target_`: the {kind} as file.py:Name or a dotted path")
    found = load_named(target, f"{key}._target_", kind, callable)
    check_arguments(found, arguments, key, supplied)
    return functools.partial(found, **arguments)


def check_arguments(
    target: Callable[..., Any], arguments: Collection[str], key: str, supplied: Collection[str]
) -> None:
    parameters = inspect.signature(target).parameters.values()
    named = {each.name: each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    if not any(each.kind == each.VAR_KEYWORD for each in parameters):
        for name in arguments:
            if name not in named:
                raise SettingError(f"{key}.{name}", unknown("argument", name, named.keys() - set(supplied)))
    for position, (name, each) in enumerate(named.items()):
        # The first two go by position, whatever the user calls them.
        is_supplied = name in supplied or (position < min(2, len(supplied)) and each.kind != each.KEYWORD_ONLY)
        if each.default is each.empty and name not in arguments and not is_supplied:
            raise SettingError(f"{key}.{name}", "is required")


def with_whole_path(target: str) -> str:
    file, is_file, name = target.rpartition(".py:")
    return f"{Path(file + '.py').expanduser().resolve()}:{name}" if is_file and name.isidentifier() else target


def _import_file(path: Path) -> ModuleType:
    """Under a name of its own, so that a user's `metrics.py` hides no package, and its objects pickle."""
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
