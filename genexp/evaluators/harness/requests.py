"""lm-eval's requests as tokens, cut and split just as its own model class for transformers does."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from genexp.codecs.chat.template import Conversation
from genexp.core.errors import GenexpError, under_key
from genexp.core.requests import IGNORED_LABEL, Encoded, Generate
from genexp.core.settings import build
from genexp.data.example import Example

if TYPE_CHECKING:
    from genexp.codecs.codec import Codec

_DEFAULT_LENGTH = 2048
_ONLY_FOR_SAMPLING = ("temperature", "top_k", "top_p")


class Request(NamedTuple):
    encoded: Encoded
    instance: int
    """Which of its document's instances this is, or is a window of."""
    options: Generate | None = None


class Tokeniser:
    def __init__(self, codec: "Codec", chat: bool, template_args: dict[str, Any], generate: dict[str, Any]) -> None:
        self._template_args, self._generate = template_args, generate
        self._codec, self._chat, self._length = codec, chat, codec.context_length or _DEFAULT_LENGTH
        tokenizer = codec.tokenizer
        self._start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self._start_text = tokenizer.decode(self._start)
        self._encode = functools.lru_cache(maxsize=4)(self._tokens)  # a document's choices share their context

    def chat_text(self, messages: Sequence[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """With no generation prompt, the last message is the start of the answer."""
        asked, begun = (messages, "") if add_generation_prompt else (messages[:-1], messages[-1]["content"])
        return (
            self._codec.chat.served(
                Conversation(tuple(asked), "lm-eval's prompt", arguments=self._template_args)
            ).context
            + begun
        )

    def requests(self, example: Example, instances: Sequence[Any]) -> Iterator[Request]:
        for number, instance in enumerate(instances):
            if instance.request_type == "loglikelihood":
                yield Request(self._scored(example, *self._pair(*instance.args)), number)
            elif instance.request_type == "loglikelihood_rolling":
                yield from (Request(self._scored(example, *each), number) for each in self._windows(instance.args[0]))
            else:
                with under_key(example.origin):
                    options = _options(instance.args[1], instance.repeats, self._generate)
                yield Request(self._prompt(example, instance.args[0], options.max_new_tokens), number, options)

    def _tokens(self, text: str) -> list[int]:
        return self._codec.tokenize(text, special=not text.startswith(self._start_text))

    def _pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        if not context:
            ids = self._codec.tokenize(continuation)
            return [self._start], ids[1:] if ids[:1] == [self._start] else ids
        before = self._encode(context.rstrip())
        return before, self._tokens(context + continuation)[len(before) :]

    def _windows(self, text: str) -> list[tuple[list[int], list[int]]]:
        from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

        windows = get_rolling_token_windows(self._tokens(text), self._start, self._length, context_len=1)
        return list(map(make_disjoint_window, windows)) or [([self._start] * 2, [])]

    def _scored(self, example: Example, context: list[int], continuation: list[int]) -> Encoded:
        if len(continuation) > self._length:
            raise GenexpError(f"{example.origin}: the continuation is longer than the model's {self._length} tokens")
        ids, labels = context + continuation, [IGNORED_LABEL] * len(context) + continuation
        kept = slice(-self._length - 1, None)
        return self._codec.encoded(example, ids[kept], labels[kept], cut=len(ids) > self._length + 1)

    def _prompt(self, example: Example, text: str, new_tokens: int) -> Encoded:
        ids, room = self._tokens(text) or [self._start], self._length - new_tokens
        if room < 1:
            raise GenexpError(f"{example.origin}: {new_tokens} new tokens leave no room in the model's {self._length}")
        return dataclasses.replace(self._codec.encoded(example, ids[-room:], cut=len(ids) > room), chat=self._chat)


def _options(given: dict[str, Any], repeats: int, overrides: dict[str, Any]) -> Generate:
    from lm_eval.models.utils import normalize_gen_kwargs

    values = {name: value for name, value in normalize_gen_kwargs(given).items() if value is not None}
    values |= {"stop": [each for each in values.pop("until") if each], "max_new_tokens": values.pop("max_gen_toks")}
    if overrides.get("do_sample", values["do_sample"]):
        values = {
            "top_k": 50,
            **values,
            "temperature": values.get("temperature") or 1.0,
            "num_return_sequences": repeats,
        }
    else:
        values = {name: value for name, value in values.items() if name not in _ONLY_FOR_SAMPLING}
    return build(Generate, values | overrides)
