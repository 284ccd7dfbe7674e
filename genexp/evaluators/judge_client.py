"""Asking an OpenAI-compatible server, at most once for the same question."""

import hashlib
import json
import os
import threading
from collections import defaultdict
from contextlib import suppress
from typing import Any

from genexp.core import files, secrets
from genexp.core.errors import GenexpError, SettingError, describe
from genexp.data.cache import cache_folder


class Unreachable(GenexpError):
    """The server failed, even when asked again."""


class Refused(GenexpError):
    """The server won't take this request, such as one that is too long for it."""


class JudgeClient:
    def __init__(
        self, base_url: str, api_key: str | None, timeout: float, retries: int, request: dict[str, Any]
    ) -> None:
        try:
            import openai
        except ImportError:
            raise SettingError(
                "type", "a judge needs the openai package. Install genexp with its `judge` extra."
            ) from None
        key = api_key or os.environ.get("OPENAI_API_KEY")
        secrets.remember(key, "api_key")
        self._client = openai.OpenAI(base_url=base_url, api_key=key or "none", timeout=timeout, max_retries=retries)
        self._base_url, self._request = base_url, request
        self._turns: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self.outage: str | None = None
        """Once one request has used up its retries, the others don't wait for theirs."""

    def check(self) -> None:
        """Only a question shows that the server takes these settings. The list of models shows that it is still up."""
        import openai

        trial, is_listed = [{"role": "user", "content": "Say OK."}], False
        try:
            with suppress(openai.NotFoundError, openai.InternalServerError):  # not every server has that list
                is_listed = f'"{self._request["model"]}"' in self._client.models.with_raw_response.list().text
            if is_listed:
                self.ask(trial)
            else:
                self._send(self._request | {"messages": trial})
        except (openai.OpenAIError, GenexpError) as error:
            raise SettingError(
                "base_url", secrets.scrub(f"the judge at {self._base_url} doesn't answer. {describe(error)}")
            ) from None

    def ask(self, messages: list[Any]) -> str:
        request = self._request | {"messages": messages}
        key = hashlib.sha256(json.dumps([self._base_url.rstrip("/"), request], sort_keys=True).encode()).hexdigest()
        path = cache_folder("judge") / key[:2] / f"{key}.json"
        with self._turns[key]:
            with suppress(files.DamagedError):
                return str(files.read_json(path))
            if reply := self._send(request):  # an empty one may be the server's passing fault
                files.write_text(path, json.dumps(reply), contended=True)
            return reply

    def _send(self, request: dict[str, Any]) -> str:
        import openai

        if self.outage:
            raise Unreachable(self.outage)
        try:
            return self._client.chat.completions.create(**request).choices[0].message.content or ""
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            raise Refused(secrets.scrub(describe(error))) from None
        except (openai.OpenAIError, ValueError, AttributeError, LookupError, TypeError) as error:  # or not a completion
            self.outage = secrets.scrub(describe(error))
            raise Unreachable(self.outage) from None
