"""lm-eval's requests, which it calls instances: as tokens, split and cut as by its `HFLM`, or as messages."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from genexp.codecs.chat.template import Conversation
from genexp.codecs.messages import MessageCodec, MessageRequest
from genexp.core.errors import GenexpError, SettingError, under_key
from genexp.core.requests import IGNORED_LABEL, Encoded, Generate
from genexp.core.settings import build
from genexp.data.example import Example

if TYPE_CHECKING:
    from genexp.codecs.codec import Codec

_DEFAULT_CONTEXT_LENGTH = 2048
_DEFAULT_TOP_K = 50  # lm-eval samples with transformers' default
_ONLY_FOR_SAMPLING = ("temperature", "top_k", "top_p")


class Request(NamedTuple):
    encoded: Encoded | MessageRequest
    instance: int
    """Which of its document's instances this is, or is a window of."""
    options: Generate | None = None
    """How to generate, or None to ask for a log-likelihood."""


class Tokeniser:
    def __init__(self, codec: "Codec", chat: bool, template_args: dict[str, Any], generate: dict[str, Any]) -> None:
        self._codec = codec
        self._chat = chat
        self._template_args = template_args
        self._generate_overrides = generate
        self._context_length = codec.context_length or _DEFAULT_CONTEXT_LENGTH
        tokenizer = codec.tokenizer
        self._start_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self._start_text = tokenizer.decode(self._start_id)
        self._cached_tokens = functools.lru_cache(maxsize=4)(self._tokens)  # a document's choices share their context

    def chat_text(self, messages: Sequence[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Apply the chat template. With no generation prompt, the last message is the start of the answer."""
        answer_start = ""
        if not add_generation_prompt:
            answer_start = messages[-1]["content"]
            messages = messages[:-1]
        conversation = Conversation(tuple(messages), "lm-eval's prompt", arguments=self._template_args)
        return self._codec.chat.served(conversation).context + answer_start

    def requests(self, example: Example, instances: Sequence[Any]) -> Iterator[Request]:
        for number, instance in enumerate(instances):
            if instance.request_type == "loglikelihood":
                context, continuation = self._tokenise_pair(*instance.args)
                yield Request(self._encode_for_likelihood(example, context, continuation), number)
            elif instance.request_type == "loglikelihood_rolling":
                for context, continuation in self._windows(instance.args[0]):
                    yield Request(self._encode_for_likelihood(example, context, continuation), number)
            else:
                with under_key(example.origin):
                    options = _generate_options(instance.args[1], instance.repeats, self._generate_overrides)
                yield Request(self._encode_prompt(example, instance.args[0], options.max_new_tokens), number, options)

    def _tokens(self, text: str) -> list[int]:
        return self._codec.tokenize(text, special=not text.startswith(self._start_text))

    def _tokenise_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Return the ids of both. Whitespace at the end of the context counts as part of the continuation."""
        if not context:
            ids = self._codec.tokenize(continuation)
            if ids[:1] == [self._start_id]:
                ids = ids[1:]
            return [self._start_id], ids
        context_ids = self._cached_tokens(context.rstrip())
        return context_ids, self._tokens(context + continuation)[len(context_ids) :]

    def _windows(self, text: str) -> list[tuple[list[int], list[int]]]:
        """Return (context, continuation) pairs that score each token once. An empty text gets one that scores none."""
        from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

        windows = get_rolling_token_windows(self._tokens(text), self._start_id, self._context_length, context_len=1)
        return list(map(make_disjoint_window, windows)) or [([self._start_id] * 2, [])]

    def _encode_for_likelihood(self, example: Example, context: list[int], continuation: list[int]) -> Encoded:
        if len(continuation) > self._context_length:
            raise GenexpError(
                f"{example.origin}: the continuation is longer than the model's {self._context_length} tokens"
            )
        ids = context + continuation
        labels = [IGNORED_LABEL] * len(context) + continuation
        max_length = self._context_length + 1  # the last token is only predicted, and is no input
        return self._codec.encoded(example, ids[-max_length:], labels[-max_length:], cut=len(ids) > max_length)

    def _encode_prompt(self, example: Example, text: str, new_tokens: int) -> Encoded:
        ids = self._tokens(text) or [self._start_id]
        room = self._context_length - new_tokens
        if room < 1:
            raise GenexpError(
                f"{example.origin}: {new_tokens} new tokens leave no room in the model's {self._context_length}"
            )
        return dataclasses.replace(self._codec.encoded(example, ids[-room:], cut=len(ids) > room), chat=self._chat)


class Messenger:
    """In place of a `Tokeniser`, for a task that generates and a back end that applies the chat template itself."""

    def __init__(self, codec: MessageCodec, template_args: dict[str, Any], generate: dict[str, Any]) -> None:
        self._codec = codec
        self._template_args = template_args
        self._generate_overrides = generate
        self._messages_by_text: dict[str, tuple[dict[str, str], ...]] = {}

    def chat_text(self, messages: Sequence[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """lm-eval wants a text. This one is for people to read, and stands for the messages."""
        if not add_generation_prompt:
            raise SettingError("chat", "the task starts the answer with a `gen_prefix`, which messages can't carry")
        text = "\n\n".join(f"{message['role']}: {message['content']}" for message in messages)
        self._messages_by_text[text] = tuple(messages)
        return text

    def requests(self, example: Example, instances: Sequence[Any]) -> Iterator[Request]:
        for number, instance in enumerate(instances):
            text = instance.args[0]
            messages = self._messages_by_text.get(text)
            if self._messages_by_text and not messages:
                raise SettingError("chat", f"{example.origin} changes the templated prompt, which messages can't carry")
            with under_key(example.origin):
                options = _generate_options(instance.args[1], instance.repeats, self._generate_overrides)
            prompt = MessageRequest(
                messages=messages,
                text=None if messages else text,
                template_args=self._template_args,
                origin=example.origin,
                index=example.index,
            )
            self._codec.check(prompt, options)
            yield Request(prompt, number, options)


def _generate_options(task_settings: dict[str, Any], repeats: int, overrides: dict[str, Any]) -> Generate:
    """Translate a task's `generation_kwargs` to genexp's settings, and apply the user's overrides."""
    from lm_eval.models.utils import normalize_gen_kwargs

    values = {name: value for name, value in normalize_gen_kwargs(task_settings).items() if value is not None}
    values["stop"] = [stop for stop in values.pop("until") if stop]
    values["max_new_tokens"] = values.pop("max_gen_toks")
    if overrides.get("do_sample", values["do_sample"]):
        values.setdefault("top_k", _DEFAULT_TOP_K)
        values["temperature"] = values.get("temperature") or 1.0
        values["num_return_sequences"] = repeats
    else:
        values = {name: value for name, value in values.items() if name not in _ONLY_FOR_SAMPLING}
    return build(Generate, values | overrides)
