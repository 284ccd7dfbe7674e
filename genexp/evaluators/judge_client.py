"""Asking a judge: one conversation, one text in reply. Replies are cached across runs, by the server and request."""

import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

from genexp.backends.client import Client, Unclear, as_text
from genexp.backends.client import Refused as Refused
from genexp.backends.client import Unreachable as Unreachable
from genexp.backends.reply_cache import ReplyCache
from genexp.core.errors import GenexpError, SettingError
from genexp.data.cache import cache_folder

_TRIAL = [{"role": "user", "content": "Say OK."}]


class ChatClient(Client):
    """Once a request has used up its retries, the server is taken to be down, and later ones fail at once."""

    def __init__(
        self,
        base_url: str,
        request: Mapping[str, Any],
        *,
        api_key: str | None,
        concurrency: int,
        timeout: float,
        retries: int,
        cache_name: str,
    ) -> None:
        if not importlib.util.find_spec("openai"):
            raise SettingError("type", "needs the openai package. Install genexp with its `judge` extra.")
        super().__init__(base_url, api_key=api_key, concurrency=concurrency, timeout=timeout, retries=retries)
        self._base_url = base_url.rstrip("/")
        self._request = dict(request)
        self._cache = ReplyCache(cache_folder(cache_name))

    def check(self) -> None:
        """Raise unless the server answers a trial request with these settings.

        The trial's reply may come from the cache only if the list of models shows that the server is still up.
        """
        try:
            if any(model["id"] == self._request["model"] for model in self.models()):
                self.ask(_TRIAL)
            else:
                self._ask_the_server(_TRIAL)
        except GenexpError as error:
            self.outage = str(error)
            raise

    def ask(self, messages: list[Any], is_usable: Callable[[str], bool] = bool) -> str:
        """Return the reply's text, or raise `Refused` or `Unreachable`.

        Only a reply that `is_usable` is cached, or taken from the cache.
        """
        request = [self._base_url, self._request | {"messages": messages}]
        reply = self._cache.reply(
            request, lambda: self._ask_the_server(messages), lambda reply: is_usable(as_text(reply))
        )
        return as_text(reply)

    def _ask_the_server(self, messages: list[Any]) -> str:
        try:
            return self._completion_text(messages)
        except Unclear as error:
            # A filter may block one text, while a revoked key blocks all. A harmless request tells which it is.
            if messages is not _TRIAL and self._answers_the_trial():
                raise Refused(str(error)) from None
            self.outage = str(error)
        except Unreachable as error:
            self.outage = str(error)
        raise Unreachable(self.outage)

    def _answers_the_trial(self) -> bool:
        try:
            self._completion_text(_TRIAL)
        except GenexpError:
            return False
        return True

    def _completion_text(self, messages: list[Any]) -> str:
        message = self.complete("chat", self._request | {"messages": messages})["choices"][0]["message"]
        try:
            return as_text(message.get("content"))
        except RecursionError:
            raise Unclear("the reply's content is nested too deeply to read") from None
