"""Which of a server's earlier replies a run may use.

A URL and a name don't say which weights answer: the next checkpoint may be served under both. So replies belong to one
evaluation, and last until it has an answer to every row. A note beside them says which evaluation that is.
"""

import logging
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

import numpy as np

from genexp.backends.reply_cache import digest
from genexp.backends.server.backend import ServerBackend, forget_replies, replies_folder
from genexp.core import files, secrets
from genexp.data.cache import cache_folder
from genexp.runs.config import RunConfig
from genexp.runs.folder import RunFolder
from genexp.tracking import console

log = logging.getLogger(__name__)

_NOTE_NAME = "evaluation.json"
# A hosted model's greedy answers drift apart after a while, so a resume compares only how they start.
_CHARACTERS_COMPARED_ON_RESUME = 40
_LOGPROB_TOLERANCE = 1e-4


class _Note(TypedDict):
    cache_id: str
    run: str
    evaluation: str
    """A hash of the URL, the model's name, the seed and the evaluators' configs."""
    path: str
    text: str
    logprobs: list[float]
    """These three are from the server's `Fingerprint`."""


def claim_replies(backend: ServerBackend, config: RunConfig, run: RunFolder) -> str:
    """Return the `cache_id` for this run: that of the unfinished evaluation which it continues, or else a new one."""
    settings = backend.connection.settings
    evaluation = [settings.base_url, settings.name, config.seed, secrets.redact(config.eval)]
    path, text, logprobs, is_exact = backend.connection.fingerprint()
    note: _Note = {
        "cache_id": uuid.uuid4().hex,
        "run": str(run.path.resolve()),
        "evaluation": digest(evaluation),
        "path": path,
        "text": text,
        "logprobs": logprobs,
    }
    for earlier in _notes():
        is_resumed = bool(config.resume) and earlier["run"] == note["run"]
        if is_resumed:
            continues = _show_same_weights(earlier, note) if is_exact else _may_be_same_weights(earlier, note)
        else:
            continues = _is_same_command(earlier, note) and _show_same_weights(earlier, note)
        if continues:
            console.say("Going on with the replies of an unfinished evaluation.")
            note["cache_id"] = earlier["cache_id"]
            break
        if earlier["run"] == note["run"]:
            if is_resumed:
                log.warning("The server answers differently than when this run began, so every row is asked again.")
            forget_replies(earlier["cache_id"])
    files.write_json(replies_folder(note["cache_id"]) / _NOTE_NAME, note)
    return note["cache_id"]


def _notes() -> list[_Note]:
    """Return the notes of all unfinished evaluations, the newest first."""
    notes = []
    for path in cache_folder("replies").glob(f"*/{_NOTE_NAME}"):
        with suppress(files.DamagedError, OSError):  # Another run may have finished meanwhile.
            notes.append((os.path.getmtime(path), files.read_json(path)))
    return [note for _, note in sorted(notes, key=lambda pair: pair[0], reverse=True)]


def _may_be_same_weights(earlier: _Note, now: _Note) -> bool:
    """Who resumes a run says that its model is the same. That holds unless the server plainly shows another."""
    start = slice(_CHARACTERS_COMPARED_ON_RESUME)
    return earlier["path"] == now["path"] and earlier["text"][start] == now["text"][start]


def _show_same_weights(earlier: _Note, now: _Note) -> bool:
    if not now["text"] or (earlier["path"], earlier["text"]) != (now["path"], now["text"]):
        return False
    return len(earlier["logprobs"]) == len(now["logprobs"]) and np.allclose(
        earlier["logprobs"], now["logprobs"], rtol=0, atol=_LOGPROB_TOLERANCE
    )


def _is_same_command(earlier: _Note, now: _Note) -> bool:
    """A run that is still going keeps its replies to itself."""
    if earlier["evaluation"] != now["evaluation"]:
        return False
    return earlier["run"] == now["run"] or not RunFolder(Path(earlier["run"])).is_locked()
