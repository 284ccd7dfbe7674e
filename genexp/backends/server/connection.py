"""One model at one server: whether it answers, which software serves it, and sending it requests."""

import functools
import uuid
from contextlib import suppress
from typing import Any, NamedTuple

from genexp.backends.client import Client, Refused, Route, Unclear, Unreachable, as_text
from genexp.backends.server.bodies import Fields, Software
from genexp.backends.server_settings import ServerSettings
from genexp.core import secrets
from genexp.core.errors import GenexpError, unknown

TRIAL_TEXT = "Say OK."
OPEN_QUESTION = "Make up a story about a lighthouse, a prime number and a recipe."
TRIAL_TOKENS = 16
"""Some APIs refuse a lower limit."""

_FINGERPRINT_TOKENS = 32
_NO_SUCH_MODEL = "genexp: no such model"
_UNAUTHORISED, _NOT_FOUND = 401, 404


class Fingerprint(NamedTuple):
    """What a server shows of its weights. They have changed if this has, unless the server's arithmetic varies."""

    path: str
    """Where the weights were loaded from, which vLLM tells."""
    text: str
    """The greedy answer to a fixed question."""
    logprobs: list[float]
    """That answer's log-probabilities, if the server gives them."""
    is_exact: bool = False
    """Whether the server is known to repeat all this for the same weights."""


def trial_fields(route: Route, text: str = TRIAL_TEXT, tokens: int = TRIAL_TOKENS) -> Fields:
    prompt: Fields = {"messages": [{"role": "user", "content": text}]} if route == "chat" else {"prompt": text}
    return prompt | {"max_tokens": tokens, "temperature": 0}


