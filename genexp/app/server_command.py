"""The COMMAND of `evaluate --serve`: checking it, filling in its placeholders, and keeping its secrets."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from genexp.core import secrets
from genexp.core.errors import SettingError

_PLACEHOLDER = re.compile(r"\{(model|port)\}")
_EXAMPLE = '"vllm serve {model} --port {port}"'


def parse_command(command: str) -> list[str]:
    """Split the command into arguments as a shell would. No shell ever runs it."""
    try:
        arguments = shlex.split(command)
    except ValueError as error:
        raise SettingError("--serve", f"can't be split into arguments: {error}") from None
    for name in ("model", "port"):
        if not any(f"{{{name}}}" in argument for argument in arguments):
            raise SettingError("--serve", f"needs {{{name}}}, as in {_EXAMPLE}")
    for _, name, value in _options(arguments):
        secrets.remember(value, name)
    arguments = [os.path.expanduser(argument) for argument in arguments]  # The quotes kept the user's shell from it.
    if not shutil.which(arguments[0]):
        program, is_variable, _ = arguments[0].partition("=")
        advice = " No shell runs the command, so put `env` before a variable." if is_variable else ""
        raise SettingError("--serve", f"there is no program {program!r}.{advice}")
    return arguments


def filled_in(arguments: Sequence[str], model: Path, port: int) -> list[str]:
    """Other braces stay, since servers take JSON in their options."""
    values = {"model": str(model), "port": str(port)}
    return [_PLACEHOLDER.sub(lambda match: values[match[1]], argument) for argument in arguments]


def api_key_in(arguments: Sequence[str]) -> str | None:
    """Return the key that the command makes its server ask for, as with `--api-key KEY`."""
    return next((value for _, name, value in _options(arguments) if name.lower() in ("api_key", "vllm_api_key")), None)


def without_secrets(arguments: Sequence[str]) -> str:
    """Return the command as it may be saved and shown."""
    shown = list(arguments)
    for position, name, value in _options(arguments):
        if secrets.redact(value, name) == secrets.REDACTED:
            shown[position] = re.sub(rf"(?<![\w-]){re.escape(value)}(?![\w-])", secrets.REDACTED, shown[position])
    return secrets.scrub(" ".join(map(_quoted, shown)), eagerly=False)


def _quoted(argument: str) -> str:
    return argument if _PLACEHOLDER.fullmatch(argument) else shlex.quote(argument)


def _options(arguments: Sequence[str]) -> Iterator[tuple[int, str, str]]:
    """Yield (position of the value, name, value) for each `--name value`, `--name=value` and `NAME=value`."""
    words = [(position, word) for position, argument in enumerate(arguments) for word in _words_in(argument)]
    for (position, word), following in zip_longest(words, words[1:]):
        name, has_value, value = word.partition("=")
        name = name.lstrip("-").replace("-", "_")
        if has_value:
            yield position, name, value
        elif word.startswith("-") and following:
            yield following[0], name, following[1]


def _words_in(argument: str) -> list[str]:
    """An argument may be a whole script, as in `bash -c "conda activate vllm && vllm serve {model} ..."`."""
    if not _PLACEHOLDER.search(argument):
        return [argument]
    lexer = shlex.shlex(argument, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        return [os.path.expandvars(word) for word in lexer]
    except ValueError:  # A quote is left open, so this is no script for a shell.
        return argument.split()
