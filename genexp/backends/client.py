"""A client for an OpenAI-compatible server: deadlines, retries and the secret key. Judges use it too."""

import asyncio
import json
import os
import random
import re
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal

from genexp.core import heartbeat, secrets
from genexp.core.errors import GenexpError, describe

Route = Literal["chat", "text"]
"""`/chat/completions` takes messages, and `/completions` takes a text to continue."""

_LOOPBACK_URL = re.compile(r"http://(localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1\])(:\d+)?(/|$)", re.IGNORECASE)
_STATUSES_ABOUT_THE_REQUEST = (400, 413, 422)
_STATUSES_TO_RETRY = (408, 409, 429)  # server errors are retried too
_FORBIDDEN = 403
_FIRST_SERVER_ERROR = 500
_LONGEST_WAIT_SECONDS = 60
_LARGEST_REPLY_BYTES = 32 * 2**20


class Unreachable(GenexpError):
    """The server failed, even when asked again."""

    @property
    def status(self) -> int | None:
        """The HTTP status of the last try, or None if no response came."""
        return getattr(self.__cause__, "status_code", None)


class Refused(GenexpError):
    """The server is up, but gives no completion for this request, such as one that is too long for it."""


class Unclear(GenexpError):
    """A failure that may be about one request or about the whole server."""


class Client:
    """Any number of threads may send requests. The caller keeps to `concurrency`, with backends/concurrency.py."""

    def __init__(self, base_url: str, *, api_key: str | None, concurrency: int, timeout: float, retries: int) -> None:
        import openai

        key = api_key or os.environ.get("OPENAI_API_KEY")
        secrets.remember(key, "api_key")
        # Clusters set `http_proxy`, and a proxy can't reach a server that listens on this machine alone.
        direct = openai.DefaultAsyncHttpxClient(trust_env=False) if _LOOPBACK_URL.match(base_url) else None
        # The library's timeout starts again with every byte, so a reply that trickles never reaches it. Only an
        # asynchronous request can be cancelled at a deadline, so the requests run on an event loop of their own.
        self._openai = openai.AsyncOpenAI(
            base_url=base_url, api_key=key or "none", timeout=None, max_retries=0, http_client=direct
        )
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_serve, args=(self._loop, self._openai), name="genexp-client", daemon=True).start()
        weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop).atexit = False
        self._timeout = timeout
        self._retries = retries
        self.concurrency = concurrency
        self.outage: str | None = None
        """Why the server is taken to be down. While the caller has this set, requests fail at once."""

    def models(self, **arguments: Any) -> list[dict[str, Any]]:
        """Return the server's list of models, each with an `id`. Raise `Unreachable` only if no response comes.

        Many servers have no such list, or keep it from keys that may only ask questions. Theirs is empty.
        """
        try:
            listing = json.loads(self._fetch(lambda: self._openai.models.with_streaming_response.list(**arguments)))
            entries = listing if isinstance(listing, list) else listing["data"]
            return [entry for entry in entries if isinstance(entry["id"], str)]
        except (Refused, Unclear, ValueError, LookupError, TypeError, RecursionError):
            return []
        except Unreachable as error:
            if error.status:
                return []
            raise

    def complete(self, route: Route, arguments: Mapping[str, Any], *, retry: bool = True) -> dict[str, Any]:
        """Return the completion, which has a first choice. `arguments` are those of the openai package's `create`.

        Raises `Refused`, `Unclear` or `Unreachable`.
        """
        endpoint: Any = self._openai.chat.completions if route == "chat" else self._openai.completions
        body = self._fetch(lambda: endpoint.with_streaming_response.create(**arguments), retry)
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            completion: dict[str, Any] = json.loads(body)
            choice = completion["choices"][0]
            if isinstance(choice["message"], dict) if route == "chat" else isinstance(choice["text"], str):
                return completion
        kind = "chat completion" if route == "chat" else "completion"
        raise Unclear(secrets.scrub(f"the reply is no {kind}: {body!r}")[:300])

    def _fetch(self, open_response: Callable[[], Any], retry: bool = True) -> bytes:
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
            except Unclear:
                raise
            except openai.APIStatusError as error:
                failure = error
                headers = error.response.headers
                status = error.status_code
                if status in _STATUSES_ABOUT_THE_REQUEST:
                    raise Refused(_message(error)) from None
                if status == _FORBIDDEN:
                    raise Unclear(_message(error)) from None
                if status < _FIRST_SERVER_ERROR and status not in _STATUSES_TO_RETRY:
                    raise Unreachable(_message(error)) from error
            except TimeoutError:
                failure = GenexpError(f"no complete reply within the `timeout` of {self._timeout:g} seconds")
            except (TypeError, UnicodeError) as error:  # the request can't be written
                raise Refused(_message(error)) from None
            except Exception as error:  # a connection that breaks in mid-reply raises the HTTP library's own errors
                failure = error
            if tries > self._retries or not retry:
                raise Unreachable(_message(failure)) from failure
            time.sleep(_seconds_before_retry(tries, headers))
        raise Unreachable(self.outage)


def _serve(loop: asyncio.AbstractEventLoop, client: Any) -> None:
    """Run the event loop until its `Client` is garbage-collected, then close the connections."""
    loop.run_forever()
    loop.run_until_complete(client.close())
    loop.close()


async def _read(open_response: Callable[[], Any], timeout: float) -> bytes:
    body = bytearray()
    async with asyncio.timeout(timeout), open_response() as response:
        async for chunk in response.iter_bytes():
            body += chunk
            if len(body) > _LARGEST_REPLY_BYTES:
                raise Unclear(f"the reply is larger than {_LARGEST_REPLY_BYTES:,} bytes")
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


def as_text(content: Any) -> str:
    """Return a message's content as text that can be saved. Parts that aren't text, such as reasoning, are left out."""
    if content is None:
        return ""
    if isinstance(content, list):
        return "".join(as_text(part) for part in content)
    if isinstance(content, dict) and "type" in content:
        return as_text(content.get("text")) if content["type"] in ("text", "output_text") else ""
    text = content if isinstance(content, str) else json.dumps(content)
    return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair, and UTF-8 can't


def _message(error: Exception) -> str:
    message = describe(error)
    # The openai package leaves out a body that isn't in OpenAI's form, such as FastAPI's {"detail": ...}.
    body = getattr(error, "body", None)
    if body and message.endswith(f"Error code: {getattr(error, 'status_code', '')}"):
        message += f" - {body}"
    return as_text(secrets.scrub(message))[:1000]
