"""A server's replies on disk, so that none is paid for twice."""

import hashlib
import json
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from genexp.core import files


class ReplyCache:
    """Any number of threads and processes may share a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Identical requests take the same lock, so that the later ones find the first one's reply in the cache.
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def reply(self, request: Any, ask: Callable[[], Any], is_usable: Callable[[Any], bool]) -> Any:
        """Return the saved reply to the request, or else call `ask`. Only one that `is_usable` is kept or reused."""
        key = digest(request)
        path = self.folder / key[:2] / f"{key}.json"
        with self._locks[key]:
            with suppress(files.DamagedError):
                cached = files.read_json(path)
                if is_usable(cached):
                    return cached
            reply = ask()
            if is_usable(reply):
                files.write_text(path, json.dumps(reply), contended=True)
            return reply


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