class Connection:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.client = Client(
            settings.base_url,
            api_key=settings.api_key,
            concurrency=settings.concurrency,
            timeout=settings.timeout,
            retries=settings.retries,
        )
        self.trials: dict[Route, dict[str, Any]] = {}
        """For each route that has been opened, the completion of a trial request."""
        self._has_new_limit_field = "max_completion_tokens" in settings.body_fields

    def body(self, route: Route, fields: Fields) -> Fields:
        """Return a request's whole body, with the model's name and the user's `request`."""
        body = {"model": self.settings.name, **fields}
        if self._has_new_limit_field and route == "chat":
            body["max_completion_tokens"] = body.pop("max_tokens")
        own_fields = self.settings.body_fields
        body |= own_fields
        if fields.get("chat_template_kwargs"):  # A row's `template_args` add to those of all requests.
            shared = own_fields.get("chat_template_kwargs") or {}
            body["chat_template_kwargs"] = shared | fields["chat_template_kwargs"]
        return {name: value for name, value in body.items() if value is not None}

    def send(self, route: Route, body: Fields, *, retry: bool = True) -> dict[str, Any]:
        """Return the completion. The openai package passes `extra_body` on unchanged, over its own arguments."""
        required: Fields = {"messages": []} if route == "chat" else {"prompt": ""}
        arguments = {"model": "", **required, "extra_body": body, **self.settings.transport}
        return self.client.complete(route, arguments, retry=retry)

    def ask(self, route: Route, body: Fields) -> dict[str, Any]:
        """Return the first choice of a row's request. If the whole server has failed, later requests fail at once."""
        try:
            return dict(self.send(route, body)["choices"][0])
        except (Unclear, Unreachable) as error:
            # One row may crash or outlast the server's handler, while an outage fails all. A trial tells which it is.
            if not self.client.outage and not self.accepts(route, self.body(route, trial_fields(route)), retry=True):
                self.client.outage = self.client.outage or f"the server has stopped answering. {error}"
            raise

    def accepts(self, route: Route, body: Fields, *, retry: bool = False) -> bool:
        try:
            self.send(route, body, retry=retry)
        except GenexpError:
            return False
        return True

    def open(self, route: Route) -> None:
        """Raise unless the server has the model, and answers a trial request on this route."""
        if route in self.trials:
            return
        names = self._listed_names()
        try:
            completion = self._first_trial(route)
        except GenexpError as error:
            raise GenexpError(secrets.scrub(self._explain(route, error))) from None
        if names and self.settings.name not in names:
            # A list may leave out a model's aliases. But llama.cpp answers to any name, with the one model that it has.
            made_up_request = self.body(route, trial_fields(route)) | {"model": _NO_SUCH_MODEL}
            if self.accepts(route, made_up_request):
                raise GenexpError(self._unknown_name())
        self.trials[route] = completion

    @functools.cached_property
    def software(self) -> Software:
        """Call `open` first."""
        owners = {model.get("owned_by") for model in self._models}
        if "vllm" in owners:
            return "vllm"
        if "llamacpp" in owners:
            return "llamacpp"
        # `transformers serve` doesn't name itself, but it has its own way to refuse a field.
        route = next(iter(self.trials))
        try:
            self.send(route, self.body(route, trial_fields(route)) | {"top_k": 1})
        except GenexpError as error:
            if "Unexpected fields in the request" in str(error):
                return "transformers"
            if isinstance(error, Unreachable) and error.status is None:
                raise
        return "other"

    @property
    def listed(self) -> dict[str, Any]:
        """What the server's list says of the model, if anything."""
        return next((model for model in self._models if model["id"] == self.settings.name), {})

    def fingerprint(self) -> Fingerprint:
        route: Route = "text" if self.trials.keys() == {"text"} else "chat"
        self.open(route)
        body = self.body(route, trial_fields(route, OPEN_QUESTION, _FINGERPRINT_TOKENS))
        path = as_text(self.listed.get("root"))
        if body.get("temperature") != 0:  # The model can only sample, so its answers show nothing.
            return Fingerprint(path, "", [])
        # A prompt that comes from the server's prefix cache is rounded differently.
        if self.software == "llamacpp":
            body["cache_prompt"] = False
        elif self.software == "vllm":
            body["cache_salt"] = uuid.uuid4().hex
        is_exact = self.software in ("llamacpp", "transformers")
        for attempt in (body | {"logprobs": True if route == "chat" else 1}, body):
            with suppress(GenexpError):
                choice = self.send(route, attempt, retry=attempt is body)["choices"][0]
                return Fingerprint(path, all_text(choice), _logprobs_of_answer(choice), is_exact)
        return Fingerprint(path, "", [])

    @functools.cached_property
    def _models(self) -> list[dict[str, Any]]:
        try:
            return self.client.models(**self.settings.transport)
        except GenexpError as error:
            message = f"model.base_url: the server at {self.settings.base_url} doesn't answer. {error}"
            raise GenexpError(secrets.scrub(message)) from None

    def _listed_names(self) -> list[str]:
        return [name for model in self._models for name in (model["id"], *(model.get("aliases") or ()))]

    def _first_trial(self, route: Route) -> dict[str, Any]:
        try:
            return self.send(route, self.body(route, trial_fields(route)))
        except Refused as error:
            if "max_completion_tokens" not in str(error):
                raise
        self._has_new_limit_field = True  # OpenAI's reasoning models know the limit only by this name.
        return self.send(route, self.body(route, trial_fields(route)))

    def _explain(self, route: Route, error: GenexpError) -> str:
        """Return why the trial failed, starting with the key that is to blame."""
        settings, status = self.settings, error.status if isinstance(error, Unreachable) else None
        if status == _UNAUTHORISED:
            return f"model.api_key: the server refuses the key, which is by default OPENAI_API_KEY. {error}"
        if isinstance(error, Unreachable) and status is None:
            return f"model.base_url: the server at {settings.base_url} doesn't answer. {error}"
        if self._models and settings.name not in self._listed_names():
            return f"{self._unknown_name()} {error}"
        if settings.body_fields and self.accepts(route, {"model": settings.name, **trial_fields(route)}):
            return f"model.request: the server refuses it. {error}"
        without_temperature = self.body(route, trial_fields(route) | {"temperature": None})
        if isinstance(error, Refused) and self.accepts(route, without_temperature):
            advice = "To take its own sampling, set model.request.temperature=null."
            return f"the server refuses greedy decoding. {advice} {error}"
        other_route: Route = "text" if route == "chat" else "chat"
        if self.accepts(other_route, self.body(other_route, trial_fields(other_route))):
            if route == "text":
                return f"these rows are plain texts, and the server takes only messages. Set `chat: true`. {error}"
            return f"these rows are messages, and the server only continues texts. Has it a chat template? {error}"
        hint = " It usually ends in /v1." if status == _NOT_FOUND and not self._models else ""
        return f"model.base_url: the server at {settings.base_url} refuses a trial of {settings.name!r}.{hint} {error}"

    def _unknown_name(self) -> str:
        problem = unknown("model", self.settings.name, set(self._listed_names()))
        return f"model.name: at {secrets.scrub(self.settings.base_url)}, {problem}"


def all_text(choice: dict[str, Any]) -> str:
    message = choice.get("message") or {"content": choice.get("text")}
    return "".join(as_text(message.get(key)) for key in ("reasoning_content", "reasoning", "content"))


def _logprobs_of_answer(choice: dict[str, Any]) -> list[float]:
    """The two routes list them in different ways."""
    with suppress(LookupError, TypeError, ValueError):
        return [float(token["logprob"]) for token in choice["logprobs"]["content"]]
    with suppress(LookupError, TypeError, ValueError):
        return [float(logprob) for logprob in choice["logprobs"]["token_logprobs"]]
    return []
