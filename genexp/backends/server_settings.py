"""The keys under `model` for a model behind a server. Importing this loads no torch."""

import importlib.util
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from genexp.core.errors import SettingError
from genexp.core.settings import Settings, convert

TRANSPORT_KEYS = ("extra_headers", "extra_query")
"""The keys of `request` that the openai package sends outside the body."""

# Fields of a request that genexp has to fill in itself, and what the user sets instead.
_RESERVED_FIELDS = {
    "model": "Set model.name",
    "messages": "They come from the evaluator's data",
    "prompt": "It comes from the evaluator's data",
    "tools": "Set the evaluator's data.tools",
    "n": "Set the evaluator's generate.num_return_sequences",
    "stream": "genexp reads whole replies",
    "echo": "genexp sets it where it needs likelihoods",
}


@dataclass(frozen=True, kw_only=True)
class ServerSettings(Settings):
    base_url: str
    name: str
    api_key: str | None = field(default=None, repr=False)
    concurrency: int = 8
    timeout: float = 600
    retries: int = 4
    request: dict[str, Any] = field(default_factory=dict)
    """More fields of each request. They replace genexp's own, and a null removes one."""
    tokenizer: str | None = None
    """Where the model's config and tokenizer are, which only likelihoods need. By default that is `name`."""
    cache_id: str | None = None
    """A name for the weights behind the server. Runs that give the same one share their replies."""

    def check(self) -> None:
        self.require_at_least(1, "concurrency", "timeout")
        self.require_at_least(0, "retries")
        try:
            url = urlsplit(self.base_url)
            is_url = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            is_url = False
        if not is_url:
            raise SettingError("base_url", "must be a URL such as http://localhost:8000/v1")
        if url.path.rstrip("/").endswith("/completions"):
            raise SettingError("base_url", "must end before /chat/completions or /completions, usually in /v1")
        if url.query:
            raise SettingError("base_url", "can't have a query. Put that in model.request.extra_query")
        for name in (*TRANSPORT_KEYS, "extra_body", "chat_template_kwargs"):
            convert(self.request.get(name), dict[str, Any] | None, f"request.{name}")
        for name, advice in _RESERVED_FIELDS.items():
            if name in self.body_fields:
                raise SettingError(f"request.{name}", f"can't be set here. {advice}")
        if self.body_fields.get("seed") is not None:
            raise SettingError("request.seed", "would make all of a row's samples alike. Set the run's `seed`")
        if not importlib.util.find_spec("openai"):
            raise SettingError("base_url", "needs the openai package. Install genexp with its `server` extra.")

    @property
    def body_fields(self) -> dict[str, Any]:
        """What `request` puts in the body. As with the openai package, such fields may stand under `extra_body`."""
        fields = {name: value for name, value in self.request.items() if name not in (*TRANSPORT_KEYS, "extra_body")}
        return fields | (self.request.get("extra_body") or {})

    @property
    def transport(self) -> dict[str, dict[str, str]]:
        """The headers and the query that `request` adds, as arguments of the openai package."""
        given = {name: self.request[name] for name in TRANSPORT_KEYS if self.request.get(name)}
        return {name: {key: str(value) for key, value in values.items()} for name, values in given.items()}
