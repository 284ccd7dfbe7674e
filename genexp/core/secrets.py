"""Keeping tokens and keys out of everything that is saved or shown."""

import os
import re
from collections.abc import Mapping
from typing import Any

REDACTED = "<redacted>"

_SECRET_NAME = re.compile(
    r"(^|[._-])(api_?key|access_key|secret(_key)?|password|passwd|credentials?|(hub|hf|auth|access|api)_token)$"
    r"|(^|\.)token$",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(r"(TOKEN|(API|ACCESS|SECRET|PRIVATE)_?KEY|SECRET|PASSWORD)$")
# Many variables that end so hold no secret, such as SORT_KEY and EOS_TOKEN. Then the value decides.
_SUSPECT_VARIABLE = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD)$")
_LOOKS_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z]).*?[A-Za-z0-9+]{16}\S*")
_VARIABLE_USE = re.compile(r"\$\{oc\.env:\s*(\w+)")
_SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)")
# Shorter values would also match ordinary text.
_SHORTEST = 8

known: set[str] = set()
"""The secrets of this job's config."""


def remember(values: Any, name: str = "") -> None:
    """Note a config's secrets, so that `scrub` finds them in any text."""
    if isinstance(values, Mapping) and name != "rows":
        for key, value in values.items():
            remember(value, str(key))
    elif _is_secret(name, values) and len(values) >= _SHORTEST:
        known.add(values)


def remember_variables(unresolved: str) -> None:
    """A secret that the config takes from the environment is one, whatever it looks like."""
    for name in filter(_SECRET_VARIABLE.search, _VARIABLE_USE.findall(unresolved)):
        if not re.search(r"(EOS|BOS|PAD|SEP|UNK|STOP)_TOKEN$", name):
            remember(os.environ.get(name), "secret")


def redact(values: Any, name: str = "") -> Any:
    """A value that the user wrote stays as it is, even if some variable happens to hold the same word."""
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
    return f"{key}={REDACTED}" if _is_secret(key.lstrip("+"), value) else scrub(override, eagerly=False)


def scrub(text: str, *, eagerly: bool = True) -> str:
    """`eagerly` also takes out a password that looks like a word, which suits a log and would corrupt a config."""
    from_environment = {
        value
        for name, value in os.environ.items()
        if (eagerly and _SECRET_VARIABLE.search(name))
        or (_SUSPECT_VARIABLE.search(name) and _LOOKS_RANDOM.match(value))
    }
    for secret in sorted(known | from_environment, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, REDACTED)
    return _SECRET_TEXT.sub(REDACTED, text)


def _is_secret(name: str, value: Any) -> bool:
    return isinstance(value, str) and bool(value) and bool(_SECRET_NAME.search(name))
