"""What `evaluate --serve` makes of a run's config. A server's scores get evaluators of their own, such as `dev_served`.

A server has its own kernels, precision and handling of the chat template. Under another name, its scores can't join
the curve of the local model's, and every table shows whose they are.
"""

import os
from collections.abc import Collection
from typing import Any, TypedDict

from genexp.backends.server_settings import ServerSettings
from genexp.core.errors import SettingError, under_key
from genexp.evaluation.registry import SERVED_SUFFIX
from genexp.runs.added_scores import AddedScores

_CLIENT_KEYS = ("api_key", "concurrency", "timeout", "retries", "request")


class Serving(TypedDict):
    """What the rank needs beside the config."""

    command: list[str]
    environment: dict[str, str]
    """The user's own. The rank's hides the GPUs, and has variables that would make the server look for peers."""
    client: dict[str, Any]
    """The overrides of `model` that say how to ask the server."""
    evaluators: dict[str, str]
    """For each name that scores are recorded under, the evaluator's name in the config."""
    added: list[str]
    """Those of the recorded names whose evaluator is new."""


def without_client_settings(values: dict[str, Any], base: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return (the config, the keys that were taken out of its `model`). They are no change to the run's model."""
    model, runs_model = values.get("model", {}), base.get("model", {})
    client = {key: model[key] for key in _CLIENT_KEYS if model.get(key) not in (None, runs_model.get(key))}
    with under_key("model"):
        ServerSettings(base_url="http://127.0.0.1/v1", name="checked", **client)
    return values | {"model": {key: value for key, value in model.items() if key not in client}}, client


def for_server(
    values: dict[str, Any], names: Collection[str], record: AddedScores, command: list[str], client: dict[str, Any]
) -> tuple[dict[str, Any], Serving]:
    """Return the config with the evaluators in `names` renamed, and set for one rank that leaves the GPUs alone."""
    on_record = record.run.config().get("eval", {}) | record.configs()
    local_names = {name for name, settings in on_record.items() if settings and name not in record.served()}
    evaluators = {}
    for name in names:
        says_so_already = name.endswith("served") and name not in local_names
        served_name = name if says_so_already else name + SERVED_SUFFIX
        if served_name in local_names or served_name in evaluators:
            raise SettingError(
                f"eval.{name}", f"its server's scores would be called {served_name}, which is taken. Set it to null."
            )
        evaluators[served_name] = name
    serving: Serving = {
        "command": command,
        "environment": dict(os.environ),
        "client": client,
        "evaluators": evaluators,
        "added": [served_name for served_name, name in evaluators.items() if name not in local_names],
    }
    changes = {
        "eval": {served_name: values["eval"][name] for served_name, name in evaluators.items()},
        "launch": values.get("launch", {}) | {"device": "cpu", "nproc": 1},
        "fsdp": {"strategy": "none"},
    }
    return values | changes, serving
