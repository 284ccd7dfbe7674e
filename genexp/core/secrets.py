"""Keeping tokens and keys out of everything that is saved or shown."""

import os
import re
from collections.abc import Mapping
from typing import Any

REDACTED = "<redacted>"

_SECRET_NAME = re.compile(
    r"(^|[._-])(api[_-]?key|authorization|access_key|secret(_key)?|password|passwd|credentials?"
    r"|(hub|hf|auth|access|api)_token)$"
    r"|(^|\.)token$",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(r"(TOKEN|(API|ACCESS|SECRET|PRIVATE)_?KEY|SECRET|PASSWORD)$")
# A variable with one of these endings may hold no secret, as SORT_KEY doesn't. It counts if its value looks random.
_SUSPECT_VARIABLE = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD)$")
_LOOKS_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z]).*?[A-Za-z0-9+]{16}\S*")
_VARIABLE_USE = re.compile(r"\$\{oc\.env:\s*(\w+)")
_SPECIAL_TOKEN_VARIABLE = re.compile(r"(EOS|BOS|PAD|SEP|UNK|STOP)_TOKEN$")
# This matches a Hugging Face token, or the `user:password` of a URL.
_SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)")
# This matches a key and its plain value in an override's mapping, as in `model={name:x,api_key:y}`.
_INLINE_ENTRY = re.compile(r"""(?<=[{,\s])(?P<name>[\w-]+)\s*:\s*(?P<value>'[^']*'|"[^"]*"|[^\s$,{}\[\]][^,}\]]*)""")
# Shorter values would also match ordinary text.
_SHORTEST = 8

known: set[str] = set()
"""The secrets of this job's config."""


def remember(values: Any, name: str = "") -> None:
    """Note a config's secrets, so that `scrub` finds them in any text."""
    if isinstance(values, Mapping) and name != "rows":  # `rows` holds data, whose columns may have any name
        for key, value in values.items():
            remember(value, str(key))
    elif isinstance(values, list) and name != "rows":
        for value in values:
            remember(value, name)
    elif _is_secret(name, values) and len(values) >= _SHORTEST:
        known.add(values)


def remember_variables(unresolved: str) -> None:
    """Note the secrets that a config's text takes from variables with `${oc.env:NAME}`, however their values look."""
    for name in _VARIABLE_USE.findall(unresolved):
        if _SECRET_VARIABLE.search(name) and not _SPECIAL_TOKEN_VARIABLE.search(name):
            remember(os.environ.get(name), "secret")


def redact(values: Any, name: str = "") -> Any:
    """Return a config with its secrets replaced. An ordinary word stays, even if a secret variable holds it too."""
    if isinstance(values, Mapping) and name == "rows":  # data, whatever its columns are called
        return {key: redact(value, name) for key, value in values.items()}
    if isinstance(values, Mapping):
        return {key: redact(value, str(key)) for key, value in values.items()}
    if isinstance(values, list):
        return [redact(value, name) for value in values]
    if _is_secret(name, values):
        return REDACTED
    return scrub(values, eagerly=False) if isinstance(values, str) else values


def redact_override(override: str) -> str:
    key, _, value = override.partition("=")
    if _is_secret(key.lstrip("+"), value):
        return f"{key}={REDACTED}"
    if value.startswith(("{", "[")):
        override = _INLINE_ENTRY.sub(_redacted_entry, override)
    return scrub(override, eagerly=False)


def _redacted_entry(entry: re.Match[str]) -> str:
    return f"{entry['name']}:{REDACTED}" if _is_secret(entry["name"], entry["value"]) else entry[0]


def scrub(text: str, *, eagerly: bool = True) -> str:
    """Return the text with every secret replaced.

    `eagerly` also replaces a secret variable's value that looks like an ordinary word. That is right for a log, but
    would corrupt a config.
    """
    from_environment = set()
    for name, value in os.environ.items():
        is_named_secret = eagerly and _SECRET_VARIABLE.search(name)
        if is_named_secret or (_SUSPECT_VARIABLE.search(name) and _LOOKS_RANDOM.match(value)):
            from_environment.add(value)
    for secret in sorted(known | from_environment, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, REDACTED)
    return _SECRET_TEXT.sub(REDACTED, text)


def _is_secret(name: str, value: Any) -> bool:
    return isinstance(value, str) and bool(value) and bool(_SECRET_NAME.search(name))
