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
_SECRET_VARIABLE = re.compile(r"(TOKEN|_KEY|SECRET|PASSWORD)$")
_SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)")
# Shorter values would also match ordinary text.
_SHORTEST = 8

_from_config: set[str] = set()


def remember(values: Any, name: str = "") -> None:
    """Note a config's secrets, so that `scrub` finds them in any text."""
    if isinstance(values, Mapping):
        for key, value in values.items():
            remember(value, str(key))
    elif _is_secret(name, values) and len(values) >= _SHORTEST:
        _from_config.add(values)


def redact(values: Any, name: str = "") -> Any:
    if isinstance(values, Mapping):
        return {key: redact(value, str(key)) for key, value in values.items()}
    if isinstance(values, list):
        return [redact(value, name) for value in values]
    if _is_secret(name, values):
        return REDACTED
    return scrub(values) if isinstance(values, str) else values


def redact_override(override: str) -> str:
    key, _, value = override.partition("=")
    return f"{key}={REDACTED}" if _is_secret(key.lstrip("+"), value) else scrub(override)


def scrub(text: str) -> str:
    from_environment = {value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)}
    for secret in sorted(_from_config | from_environment, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, REDACTED)
    return _SECRET_TEXT.sub(REDACTED, text)


def _is_secret(name: str, value: Any) -> bool:
    return isinstance(value, str) and bool(value) and bool(_SECRET_NAME.search(name))
