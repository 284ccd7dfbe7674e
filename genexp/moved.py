"""Modules that released plugins and configs name, and where they are now."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "genexp.errors": "genexp.core.errors",
    "genexp.settings": "genexp.core.settings",
    "genexp.inference": "genexp.backends",
    "genexp.inference.codec": "genexp.codecs.codec",
    "genexp.inference.handle": "genexp.backends.handle",
    "genexp.inference.types": "genexp.core.requests",
    "genexp.launch": "genexp.app",
    "genexp.launch.app": "genexp.app.hydra_app",
}


class MovedModules:
    """An import finder and loader that gives each old name a view of the new module."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = vars(importlib.import_module(_MOVED[module.__name__]))
        vars(module).update({name: value for name, value in names.items() if not name.startswith("__")})


sys.meta_path.append(MovedModules())
