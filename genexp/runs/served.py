"""A run whose model is behind a server: its settings, and whether it is complete. Importing this loads no torch."""

import dataclasses
from collections.abc import Mapping

from genexp.backends.server_settings import ServerSettings
from genexp.core.errors import SettingError
from genexp.core.settings import build
from genexp.evaluation.base import Evaluator, presentation_of
from genexp.evaluation.capabilities import HandlesFailedRequests, has
from genexp.evaluation.unanswered import FAILED, UNANSWERED_ROWS
from genexp.models.options import ModelSettings

SERVER_KEYS = tuple(field.name for field in dataclasses.fields(ServerSettings) if field.name != "name")


def server_of(model: ModelSettings) -> ServerSettings | None:
    """Return the server's settings, or None for a local model. A key of the one kind is refused with the other."""
    defaults = ModelSettings()
    chosen = {}
    for field in dataclasses.fields(model):
        value, default = getattr(model, field.name), getattr(defaults, field.name)
        if value != default and not (field.name == "lora" and value is False):
            chosen[field.name] = value
    if model.base_url is None:
        for name in chosen.keys() & set(SERVER_KEYS):
            raise SettingError(f"model.{name}", "is for a model behind a server, and needs model.base_url")
        return None
    for name in chosen:
        if name not in ("name", *SERVER_KEYS):
            raise SettingError(
                f"model.{name}",
                "is for a model that genexp loads, and can't be sent to model.base_url. "
                "Leave it out, and start the server as you need it",
            )
    return build(ServerSettings, chosen | {"name": model.name}, "model")


def has_failed_rows(evaluators: Mapping[str, Evaluator], logged: Mapping[str, float]) -> bool:
    """Whether another attempt could score more rows. An agent's task and a judge count their failures themselves."""
    for name, evaluator in evaluators.items():
        counts_failures = has(evaluator, HandlesFailedRequests) or FAILED in presentation_of(evaluator).no_score_when
        if logged.get(f"eval/{name}/{FAILED if counts_failures else UNANSWERED_ROWS}"):
            return True
    return False
