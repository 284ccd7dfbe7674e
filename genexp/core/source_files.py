"""Finding the files that the user's code consists of. Installed packages are known by their versions instead."""

import ast
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

import yaml

_NOT_THE_USERS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])


def is_users(path: Path) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return path.is_file() and not is_installed and not any(map(path.is_relative_to, _NOT_THE_USERS))


def definitions_behind(value: Any) -> list[Any]:
    """Return the functions and classes that make up a function, a partial, a class or an instance."""
    if isinstance(value, functools.partial):
        return definitions_behind(value.func)
    if inspect.ismethod(value):
        return definitions_behind(value.__self__)
    if hasattr(value, "__wrapped__"):
        return [value, *definitions_behind(value.__wrapped__)]
    if inspect.isfunction(value) or inspect.ismodule(value):
        return [value]
    return list(inspect.getmro(value if inspect.isclass(value) else type(value)))


def file_of(definition: Any) -> Path | None:
    """Return the user's file that holds a function, a class or a module, or None if it isn't the user's."""
    try:
        path = Path(inspect.getfile(definition)).resolve()
    except (TypeError, OSError):  # It is built in, or was typed at a prompt.
        return None
    return path if is_users(path) else None


def globals_used_by(definition: Any) -> dict[str, Any]:
    """Return the global variables that a function, or a class's methods, mention."""
    used = {}
    for function in vars(definition).values() if inspect.isclass(definition) else [definition]:
        if inspect.isfunction(function):
            for name in _names_in(function.__code__):
                if name in function.__globals__:
                    used[name] = function.__globals__[name]
    return used


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def with_dependencies(paths: Iterable[Path]) -> list[Path]:
    """Return the user's files among `paths`, and those of the user's that they import or include, however deeply."""
    waiting = list(paths)
    files: set[Path] = set()
    while waiting:
        path = waiting.pop().resolve()
        if path not in files and is_users(path):
            files.add(path)
            with suppress(SyntaxError, ValueError, yaml.YAMLError):  # Loading the file reports what is wrong with it.
                waiting += _imported_by(path) if path.suffix == ".py" else _named_by_task(path)
    return sorted(files)


def _imported_by(path: Path) -> Iterator[Path]:
    """Yield the files that a module's imports may stand for, also the imports inside its functions."""
    search_path = [*map(Path, sys.path), path.parent]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name, search_path)
        elif isinstance(node, ast.ImportFrom):
            folders = path.parents[node.level - 1 : node.level] if node.level else search_path
            for alias in node.names:  # Each imported name may be a submodule.
                yield from _module_files(f"{node.module or ''}.{alias.name}".lstrip("."), folders)


def _module_files(dotted_name: str, folders: Iterable[str | Path]) -> list[Path]:
    """Return the files of a module and of the packages above it, from the first folder that has any."""
    parts = dotted_name.split(".")
    folders = list(folders)
    # A package that is installed in editable mode may be in none of the folders.
    folders += [Path(folder).parent for folder in getattr(sys.modules.get(parts[0]), "__path__", ())]
    for folder in folders:
        candidates = []
        for depth in range(1, len(parts) + 1):
            stem = Path(folder, *parts[:depth])
            candidates += [stem / "__init__.py", stem.with_name(f"{stem.name}.py")]
        if existing := [candidate for candidate in candidates if candidate.is_file()]:
            return existing
    return []


def _named_by_task(path: Path) -> list[Path]:
    """Return the files that an lm-eval task's YAML names with `include` or `!function`."""
    named = []
    nodes = [yaml.compose(path.read_bytes(), yaml.SafeLoader)]
    while nodes:
        node = nodes.pop()
        if isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                nodes.append(value)
                if key.value == "include":
                    included = value.value if isinstance(value, yaml.SequenceNode) else [value]
                    named += [path.parent / str(item.value) for item in included]
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif node is not None and node.tag == "!function":
            named += _module_files(node.value.rpartition(".")[0], [path.parent, *sys.path])
    return named
