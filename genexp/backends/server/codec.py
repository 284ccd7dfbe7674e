"""Checking, before any row is sent, that the server can carry an evaluator's requests and does read them."""

import functools
import logging
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from genexp.backends.client import Route
from genexp.backends.concurrency import own_turn
from genexp.backends.server import bodies
from genexp.backends.server.bodies import Fields
from genexp.backends.server.connection import (
    OPEN_QUESTION,
    TRIAL_TEXT,
    TRIAL_TOKENS,
    Connection,
    all_text,
    trial_fields,
)
from genexp.backends.server.replies import echoed_logprobs
from genexp.codecs.codec import Codec
from genexp.codecs.messages import MessageCodec, MessageRequest
from genexp.core.errors import GenexpError, SettingError
from genexp.core.requests import Generate
from genexp.data.chat_rows import IMAGE_COLUMNS
from genexp.data.loading import with_default_columns
from genexp.data.spec import DataSpec
from genexp.models.blueprint import open_model
from genexp.models.options import ModelSettings

log = logging.getLogger(__name__)

_TRIAL_TOOL = {
    "type": "function",
    "function": {"name": "clock", "description": "Tell the time.", "parameters": {"type": "object", "properties": {}}},
}
_ECHOED_TEXT = "The ferry leaves Oban at 10:45, unless it's stormy."
_FEWEST_ECHOED_TOKENS = 8
# Half precision moves a log-probability by less than this, and another tokenizer's ids by far more.
_LOGPROB_TOLERANCE = 0.5
_NEEDS_TOKENS = "the server tokenises the prompts, so genexp can't follow it"
_NO_LIKELIHOODS = (
    "needs log-likelihoods, and the server at model.base_url doesn't return a prompt's log-probabilities "
    "(/completions with `echo` and `logprobs`). vLLM does. Use that, a local model, or an evaluator that generates."
)


