"""Finding the user's own class or function by its name in a config."""

import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from genexp.core.errors import SettingError, describe, unknown


def load_named(target: str, key: str, kind: str, fits: Callable[[Any], bool]) -> Any:
    """`package.module.Name`, `package.module:Name` or `path/to/file.py:Name`."""
    location, _, name = target.rpartition(":" if ":" in target else ".")
    try:
        module = _import_file(Path(location)) if location.endswith(".py") else importlib.import_module(location)
    except Exception as error:
        raise SettingError(key, f"can't import {location or target!r}. {describe(error)}") from None
    if not fits(found := getattr(module, name, None)):
        raise SettingError(key, unknown(kind, name, [each for each, value in vars(module).items() if fits(value)]))
    return found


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
