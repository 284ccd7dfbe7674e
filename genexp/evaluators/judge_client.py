"""A client for an OpenAI-compatible server: deadlines, retries, a cache and the secret key."""

import asyncio
import hashlib
import json
import os
import random
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from genexp.core import files, heartbeat, secrets
from genexp.core.errors import GenexpError, SettingError, describe
from genexp.data.cache import cache_folder

_TRIAL = [{"role": "user", "content": "Say OK."}]
_STATUSES_ABOUT_THE_REQUEST = (400, 413, 422)
_STATUSES_TO_RETRY = (408, 409, 429)  # server errors are retried too
_FORBIDDEN = 403
_FIRST_SERVER_ERROR = 500
_LONGEST_WAIT_SECONDS = 60
_LARGEST_REPLY_BYTES = 32 * 2**20


class Unreachable(GenexpError):
    """The server failed, even when asked again."""


class Refused(GenexpError):
    """The server is up, but gives no completion for this request, such as one that is too long for it."""


class _Unclear(GenexpError):
    """A failure that may be about one request or about the whole server."""


class ChatClient:
    """Any number of threads may call `ask`. The caller keeps to `concurrency`, with evaluation/server_limits.py."""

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
        try:
            import openai
        except ImportError:
            raise SettingError("type", "needs the openai package. Install genexp with its `judge` extra.") from None
        key = api_key or os.environ.get("OPENAI_API_KEY")
        secrets.remember(key, "api_key")
        # The library's timeout starts again with every byte, so a reply that trickles never reaches it. Only an
        # asynchronous request can be cancelled at a deadline, so the requests run on an event loop of their own.
        self._openai = openai.AsyncOpenAI(base_url=base_url, api_key=key or "none", timeout=None, max_retries=0)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_serve, args=(self._loop, self._openai), name="genexp-client", daemon=True).start()
        weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop).atexit = False
        self._base_url = base_url
        self._request = dict(request)
        self._cache_name = cache_name
        self._timeout = timeout
        self._retries = retries
        # Identical requests take the same lock, so that the later ones find the first one's reply in the cache.
        self._locks_by_request: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self.concurrency = concurrency
        self.outage: str | None = None
        """Why the server is taken to be down. Once a request has used up its retries, later ones fail at once."""

    def check(self) -> None:
        """Raise unless the server answers a trial request with these settings.

        The trial's reply may come from the cache only if the list of models shows that the server is still up.
        """
        try:
            if self._lists_the_model():
                self.ask(_TRIAL)
            else:
                self._complete(_TRIAL)
        except GenexpError as error:
            self.outage = str(error)
            raise

    def ask(self, messages: list[Any], is_usable: Callable[[str], bool] = bool) -> str:
        """Return the reply's text, or raise `Refused` or `Unreachable`.

        Only a reply that `is_usable` is cached, or taken from the cache.
        """
        identity = json.dumps([self._base_url.rstrip("/"), self._request | {"messages": messages}], sort_keys=True)
        key = hashlib.sha256(identity.encode()).hexdigest()
        path = cache_folder(self._cache_name) / key[:2] / f"{key}.json"
        with self._locks_by_request[key]:
            with suppress(files.DamagedError):
                cached = _as_text(files.read_json(path))
                if is_usable(cached):
                    return cached
            reply = self._complete(messages)
            if is_usable(reply):
                files.write_text(path, json.dumps(reply), contended=True)
            return reply

    def _lists_the_model(self) -> bool:
        try:
            body = self._fetch(self._openai.models.with_streaming_response.list)
        except (Refused, _Unclear):
            return False
        except Unreachable as error:
            # Many servers have no such list, or keep it from keys that may only ask questions.
            if hasattr(error.__cause__, "status_code"):
                return False
            raise
        return f'"{self._request["model"]}"'.encode() in body

    def _complete(self, messages: list[Any]) -> str:
        try:
            return self._completion_text(messages)
        except _Unclear as error:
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
        create: Any = self._openai.chat.completions.with_streaming_response.create
        body = self._fetch(lambda: create(**self._request | {"messages": messages}))
        try:
            return _as_text(json.loads(body)["choices"][0]["message"].get("content"))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise _Unclear(secrets.scrub(f"the reply is no chat completion: {body!r}")[:300]) from None

    def _fetch(self, open_response: Callable[[], Any]) -> bytes:
        """Return a response's body. Each try has `timeout` seconds in all."""
        import openai

        tries = 0
        while not self.outage:
            heartbeat.beat()
            tries += 1
            headers: Mapping[str, str] = {}
            failure: Exception
            try:
                return asyncio.run_coroutine_threadsafe(_read(open_response, self._timeout), self._loop).result()
            except _Unclear:
                raise
            except openai.APIStatusError as error:
                failure = error
                headers = error.response.headers
                status = error.status_code
                if status in _STATUSES_ABOUT_THE_REQUEST:
                    raise Refused(_message(error)) from None
                if status == _FORBIDDEN:
                    raise _Unclear(_message(error)) from None
                if status < _FIRST_SERVER_ERROR and status not in _STATUSES_TO_RETRY:
                    raise Unreachable(_message(error)) from error
            except TimeoutError:
                failure = GenexpError(f"no complete reply within the `timeout` of {self._timeout:g} seconds")
            except (TypeError, UnicodeError) as error:  # the request can't be written
                raise Refused(_message(error)) from None
            except Exception as error:  # a connection that breaks in mid-reply raises the HTTP library's own errors
                failure = error
            if tries > self._retries:
                raise Unreachable(_message(failure)) from failure
            time.sleep(_seconds_before_retry(tries, headers))
        raise Unreachable(self.outage)


def _serve(loop: asyncio.AbstractEventLoop, client: Any) -> None:
    """Run the event loop until its `ChatClient` is garbage-collected, then close the connections."""
    loop.run_forever()
    loop.run_until_complete(client.close())
    loop.close()


async def _read(open_response: Callable[[], Any], timeout: float) -> bytes:
    body = bytearray()
    async with asyncio.timeout(timeout), open_response() as response:
        async for chunk in response.iter_bytes():
            body += chunk
            if len(body) > _LARGEST_REPLY_BYTES:
                raise _Unclear(f"the reply is larger than {_LARGEST_REPLY_BYTES:,} bytes")
    return bytes(body)


def _seconds_before_retry(tries: int, headers: Mapping[str, str]) -> float:
    """Return the wait that the server asks for, or else exponential backoff with jitter."""
    for header, seconds_per_unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            seconds = float(headers[header]) * seconds_per_unit
            if seconds > 0:
                return min(seconds, _LONGEST_WAIT_SECONDS)
    backoff = 2.0 ** min(tries - 2, 3)  # 0.5, 1, 2, 4, and from then on 8 seconds
    return backoff * random.Random().uniform(0.75, 1)


def _as_text(content: Any) -> str:
    """Return a message's content as text that can be saved. Parts that aren't text, such as reasoning, are left out."""
    if content is None:
        return ""
    if isinstance(content, list):
        return "".join(_as_text(part) for part in content)
    if isinstance(content, dict) and "type" in content:
        return _as_text(content.get("text")) if content["type"] in ("text", "output_text") else ""
    text = content if isinstance(content, str) else json.dumps(content)
    return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair, and UTF-8 can't


def _message(error: Exception) -> str:
    return _as_text(secrets.scrub(describe(error)))[:1000]