class ServerCodec(MessageCodec):
    known_counts = {"too_long": 0, "failed": 0.0}

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._checked: set[Hashable] = set()

    def checked_data(self, spec: DataSpec) -> DataSpec:
        for name in ("max_length", "too_long", "source_language", "target_language"):
            default = getattr(DataSpec, name)
            if getattr(spec, name) != default:
                advice = f"Set it to {default or 'null'}. A row that is too long for the server counts as failed"
                raise SettingError(f"data.{name}", f"{_NEEDS_TOKENS}. {advice}")
        # As a local vision model does, the server gets any images that a conversation's row has.
        return with_default_columns(spec, {"image": IMAGE_COLUMNS[:2]}) if spec.messages else spec

    def check(self, request: MessageRequest, options: Generate) -> None:
        bodies.check_image_tags(request)
        if _kind_of(request, options) not in self._checked:
            with own_turn(self._connection.client):
                self.check_on_this_rank(request, options)

    def check_on_this_rank(self, request: MessageRequest, options: Generate) -> None:
        """Send trials for the first request of each kind."""
        kind, route = _kind_of(request, options), bodies.route_of(request)
        if kind in self._checked:
            return
        self._connection.open(route)
        self.decoding_fields(options, route, seed=0)  # This raises for a setting that the server has no field for.
        shortest = options.min_new_tokens and min(options.min_new_tokens, TRIAL_TOKENS)
        brief = replace(options, max_new_tokens=TRIAL_TOKENS, min_new_tokens=shortest)
        fields = trial_fields(route) | self.decoding_fields(brief, route, seed=0)
        if fields != trial_fields(route):
            self._try(route, fields, "generate")
        if options.do_sample and self._connection.software == "other" and not self._samples(route):
            log.warning("The server gives its greedy answer at temperature 1 too, so it may not be sampling.")

        if request.tools and not self._reads_tools(request):
            log.warning("%s has tools, which the server's chat template doesn't show to the model.", request.origin)
        arguments = {"chat_template_kwargs": dict(request.template_args)}
        if request.template_args and not self._reads(arguments, "data.template_args"):
            log.warning(
                "%s: `template_args` leaves the server's prompt as long as it is without. Unless %s is the "
                "template's default, the server may be ignoring it.",
                request.origin,
                dict(request.template_args),
            )
        if request.images:
            self._check_images(request)
        self._checked.add(kind)

    def decoding_fields(self, options: Generate, route: Route, seed: int) -> Fields:
        """Plain greedy decoding is the same on every server, which spares finding out which one this is."""
        is_standard = not (options.do_sample or options.repetition_penalty or bodies.extensions_needed(options))
        return bodies.decoding_fields(options, route, "other" if is_standard else self._connection.software, seed)

    def for_likelihoods(self) -> Codec:
        with own_turn(self._connection.client):
            return self._token_codec

    def likelihood_body(self, prompt: str | list[int]) -> Fields:
        """Many servers refuse to generate no token at all. These fields win over the user's `request`."""
        fields = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
        return self._connection.body("text", fields) | fields

    def _samples(self, route: Route) -> bool:
        """A server may ignore the temperature, and then pass@k would silently be that of one answer."""
        greedy = trial_fields(route, OPEN_QUESTION)
        trials = [greedy, *(greedy | {"temperature": 1, "seed": seed} for seed in (1, 2))]
        return len({all_text(self._try(route, fields, "generate")["choices"][0]) for fields in trials}) > 1

    def _reads_tools(self, request: MessageRequest) -> bool:
        """If the server refuses only this row's tools, that is this row's failure."""
        try:
            return self._reads({"tools": list(request.tools or ())}, "data.tools")
        except SettingError:
            return self._reads({"tools": [_TRIAL_TOOL]}, "data.tools")

    def _check_images(self, request: MessageRequest) -> None:
        with_image = MessageRequest(text=TRIAL_TEXT, images=request.images[:1], origin=request.origin)
        if not self._reads(bodies.prompt_fields(with_image), "data.image"):
            raise SettingError("data.image", "the server drops images, as its prompt is no longer with one")
        if not request.messages:
            log.warning("%s has an image, so its prompt goes to the server as a user's message.", request.origin)

    def _reads(self, fields: Fields, key: str) -> bool:
        """Return False if these fields leave the trial's prompt at the same length, by the server's own count."""
        plain_length = _prompt_length(self._connection.trials["chat"])
        if _prompt_length(self._try("chat", trial_fields("chat") | fields, key)) != plain_length:
            return True
        longer_trial = self._try("chat", trial_fields("chat", f"{TRIAL_TEXT} {TRIAL_TEXT}"), key)
        counts_tokens = _prompt_length(longer_trial) != plain_length
        return not counts_tokens

    def _try(self, route: Route, fields: Fields, key: str) -> dict[str, Any]:
        try:
            return self._connection.send(route, self._connection.body(route, fields))
        except GenexpError as error:
            raise SettingError(key, f"the server refuses a trial request with it. {error}") from None

    @functools.cached_property
    def _token_codec(self) -> Codec:
        """The model's own codec, so that the server scores the very tokens that a local model would."""
        connection = self._connection
        try:
            connection.open("text")
        except GenexpError:
            connection.open("chat")  # If this fails too, its error is the one to mend.
            raise GenexpError(_NO_LIKELIHOODS) from None
        of_text = self._echo(_ECHOED_TEXT)
        if len(of_text) < _FEWEST_ECHOED_TOKENS:
            raise GenexpError(_NO_LIKELIHOODS)

        name = connection.settings.tokenizer or connection.settings.name
        advice = "Set model.tokenizer to the hub id or the folder of the model that is served"
        try:
            codec = open_model(ModelSettings(name=name)).codec
        except SettingError as error:
            raise GenexpError(f"needs the model's tokenizer for log-likelihoods. {advice}: {error.problem}") from None
        of_ids = self._echo(codec.tokenize(_ECHOED_TEXT, special=True))
        # The last token is a generated one.
        if len(of_ids) != len(of_text) or not np.allclose(of_ids[:-1], of_text[:-1], rtol=0, atol=_LOGPROB_TOLERANCE):
            raise GenexpError(f"the server doesn't score the token ids of {name} as it scores their text. {advice}.")

        # A scored text has one token more than the model reads, and the server then generates another.
        server_limit = connection.listed.get("max_model_len")
        if isinstance(server_limit, int):
            codec.positions = min(codec.positions or server_limit, server_limit - 2)
        return codec

    def _echo(self, prompt: str | list[int]) -> list[float]:
        """Return the prompt's log-probabilities, or none if the server has none."""
        try:
            choice = self._connection.send("text", self.likelihood_body(prompt))["choices"][0]
        except GenexpError as error:
            if isinstance(prompt, str):
                raise GenexpError(f"{_NO_LIKELIHOODS} {error}") from None
            return []
        return [logprob for logprob, _ in echoed_logprobs(choice)]


def _kind_of(request: MessageRequest, options: Generate) -> Hashable:
    return bodies.route_of(request), options, bool(request.tools), bool(request.images), *request.template_args


def _prompt_length(completion: dict[str, Any]) -> Any:
    usage = completion.get("usage")
    return usage.get("prompt_tokens") if isinstance(usage, dict) else None
